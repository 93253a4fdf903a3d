"""The built-in checks. Each rests on evidence that the defects of the others leave alone."""
