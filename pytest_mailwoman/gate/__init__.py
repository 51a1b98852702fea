"""The release gate's pipeline, shared by the pytest plugin, the API and `mw-eval`."""
