"""The settings of each command, and how flags, files and scenarios are merged into them."""
