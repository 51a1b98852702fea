"""Collect, compose and render addresses for `golden/v1` and the example's training corpus."""
