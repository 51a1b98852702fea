"""Compare parses with labels: exact match, component metrics, error buckets and calibration."""
