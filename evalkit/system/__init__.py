"""All that differs between operating systems. `posix.py` says what each name is, and `linux.py` does it better."""

import sys

if sys.platform == "linux":
    from . import linux as system
else:
    from . import posix as system

__all__ = ["system"]
