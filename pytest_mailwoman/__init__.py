"""Turn an address-parser release into a test suite with one verdict.

pytest loads this package in every run, so it imports nothing.
"""

__version__ = "0.2.0"
