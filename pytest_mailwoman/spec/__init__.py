"""Read and validate a release spec."""
