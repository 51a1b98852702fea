"""Explain why rows are incorrect: slice discovery, causes and label noise. Nothing here affects the verdict."""
