"""Confidence intervals and power analysis, independent of the address domain."""
