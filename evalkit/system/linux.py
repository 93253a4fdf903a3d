"""The operating system's services on Linux. `posix.py` describes each."""

import fcntl
import os
import signal
import socket
import termios
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

HAS_TIMESTAMPS = True
_SO_TIMESTAMPNS = 35
_SET_CHILD_SUBREAPER = 36


def ask_for_timestamps(sock: socket.socket) -> None:
    with suppress(OSError):  # some sandboxes have none
        sock.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)


def has_unacknowledged(sock: socket.socket) -> bool:
    with suppress(OSError):
        return any(fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4)))
    return False


def lower_thread_priority(niceness: int) -> None:
    with suppress(OSError):
        os.nice(niceness)


def usable_cores() -> int:
    from evalkit_server import cgroup

    return int(cgroup.within_cpu_quota(len(os.sched_getaffinity(0))))


def free_memory() -> int:
    from evalkit_server import cgroup

    return int(cgroup.free_memory())


def process_space() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + "/" + os.readlink("/proc/self/ns/pid")
    except OSError:
        return ""


def start_time(pid: int) -> str | None:
    try:
        fields = Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()
    except OSError:
        return None
    return None if fields[0] in "ZX" else fields[19]


def follow_descendants(environment: dict[str, str]) -> Callable[[], None]:
    import ctypes

    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # orphans become our children, so none gets away
    return _kill_children


def _kill_children() -> None:
    while children := [
        int(pid) for listed in Path("/proc/self/task").glob("*/children") for pid in listed.read_text().split()
    ]:
        for pid in children:
            with suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
