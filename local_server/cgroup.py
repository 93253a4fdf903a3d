"""The limits on CPU and memory that a container or a batch job sets, in either version of Linux's control groups.

Where there are none, as on other systems, the machine's own are the limits.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_MEMBERSHIPS, _MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# A group's limit, and its count of the memory that cannot be dropped as cached files can: in version 2, and in 1.
_MEMORY_FILES = (("memory.max", ("anon", "shmem")), ("memory.limit_in_bytes", ("total_rss", "total_shmem")))


def _groups(controller: str) -> Iterator[Path]:
    """Yield the folder of this process's group and of each above it, since any of them may have the lowest limit."""
    with suppress(OSError):
        for line in _MEMBERSHIPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = Path(path.lstrip("/"))
                yield from (_MOUNT / controllers / folder for folder in (group, *group.parents))


def within_cpu_quota(cores: int) -> int:
    """Return how many of these cores can be kept busy without being throttled, or 1."""
    for group in _groups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # no limit is "max" or -1
                quota, period = map(int, " ".join((group / name).read_text() for name in names).split())
                if quota > 0:
                    cores = min(cores, max(1, math.floor(quota / period)))
    return cores


def free_memory() -> int:
    """Return how many more bytes of memory this process and its children can take."""
    import psutil

    free = int(psutil.virtual_memory().available)
    for group in _groups("memory"):
        for limit, kinds in _MEMORY_FILES:
            with suppress(OSError, ValueError):
                counts = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                free = min(free, int((group / limit).read_text()) - sum(int(counts.get(kind, 0)) for kind in kinds))
    return max(0, free)
