"""Runs a server, and ends it and its children as soon as stdin closes, however the parent died."""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress


def main() -> None:
    server = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL, process_group=0)

    def end(sign: signal.Signals) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(server.pid, sign)

    def watch() -> None:
        os.read(0, 1)
        end(signal.SIGTERM)
        threading.Event().wait(3)
        end(signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
    signal.signal(signal.SIGTERM, lambda *_: end(signal.SIGKILL))
    status = server.wait()
    end(signal.SIGKILL)
    sys.exit(status)


if __name__ == "__main__":
    main()
