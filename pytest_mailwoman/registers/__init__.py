"""Labelled collections of real addresses, drawn from address registers."""
