"""`evalkit tune`."""
