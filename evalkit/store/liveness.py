"""Tells a run that is going on from one whose process died."""

import os
import time
from pathlib import Path

_SILENT_FOR = 60.0  # a writer touches its run every few seconds


def _this_system() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + "/" + os.readlink("/proc/self/ns/pid")
    except OSError:
        return ""


def _birth(pid: int | str) -> str | None:
    """The start time, which a later process with the same id does not share."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()
    except OSError:
        return None
    return None if fields[0] in "ZX" else fields[19]


def this_process() -> str:
    return f"{_this_system()} {os.getpid()} {_birth(os.getpid())}"


def is_alive(process: str | None, updated_at: float) -> bool:
    system, pid, birth = (process or "  ").split(" ")
    if system and system == _this_system():
        return _birth(pid) == birth
    return time.time() - updated_at < _SILENT_FOR
