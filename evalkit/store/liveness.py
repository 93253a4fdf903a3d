"""Tells a run that is going on from one whose process died."""

import os
import time
from collections.abc import Iterable
from pathlib import Path

from ..errors import EvalkitError
from .rows import RunRow

_SILENT_FOR = 60.0  # a writer touches its run every few seconds
_abandoned: list[float] = []  # when this process left a run without being able to mark it


def _this_system() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + "/" + os.readlink("/proc/self/ns/pid")
    except OSError:
        return ""


def _start_time(pid: int | str) -> str | None:
    """The start time, which a later process with the same id does not share."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()
    except OSError:
        return None
    return None if fields[0] in "ZX" else fields[19]


def this_process() -> str:
    return f"{_this_system()} {os.getpid()} {_start_time(os.getpid())}"


def abandon(moment: float) -> None:
    """Makes the runs that this process last updated before `moment` count as dead, although it lives on."""
    _abandoned.append(moment)


def is_alive(process: str | None, updated_at: float) -> bool:
    if _abandoned and updated_at <= _abandoned[-1] and process == this_process():
        return False
    system, pid, start_time = (process or "  ").split(" ")
    if system and system == _this_system():
        return _start_time(pid) == start_time
    return time.time() - updated_at < _SILENT_FOR


def require_over(runs: Iterable[RunRow]) -> None:
    if running := [run.id for run in runs if run.status == "running"]:
        raise EvalkitError(f"Run {running[0]} is still running. Stop it first, or wait for its end.")
