"""The built-in check types that evaluate parses."""
