"""The database: the only source of metrics."""
