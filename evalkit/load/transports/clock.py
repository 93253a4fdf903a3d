"""Moves the kernel's stamps, which are wall-clock times, onto the monotonic clock."""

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

    def arrivals(self, stamps: Sequence[Any], first_read: float, now: float) -> tuple[list[float], float]:
        """When each read's bytes arrived, and how long the first waited to be read, or -1 without stamps."""
        if None in stamps:
            unstamped = [first_read, *[now] * (len(stamps) - 1)]
            return [
                self.arrivals([s], at, at)[0][0] if s else at for s, at in zip(stamps, unstamped, strict=True)
            ], -1.0
        offset = self._offset
        times = [seconds + nanoseconds * 1e-9 - offset for seconds, nanoseconds in _timespecs(b"".join(stamps))]
        if not (0 <= first_read - times[0] < 0.02 and times[0] <= times[-1] <= now):
            times = [self._doubtful(at + offset, now if index else first_read) for index, at in enumerate(times)]
        return times, first_read - times[0]

    def _doubtful(self, stamp: float, read_at: float) -> float:
        self.follow()
        # The packet may have been stamped before the clock was set, or after.
        return max((t for t in (stamp - self._offset, stamp - self._earlier) if t <= read_at), default=read_at)
