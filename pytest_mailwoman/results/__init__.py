"""The stored results of a run: check results, scored rows, the verdict and the diagnosis."""
