"""Apply a reviewer's annotations to a collection: `mw-eval collection relabel`."""
