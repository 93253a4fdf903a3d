"""Runs steps on a profile of a server, in simulated time."""
