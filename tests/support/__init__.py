"""Builders, stubs and paths shared by the tests."""
