"""The version of evalkit, which setup.cfg reads too."""

VERSION = "0.3.0"
