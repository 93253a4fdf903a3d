"""Moves the kernel's stamps, which are wall-clock times, onto the monotonic clock."""

import operator
import struct
from collections.abc import Sequence
from time import perf_counter, time
from typing import Any

_timespecs = struct.Struct("ll").iter_unpack


def _wall_minus_monotonic() -> float:
    """The best of a few tries, since the process may be paused between two readings."""
    tries = [(perf_counter(), time(), perf_counter()) for _ in range(3)]
    before, wall, after = min(tries, key=lambda t: t[2] - t[0])
    return wall - (before + after) / 2


class KernelClock:
    def __init__(self) -> None:
        self._offset = self._earlier = _wall_minus_monotonic()

    def follow(self) -> None:
        """Notice if the wall clock has been set."""
        if abs((offset := _wall_minus_monotonic()) - self._offset) > 1e-4:
            self._earlier, self._offset = self._offset, offset

    def arrivals(self, stamps: Sequence[Any], read_at: Sequence[float]) -> tuple[list[float], float]:
        """When each read's bytes arrived, and the longest that they waited, which is -1 without stamps."""
        if None in stamps:
            return [
                self.arrivals([stamp], [at])[0][0] if stamp else at for stamp, at in zip(stamps, read_at, strict=True)
            ], -1.0
        offset = self._offset
        times = [seconds + nanoseconds * 1e-9 - offset for seconds, nanoseconds in _timespecs(b"".join(stamps))]
        waits = sorted(map(operator.sub, read_at, times))
        if waits[0] < 0 or waits[-1] > 0.02:
            times = [self._doubtful(at + offset, read) for at, read in zip(times, read_at, strict=True)]
            return times, max(map(operator.sub, read_at, times))
        return times, waits[-1]

    def _doubtful(self, stamp: float, read_at: float) -> float:
        self.follow()
        # The packet may have been stamped before the clock was set, or after.
        return max((t for t in (stamp - self._offset, stamp - self._earlier) if t <= read_at), default=read_at)
