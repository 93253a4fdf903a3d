"""Stored runs for people: selection, frames and export."""
