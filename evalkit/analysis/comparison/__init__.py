"""Whether the difference between sets of runs is real. docs/gates.md gives the methods."""
