"""Runs going into the database from other tools, and out of it as tables."""
