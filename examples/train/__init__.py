"""Train a small model with Mailwoman's inputs and outputs, in NumPy alone."""
