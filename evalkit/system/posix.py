"""The operating system's services on macOS, the BSDs and any other POSIX system."""

import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

HAS_EPOLL = False  # which the native reader needs
HAS_TIMESTAMPS = False  # of the packets of a TCP connection
_WATCH_SECONDS = 0.25


def ask_for_timestamps(sock: socket.socket) -> None:
    """Have `recvmsg` give each read the time at which the kernel got it, if the system can."""


def has_unacknowledged(sock: socket.socket) -> bool:
    """Return whether it is known that the other end has not acknowledged all that was sent."""
    return False


def lower_thread_priority(niceness: int) -> None:
    """Make the calling thread give way to others. Here `nice` would lower the whole process, so nothing does."""


def usable_cores() -> int:
    """Return how many cores this process can keep busy."""
    return os.cpu_count() or 1


def free_memory() -> int:
    """Return how many more bytes of memory this process and its children can take."""
    return int(psutil.virtual_memory().available)


def process_space() -> str:
    """Return a word that only processes share whose ids mean the same, or "" if there is no telling."""
    return f"{socket.gethostname().replace(' ', '_')}/{psutil.boot_time():.0f}"


def start_time(pid: int) -> str | None:
    """Return a process's start time, which a later one with the same id does not share; or None if it has ended."""
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        return None if process.status() == psutil.STATUS_ZOMBIE else f"{process.create_time():.2f}"
    return None


def follow_descendants() -> Callable[[], None]:
    """Keep track of all that this process starts from now on, and return what kills those that are left.

    An orphan is no longer known as a descendant, so one that is orphaned within a moment of its start gets away.
    """
    known, lock = {psutil.Process()}, threading.Lock()

    def look() -> set[psutil.Process]:
        with lock:
            known.difference_update([process for process in known if not process.is_running()])
            for root in [process for process in known if _parent_of(process) not in known]:
                with suppress(psutil.Error):
                    known.update(root.children(recursive=True))
            return known - {psutil.Process()}

    def watch() -> None:
        while True:
            look()
            time.sleep(_WATCH_SECONDS)

    def kill() -> None:
        for process in look():
            with suppress(psutil.Error):
                process.kill()  # psutil first checks that its id has not passed to another

    threading.Thread(target=watch, daemon=True).start()
    return kill


def _parent_of(process: psutil.Process) -> psutil.Process | None:
    with suppress(psutil.Error):
        return process.parent()
    return None
