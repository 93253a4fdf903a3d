"""A tracker's process. It obeys JSON lines on stdin, and answers each but `live` with a line on stdout."""

import json
import os
import queue
import signal
import threading
from pathlib import Path
from typing import Any

from ..errors import EvalkitError
from ..plugin import Tracker
from ..plugin.registry import load_address


def _read(orders: "queue.SimpleQueue[tuple[str, dict[str, Any]]]", descriptor: int) -> None:
    """Queue the orders as they come, so that a tracker that hangs can neither block the parent nor outlive it."""
    try:
        with open(descriptor, "rb") as lines:
            for line in lines:
                orders.put(json.loads(line))
    finally:
        os.killpg(0, signal.SIGKILL)


def main() -> None:
    """Obey orders until stdin closes."""
    # The libraries print, and may ask for a key: neither must touch our two pipes.
    answers, source = os.fdopen(os.dup(1), "w", buffering=1), os.dup(0)
    os.dup2(2, 1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.nice(10)
    orders: queue.SimpleQueue[tuple[str, dict[str, Any]]] = queue.SimpleQueue()
    threading.Thread(target=_read, args=(orders, source), daemon=True).start()
    tracker = Tracker()
    while True:
        method, given = orders.get()
        answer: dict[str, Any] = {"method": method}
        try:
            if method == "start":
                tracker = load_address(*given.pop("address")).build(given.pop("options"))
                given["folder"] = Path(given["folder"])
            elif method == "finish":
                given["figures"] = {name: Path(path) for name, path in given["figures"].items()}
            answer["result"] = getattr(tracker, method)(**given)
        except (Exception, SystemExit) as error:
            answer["error"] = str(error) if isinstance(error, EvalkitError) else f"{type(error).__name__}: {error}"
        if method != "live" or "error" in answer:
            print(json.dumps(answer, default=str), file=answers)


if __name__ == "__main__":
    main()
