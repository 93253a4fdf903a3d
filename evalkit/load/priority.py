"""Reading comes first: every other thread of ours gives way to it, since a stamp lasts only until the next packet."""

import os
import sys
from contextlib import suppress

BACKGROUND = 15  # for threads that build prompts and store rows
BEHIND_THE_READER = 8  # for a worker's Python thread, which also sends


def give_way(niceness: int = BACKGROUND) -> None:
    """Lower this thread's priority for good, so call it only in a thread that evalkit made."""
    if sys.platform == "linux":  # elsewhere it would lower the whole process, which may be the user's own
        with suppress(OSError):
            os.nice(niceness)
