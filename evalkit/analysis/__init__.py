"""Pure functions from records and stored rows to metrics, warnings and verdicts."""
