"""Geocoding checks: the spec section, resolvers, gazetteers, metrics and views."""
