"""The built-in APIs, which write requests and parse replies."""
