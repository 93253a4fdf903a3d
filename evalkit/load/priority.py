"""Lowers the priority of every thread but the socket reader, since the next packet overwrites a socket's timestamp."""

import os
import sys
from contextlib import suppress

BACKGROUND = 15  # for threads that build prompts and store rows
BEHIND_THE_READER = 8  # for a worker's Python thread, which also sends


def give_way(niceness: int = BACKGROUND) -> None:
    """Lower this thread's priority. It cannot be undone, so call it only in a thread that evalkit started."""
    if sys.platform == "linux":  # elsewhere it would lower the whole process, which may be the user's own
        with suppress(OSError):
            os.nice(niceness)
