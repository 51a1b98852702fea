"""Legacy promotion checks. Each is a condition until the spec replaces or retires it."""
