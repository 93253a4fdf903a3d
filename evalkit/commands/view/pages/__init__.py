"""The viewer's pages. Each is a function from what was asked to a template with its values."""
