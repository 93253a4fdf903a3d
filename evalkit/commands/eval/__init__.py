"""`evalkit eval`."""
