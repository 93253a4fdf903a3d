"""Runs a server, and ends it and all that it started as soon as stdin closes, however the parent died.

The server's environment comes as a line of JSON on stdin, since this process's own is changed to find evalkit.
"""

import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

from ..system import system

_GRACE = 10  # seconds in which a server may free its GPUs


def main() -> None:
    """Run the command of the arguments, and exit with its status."""
    environment = json.loads(sys.stdin.readline())
    kill_the_rest = system.follow_descendants(environment)
    try:
        server = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL, env=environment, process_group=0)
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
    kill_the_rest()  # those that left its group
    sys.exit(status if status >= 0 else 128 - status)


if __name__ == "__main__":
    main()
