"""Moves the kernel's stamps, which are wall-clock times, onto the monotonic clock."""

from time import perf_counter, time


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

    def arrival(self, stamp: float, read_at: float) -> float:
        at = stamp - self._offset
        if 0 <= read_at - at < 0.02:
            return at
        self.follow()
        # The packet may have been stamped before the clock was set, or after.
        return max((t for t in (stamp - self._offset, stamp - self._earlier) if t <= read_at), default=read_at)
