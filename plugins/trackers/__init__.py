"""The built-in trackers, which send a run's metrics to other services."""
