"""Runs the server as `python -m evalkit_server`."""

import sys

from .command import main

raise SystemExit(main(sys.argv[1:]))
