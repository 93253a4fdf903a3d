"""Probing, launching and scraping a server."""
