"""`evalkit check`."""
