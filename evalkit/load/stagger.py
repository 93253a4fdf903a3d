"""Spreads the first requests of a closed loop evenly over one reply.

Slots that start together stay in lock step, and all their prompts reach the server at once. A server that batches
keeps them apart by a number of its steps, and not by a time, since its steps grow longer as it fills.
"""

import math
from collections import deque
from collections.abc import Sequence
from itertools import pairwise

from .exchange import Exchange
from .record import TOGETHER

_STEPS_TO_FIRST_TOKEN = 2  # the rest of the step in which a request arrives, and the one that reads its prompt


def _deliveries(times: Sequence[float]) -> list[float]:
    """Return the times at which output arrived. Events that came together count once."""
    return [*times[:1], *(later for earlier, later in pairwise(times) if later - earlier >= TOGETHER)]


class Stagger:
    """Says what fraction of the slots should be open. Times are seconds into the run.

    The first request goes alone, and shows how many deliveries a reply has, whatever a chunk holds and wherever the
    model stops. The other slots then open in step with the deliveries of the next reply.
    """

    def __init__(self) -> None:
        self._replies = self._gaps = self._tokens = 0  # totals of the replies that have ended
        self._streaming_seconds = self._seconds = self._began = 0.0
        self._followed: Exchange | None = None
        self._gaps_followed = 0  # in the replies that were followed before it
        self._steps = 0.0  # the server's steps since the first followed reply began, as far as is known
        self._known = (0.0, 0.0)  # the latest step whose end was seen, and when that was
        self._unanswered: deque[tuple[Exchange, float]] = deque()  # each with the steps at its sending

    def sent(self, exchange: Exchange) -> None:
        if self._replies and self._followed is None:
            self._followed = exchange
        elif self._replies:
            self._unanswered.append((exchange, self._steps))

    def ended(self, exchange: Exchange) -> None:
        times, record = _deliveries(exchange.output_times()), exchange.record
        gaps = max(0, len(times) - 1)
        if not self._replies:
            self._began = record.ended
        self._replies += 1
        self._seconds += record.ended - record.due
        if gaps:
            self._gaps += gaps
            self._tokens += max(gaps, record.usage.get("completion", 0) - 1)
            self._streaming_seconds += times[-1] - times[0]
        if exchange is self._followed:
            self._followed, self._gaps_followed = None, self._gaps_followed + gaps
        self._unanswered = deque(own for own in self._unanswered if own[0] is not exchange)

    def fraction(self, now: float, slots: int) -> float:
        if not self._replies:
            return 0.0
        if self._gaps:
            steps_per_gap = round(self._tokens / self._gaps)
            self._count_steps(now, steps_per_gap)
            progress = self._steps / (steps_per_gap * self._gaps / self._replies)
        else:  # replies come whole, so only their time tells how far one has come
            progress = (now - self._began) / max(self._seconds / self._replies, 1e-6)
        return max(progress, (self._replies - 1) / slots)  # the reply that is followed may hang

    def _count_steps(self, now: float, steps_per_gap: int) -> None:
        """Count the steps by the followed reply's deliveries. Between two of those, the first tokens of the new
        requests mark steps too, and time tells the rest: but not while a prompt is being read, which takes longer."""
        followed = self._followed
        if not (followed and (times := _deliveries(followed.output_times()))):
            return
        delivered = steps_per_gap * (self._gaps_followed + len(times) - 1)
        marks = [self._known, (delivered, (followed.record.written or 0.0) + times[-1])]
        while self._unanswered and len(first := self._unanswered[0][0].output_times()):
            exchange, sent_at = self._unanswered.popleft()
            marks.append((math.floor(sent_at) + _STEPS_TO_FIRST_TOKEN, (exchange.record.written or 0.0) + first[0]))
        steps, at = self._known = max(marks)
        if not self._unanswered:
            steps += (now - at) / (self._streaming_seconds / self._tokens)
        self._steps = min(steps, delivered + steps_per_gap - 0.01)
