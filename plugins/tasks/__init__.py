"""The built-in tasks, which give an eval its samples and score their replies."""
