"""A run's load: its concurrency or request rate, its length, and when each request is due."""

import math
from array import array
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count, islice, repeat
from random import Random
from statistics import fmean
from typing import NamedTuple

from .messages import Started
from .record import Record
from .stages import Stage, edges_of

# A server that batches slows down as it fills, which makes it fill further. That takes several service times.
SERVICE_TIMES_TO_FILL = 4
_CONVERSATION_LENGTHS_TO_FILL = 2
_LONGEST_WARMUP = 600.0  # seconds
_RECENT = 32  # requests
_MAX_SLOWDOWN = 10  # a reply that is slower than this beside the fastest has been waiting, wherever it did so
_FAILURES_TO_GO_BY = 5  # so many failures and no success end the warm-up

_SIZE_STEP = 1.25  # between the sizes that a run can get from its warm-up
_STAGE_MARGIN = 1e-5  # seconds before its end that a stage's arrivals keep, or rounding could put one in the next
_LEAD, _LEAD_STEP = 1.0, 0.1  # seconds: how far ahead requests are built while it is unknown which will be measured


class Filling:
    """Tells when an open loop has filled its server, so that measuring can begin. Times are seconds into the run.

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


@dataclass(frozen=True)
class Replay:
    """The first `count` arrival times of a trace, at a given speed, repeated `laps` times."""

    recorded: Sequence[float]
    count: int
    speed: float = 1.0
    laps: int = 1

    @property
    def span(self) -> float:
        """The seconds from the first arrival of a lap to its last."""
        return (self.recorded[self.count - 1] - self.recorded[0]) / self.speed

    @property
    def rate(self) -> float:
        return (self.count - 1) / self.span

    def due(self, index: int) -> float:
        """Return the time of an arrival. Two laps are one mean interval apart."""
        lap, place = divmod(index, self.count)
        return lap * self.count / self.rate + (self.recorded[place] - self.recorded[0]) / self.speed

    def peak_rate(self) -> float:
        """Return about the most arrivals in one second. It is used only to size buffers."""
        if self.span < 1:
            return min(self.count * self.laps, max(self.count, self.rate))
        peak = place = 0
        while place < self.count:
            end = bisect_left(self.recorded, self.recorded[place] + self.speed, place + 1, self.count)
            peak, place = max(peak, end - place), end
        return peak


@dataclass(frozen=True)
class Load:
    """How many requests a run sends, and how they arrive. It is an open loop if it has a `rate`."""

    concurrency: int | None  # with a rate, the maximum number of requests in flight
    rate: float | None
    number: int | None
    duration: float | None
    warmup: int = 0
    ramp_up: float = 0.0
    burstiness: float | None = 1.0  # the gamma shape of the intervals between arrivals: 1 is Poisson, None is constant
    times: Replay | None = None  # a trace's arrivals, warm-up included; `rate` is then their mean
    build_up: float = 0.0  # seconds after the ramp in which whole conversations start, and nothing is measured
    retries: int | None = None  # extra attempts after a failure, each stored; with None, only the transport resends
    fills: bool = False  # the warm-up of an open loop lasts until the server has filled
    service_times: float = 0.0  # if it `fills`, it is measured for at least this many times what a request takes
    cools_down: bool = False  # unmeasured requests keep the load on while the last measured ones finish
    stages: tuple[Stage, ...] = ()  # `rate` is then their mean, and `number` and `duration` are their sums

    @cached_property
    def peak_rate(self) -> float | None:
        """The requests in the busiest second."""
        if self.stages:
            return max(stage.rate for stage in self.stages)
        return self.times.peak_rate() if self.times else self.rate

    @property
    def staggered(self) -> bool:
        """Whether every concurrency slot has a warm-up request, so that the slots can start at different times."""
        return self.rate is None and self.warmup >= (self.concurrency or 1) > 1

    @property
    def cooldown(self) -> int:
        """The requests that follow the measured ones of a closed loop."""
        return (self.concurrency or 0) if self.cools_down and self.staggered else 0

    @property
    def seconds(self) -> float:
        """How long an open loop is measured for."""
        assert self.rate
        if self.stages:
            return edges_of(self.stages)[-1]
        return min(self.duration or math.inf, (self.number or math.inf) / self.rate)

    def sized(self, service_time: float, conversations: bool) -> "Load":
        """Return this open loop at its final size, now that its warm-up has shown how long a request takes."""
        assert self.rate
        seconds = self.service_times * service_time
        if conversations and self.service_times:  # with a count, the load would tail off while it is measured
            return replace(self, number=None, duration=max(seconds, self.seconds), service_times=0.0)
        if seconds > self.seconds:
            # In coarse steps, so that two servers that are alike get the same number, and so the same arrivals.
            number = math.ceil(_SIZE_STEP ** math.ceil(math.log(seconds * self.rate, _SIZE_STEP) - 0.5))
            number = max(number, math.ceil(self.seconds * self.rate))
            return replace(self, number=number, duration=None, service_times=0.0)
        return replace(self, service_times=0.0)


class Arrival(NamedTuple):
    """One request's place in a schedule."""

    due: float | None  # seconds into the run; None means as soon as a slot is free
    warmup: bool  # it is not measured, whether it comes before the measured requests or after them
    deadline: float | None = None  # when the duration of an open loop ends


class Pause(NamedTuple):
    """Tells the feeder to wait, since the next arrival depends on the replies up to this time."""

    until: float


class Schedule:
    """The arrivals of one run: its warm-up, its measured requests and its cool-down."""

    def __init__(self, load: Load, seed: int | str) -> None:
        self.load, self._seed = load, seed  # the load gets its final size when the warm-up ends
        self.filling = Filling() if load.fills else None  # until the warm-up ends, it must be told of every request
        self.measured_from: float | None = None  # in an open loop, once that is known
        self._first = 0.0  # the place of the first measured arrival
        self._cooldown = 0

    def __iter__(self) -> Iterator[Arrival | Pause]:
        return self._open_loop() if self.load.rate else self._closed_loop()

    def scheduled(self) -> int | None:
        """Return how many measured requests fall due in an open loop with a duration, sent or not."""
        if not (self.load.duration and self.measured_from is not None):
            return None
        return sum(1 for _ in self._measured())

    def _closed_loop(self) -> Iterator[Arrival]:
        load = self.load
        yield from repeat(Arrival(None, True), load.warmup)
        # A worker turns the requests that it sends during a ramp into warm-up, so the feeder counts those.
        measured = Arrival(None, False)
        yield from repeat(measured, load.number) if load.number and not load.ramp_up else repeat(measured)
        yield from repeat(Arrival(None, True), load.cooldown)

    def _open_loop(self) -> Iterator[Arrival | Pause]:
        yield from self._warm_up()
        if (start := self.measured_from) is None:
            return
        deadline = start + self.load.duration if self.load.duration else None
        yield from (Arrival(due, False, deadline) for due in self._measured())
        yield from (Arrival(due, True) for due in self._cool_down(start))

    def _cool_down(self, start: float) -> Iterator[float]:
        if not (stages := self.load.stages):
            return map(self._time, islice(self._places(self._first + self._count, "cool-down"), self._cooldown))
        rate, end = stages[-1].rate, start + self.load.seconds
        places = islice(self._places(0.0, "cool-down"), round(self._cooldown * rate / stages[0].rate))
        return (end + place / rate for place in places)

    def _warm_up(self) -> Iterator[Arrival | Pause]:
        load, now = self.load, 0.0
        for index, place in enumerate(count() if load.times else self._places(0.0, "warm-up")):
            if load.times and index >= load.times.count * load.times.laps:
                return
            due = load.times.due(index) if load.times else self._time(place)
            if self.filling and due > now + _LEAD:
                yield Pause(now := due - _LEAD + _LEAD_STEP)
            if self.filling and self.filling.is_over(now):
                conversations = self.filling.has_conversations
                self._cooldown = self.filling.in_service if load.cools_down and not conversations else 0
                self.load, self.filling = load.sized(now / SERVICE_TIMES_TO_FILL, conversations), None
            if not (self.filling or index < load.warmup or due < load.ramp_up + load.build_up):
                self._first, self.measured_from = place, due
                return
            yield Arrival(due, True)

    @property
    def _count(self) -> int:
        """The arrivals that the measured period has room for."""
        assert self.load.rate
        return math.ceil(self.load.seconds * self.load.rate - 1e-9)

    def _measured(self) -> Iterator[float]:
        load, start = self.load, self.measured_from or 0.0
        if load.stages:
            dues = self._staged(start)
        elif load.times:
            dues = map(load.times.due, range(int(self._first), load.times.count * load.times.laps))
        else:
            dues = map(self._time, self._counted_places(self._first, self._count, "arrivals"))
        for due in islice(dues, load.number):
            if load.duration and due - start >= load.duration - 1e-9:
                return
            yield due

    def _staged(self, start: float) -> Iterator[float]:
        """Yield the arrivals of each stage. Its first is due just as it begins, which tells the stored rows when."""
        stages = self.load.stages
        for index, (stage, edge) in enumerate(zip(stages, edges_of(stages), strict=False)):
            for place in self._counted_places(0.0, stage.arrivals, f"stage {index}"):
                yield start + edge + min(stage.seconds * place / stage.arrivals, stage.seconds - _STAGE_MARGIN)

    def _counted_places(self, place: float, number: int, part: str) -> Iterator[float]:
        """Yield random arrivals whose number is just what the rate gives.

        Left to chance, 100 arrivals would be 10% off the rate that the run reports, and an overload might not be one.
        Given their sum, each gamma interval is a beta fraction of the time that is left.
        """
        shape, random = self.load.burstiness, Random(f"{self._seed} {part}")
        end = place + number
        for left in reversed(range(number)):
            yield place
            place += (end - place) * random.betavariate(shape, shape * left) if shape and left else 1

    def _places(self, place: float, part: str) -> Iterator[float]:
        """Yield endless arrivals at a rate of one."""
        shape, random = self.load.burstiness, Random(f"{self._seed} {part}")
        while True:
            yield place
            place += random.gammavariate(shape, 1 / shape) if shape else 1

    def _time(self, place: float) -> float:
        """Return the time by which this many arrivals are expected, given the ramp and the rate at the start."""
        load = self.load
        rate, ramp_up = load.stages[0].rate if load.stages else load.rate or 1.0, load.ramp_up
        in_ramp = rate * ramp_up / 2
        return math.sqrt(2 * place * ramp_up / rate) if place < in_ramp else ramp_up + (place - in_ramp) / rate


def part_of(total: int, index: int, count: int) -> int:
    """Return the size of part `index`, when `total` is split into `count` parts as evenly as possible."""
    return total // count + (index < total % count)
