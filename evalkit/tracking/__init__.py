"""Sends runs to trackers. Each lives in a child process that knows no secret but its own key."""
