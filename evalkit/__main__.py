"""`python -m evalkit`."""

from .cli import main

raise SystemExit(main())
