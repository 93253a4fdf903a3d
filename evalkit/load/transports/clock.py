"""Converts the kernel's receive timestamps, which are wall-clock times, to the monotonic clock."""

from collections.abc import Sequence
from operator import sub
from time import perf_counter, time

_USUAL_LAG = 0.02


def _wall_minus_monotonic() -> float:
    """The best of a few tries, since the process may be paused between two readings."""
    tries = [(perf_counter(), time(), perf_counter()) for _ in range(3)]
    before, wall, after = min(tries, key=lambda t: t[2] - t[0])
    return wall - (before + after) / 2


class KernelClock:
    def __init__(self) -> None:
        self._offset = self._earlier = _wall_minus_monotonic()

    def follow(self) -> None:
        """Update the offset if the wall clock has been adjusted."""
        if abs(time() - perf_counter() - self._offset) <= 1e-4:
            return
        if abs((offset := _wall_minus_monotonic()) - self._offset) > 1e-4:
            self._earlier, self._offset = self._offset, offset

    def arrivals(self, stamps: Sequence[float], read_at: Sequence[float]) -> tuple[list[float], float]:
        """Each read's arrival time, and the longest that any waited to be read, which is -1 without timestamps."""
        offset = self._offset
        times = [stamp - offset for stamp in stamps]
        lags = list(map(sub, read_at, times))
        if min(lags) >= 0 and (longest := max(lags)) < _USUAL_LAG:
            return times, longest
        self.follow()
        times = [self._across_adjustment(stamp, at) if stamp else at for stamp, at in zip(stamps, read_at, strict=True)]
        return times, max(map(sub, read_at, times)) if all(stamps) else -1.0

    def _across_adjustment(self, stamp: float, read_at: float) -> float:
        """The arrival time of a packet that may have been timestamped before or after the wall clock was adjusted."""
        return max((t for t in (stamp - self._offset, stamp - self._earlier) if t <= read_at), default=read_at)
