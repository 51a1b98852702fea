"""Metamorphic relations: transform an address, and check that its parse changes as expected."""
