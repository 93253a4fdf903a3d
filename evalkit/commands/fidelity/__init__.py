"""`evalkit fidelity`."""
