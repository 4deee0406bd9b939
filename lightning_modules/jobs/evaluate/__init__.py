"""`ra eval`."""
