"""evalkit's background threads. They give way to the socket reader, since a packet overwrites the last timestamp."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from ..system import system

T = TypeVar("T")
_BACKGROUND = 15  # for threads that build prompts and store rows
BEHIND_THE_READER = 8  # for a worker's Python thread, which also sends


def give_way(niceness: int = _BACKGROUND) -> None:
    """Lower this thread's priority. It cannot be undone, so call it only in a thread that evalkit started."""
    system.lower_thread_priority(niceness)


def in_background(work: Callable[[], T], name: str) -> Future[T]:
    """Call a function in a new thread, and return its future. Unlike a pool's threads, it does not delay the exit."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=f"evalkit-{name}", daemon=True).start()
    return future
