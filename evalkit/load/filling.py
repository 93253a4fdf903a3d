"""Tells when an open loop has filled its server, so that measuring can begin."""

import math
from array import array
from collections import deque
from statistics import fmean

from .messages import Started
from .record import Record

# A server that batches slows down as it fills, which makes it fill further. That takes several service times.
SERVICE_TIMES_TO_FILL = 4
_CONVERSATION_LENGTHS_TO_FILL = 2
_LONGEST_WARMUP = 600.0  # seconds
_RECENT = 32  # requests
_MAX_SLOWDOWN = 10  # a reply that is slower than this beside the fastest has been waiting, wherever it did so
_FAILURES_TO_GO_BY = 5


class Filling:
    """Follows the requests of a warm-up. Times are seconds into the run.

    The warm-up is over once it has lasted several times as long as a request takes without queueing. The replies so
    far tell that time, but the slow ones are still missing from them. So the number in flight, which by Little's law
    is the rate times that time, must agree.
    """

    def __init__(self) -> None:
        self._due: dict[int, float] = {}  # of the jobs in flight
        self._sent = self._failed = 0
        self._recent_requests: deque[tuple[float, float]] = deque(maxlen=_RECENT)  # service time, and latency
        self._recent_jobs: deque[float] = deque(maxlen=_RECENT)  # from due to end
        self._shortest_wait = self._fastest_pace = math.inf
        self._busy_fraction = 1.0  # of a request's latency, what is not queueing
        self._job_seconds = math.inf
        self.has_conversations = False

    def started(self, notice: Started) -> None:
        if notice.job not in self._due:
            self._due[notice.job] = notice.due
            self._sent += 1

    def ended(self, record: Record) -> None:
        self.has_conversations |= not record.last
        if not record.failure:
            self._add_request(record)
        if not record.last:
            return
        seconds = record.ended - self._due.pop(record.job, record.due)
        if record.failure:
            self._failed += 1
        else:
            self._recent_jobs.append(seconds)
        if self._recent_jobs:
            self._job_seconds = fmean(self._recent_jobs)
        elif self._failed >= _FAILURES_TO_GO_BY:
            self._job_seconds = 0.0

    def _add_request(self, record: Record) -> None:
        latency = service = max(record.ended - record.due, 1e-6)
        times = array("d", record.choices[0].times) if record.choices else ()
        if record.streamed and times and record.written is not None:
            wait = record.written + times[0] - record.due
            self._shortest_wait = min(self._shortest_wait, wait)
            service -= wait - self._shortest_wait
        tokens = record.usage.get("completion") or len(times) or 1
        self._fastest_pace = min(self._fastest_pace, latency / tokens)
        self._recent_requests.append((min(service, _MAX_SLOWDOWN * self._fastest_pace * tokens), latency))
        services, latencies = zip(*self._recent_requests, strict=True)
        self._busy_fraction = sum(services) / sum(latencies)

    @property
    def in_service(self) -> int:
        """About how many jobs the server is working on, without those that wait for it."""
        return round(len(self._due) * self._busy_fraction)

    def is_over(self, now: float) -> bool:
        multiple = _CONVERSATION_LENGTHS_TO_FILL if self.has_conversations else SERVICE_TIMES_TO_FILL
        long_enough = now >= multiple * self._busy_fraction * self._job_seconds
        return (long_enough and self._sent >= multiple * self.in_service) or now >= _LONGEST_WARMUP
