"""Results for people to read: console tables, charts and the HTML page."""
