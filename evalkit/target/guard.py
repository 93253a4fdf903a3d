"""Runs a server, and ends it and all that it started as soon as stdin closes, however the parent died.

It is run by its path and imports nothing of evalkit, so that the server gets the user's environment unchanged.
"""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

_GRACE = 10  # seconds in which a server may free its GPUs
_SET_CHILD_SUBREAPER = 36


def _end_orphans() -> None:
    """Kill the processes that left the server's group. They become our children once their parents have died."""
    while children := [
        int(pid) for listed in Path("/proc/self/task").glob("*/children") for pid in listed.read_text().split()
    ]:
        for pid in children:
            with suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def main() -> None:
    """Run the command of the arguments, and exit with its status."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        server = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL, process_group=0)
    except OSError as error:
        print(f"{sys.argv[1]}: {error.strerror}", file=sys.stderr)
        sys.exit(127)

    def end(sign: signal.Signals) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(server.pid, sign)

    def watch() -> None:
        os.read(0, 1)
        end(signal.SIGTERM)
        threading.Event().wait(_GRACE)
        end(signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
    signal.signal(signal.SIGTERM, lambda *_: end(signal.SIGKILL))
    status = server.wait()
    end(signal.SIGKILL)
    _end_orphans()
    sys.exit(status if status >= 0 else 128 - status)


if __name__ == "__main__":
    main()
