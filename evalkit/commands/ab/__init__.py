"""`evalkit ab`."""
