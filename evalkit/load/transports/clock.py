"""Moves the kernel's stamps, which are wall-clock times, onto the monotonic clock."""

import struct
from collections.abc import Sequence
from time import perf_counter, time

_read_timespec = struct.Struct("ll").unpack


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

    def arrivals(self, reads: Sequence[tuple[bytes, bytes | None, float]]) -> tuple[list[float], float]:
        """From each read's stamp and time: when it arrived, and the longest wait, which is -1 without stamps."""
        times, longest = [], -1.0
        for _, timespec, read_at in reads:
            at = read_at
            if timespec:
                seconds, nanoseconds = _read_timespec(timespec)
                at = seconds + nanoseconds * 1e-9 - self._offset
                if not 0.0 <= read_at - at < 0.02:
                    at = self._doubtful(at + self._offset, read_at)
                if read_at - at > longest:
                    longest = read_at - at
            times.append(at)
        return times, longest

    def _doubtful(self, stamp: float, read_at: float) -> float:
        self.follow()
        # The packet may have been stamped before the clock was set, or after.
        return max((t for t in (stamp - self._offset, stamp - self._earlier) if t <= read_at), default=read_at)
