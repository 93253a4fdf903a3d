"""The operating system's services on macOS, the BSDs and any other POSIX system."""

import os
import socket
import time
import uuid
from collections.abc import Callable
from contextlib import suppress

import psutil

HAS_TIMESTAMPS = False  # of the packets of a TCP connection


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


def follow_descendants(environment: dict[str, str]) -> Callable[[], None]:
    """Return what kills all that is left of the processes that this one will start with this environment.

    An orphan is no longer known as a descendant, so each inherits a mark there. One that drops the mark gets away.
    """
    name, mark = f"EVALKIT_STARTED_{os.getpid()}", uuid.uuid4().hex
    environment[name] = mark

    def kill() -> None:
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if process.environ().get(name) == mark:
                    process.kill()
                    while start_time(process.pid):
                        time.sleep(0.01)

    return kill
