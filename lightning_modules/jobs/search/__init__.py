"""`ra search`, live or against a table."""
