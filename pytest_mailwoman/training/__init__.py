"""Tools for training runs: the smoke test, checkpoint selection, and the comparison of runs across seeds."""
