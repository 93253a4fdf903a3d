"""The built-in scorers, and the ways in which they find a reply's answer."""
