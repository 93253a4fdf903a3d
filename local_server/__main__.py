import sys

from .command import main

raise SystemExit(main(sys.argv[1:]))
