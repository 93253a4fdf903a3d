"""Spreads the first requests of a closed loop evenly over one reply.

Slots that start together stay in lock step, and all their prompts reach the server at once. A server that batches
keeps them apart by a number of its steps, and not by a time, since its steps grow longer as it fills.
"""

from collections.abc import Sequence
from itertools import pairwise

from .exchange import Exchange
from .record import TOGETHER


def _deliveries(times: Sequence[float]) -> list[float]:
    """Return the times at which output arrived. Events that came together count once."""
    return [*times[:1], *(later for earlier, later in pairwise(times) if later - earlier >= TOGETHER)]


class Stagger:
    """Says what fraction of the slots should be open. Times are seconds into the run.

    The first request goes alone, and shows how many deliveries a reply has, whatever a chunk holds and wherever the
    model stops. The other slots then open in step with the deliveries of the next reply.
    """

    def __init__(self) -> None:
        self._replies = self._gaps = 0  # totals of the replies that have ended
        self._streaming_seconds = self._seconds = 0.0
        self._followed: Exchange | None = None
        self._gaps_followed = 0  # in the replies that were followed before it
        self._began = 0.0

    def sent(self, exchange: Exchange) -> None:
        if self._replies and self._followed is None:
            self._followed = exchange

    def ended(self, exchange: Exchange) -> None:
        times, record = _deliveries(exchange.output_times()), exchange.record
        gaps = max(0, len(times) - 1)
        if not self._replies:
            self._began = record.ended
        self._replies += 1
        self._gaps += gaps
        self._seconds += record.ended - record.due
        self._streaming_seconds += times[-1] - times[0] if gaps else 0.0
        if exchange is self._followed:
            self._followed, self._gaps_followed = None, self._gaps_followed + gaps

    def fraction(self, now: float, slots: int) -> float:
        if not self._replies:
            return 0.0
        if self._gaps:
            progress = (self._gaps_followed + self._gaps_so_far(now)) / (self._gaps / self._replies)
        else:  # replies come whole, so only their time tells how far one has come
            progress = (now - self._began) / max(self._seconds / self._replies, 1e-6)
        return max(progress, (self._replies - 1) / slots)  # the reply that is followed may hang

    def _gaps_so_far(self, now: float) -> float:
        """Return the followed reply's gaps, with the part of the next that has passed if it is like the last."""
        followed = self._followed
        if not (followed and (times := _deliveries(followed.output_times()))):
            return 0.0
        gap = times[-1] - times[-2] if len(times) > 1 else self._streaming_seconds / self._gaps
        return len(times) - 1 + min(1.0, (now - (followed.record.written or 0.0) - times[-1]) / gap)
