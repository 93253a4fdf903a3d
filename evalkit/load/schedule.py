"""A run's load: its concurrency or request rate, its length, and when each request is due."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, repeat
from random import Random


@dataclass(frozen=True)
class Replay:
    """The first `count` arrival times of a trace, at a given speed, repeated `laps` times."""

    recorded: Sequence[float]
    count: int
    speed: float = 1.0
    laps: int = 1

    @property
    def span(self) -> float:
        """From the first arrival of a lap to its last."""
        return (self.recorded[self.count - 1] - self.recorded[0]) / self.speed

    @property
    def rate(self) -> float:
        return (self.count - 1) / self.span

    def __iter__(self) -> Iterator[float]:
        first, period = self.recorded[0], self.count / self.rate  # two laps are one mean interval apart
        for lap in range(self.laps):
            for at in islice(self.recorded, self.count):
                yield lap * period + (at - first) / self.speed

    def peak_rate(self) -> float:
        """The most arrivals in one second, approximately. It is used only to size buffers."""
        if self.span < 1:
            return min(self.count * self.laps, max(self.count, self.rate))
        peak = place = 0
        while place < self.count:
            end = bisect_left(self.recorded, self.recorded[place] + self.speed, place + 1, self.count)
            peak, place = max(peak, end - place), end
        return peak


@dataclass(frozen=True)
class Load:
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

    @cached_property
    def peak_rate(self) -> float | None:
        """Requests in the busiest second."""
        return self.times.peak_rate() if self.times else self.rate

    @property
    def staggered(self) -> bool:
        """Whether every concurrency slot has a warm-up request, so that the slots can start at different times."""
        return self.rate is None and self.warmup >= (self.concurrency or 1) > 1

    def schedule(self, seed: int) -> Iterator[tuple[float | None, bool]]:
        """Each request's due time and whether it is warm-up, up to the duration. `number` is not applied."""
        if self.rate is None:
            yield from repeat((None, True), self.warmup)
            while True:
                yield None, False
        start = None
        for index, due in enumerate(self.times or self._arrivals(self.rate, Random(f"{seed} arrivals"))):
            if index < self.warmup or due < self.ramp_up + self.build_up:
                yield due, True
                continue
            start = due if start is None else start
            if self.duration and due - start >= self.duration - 1e-9:
                return
            yield due, False

    def scheduled(self, seed: int) -> int | None:
        """How many measured requests fall due in an open loop with a duration, sent or not."""
        if not (self.rate and self.duration):
            return None
        return sum(1 for _ in islice((due for due, warmup in self.schedule(seed) if not warmup), self.number))

    def _arrivals(self, rate: float, random: Random) -> Iterator[float]:
        """Draw arrivals at a rate of one, and map each to the time at which that many are expected, given the ramp."""
        in_ramp = rate * self.ramp_up / 2
        count = 0.0
        while True:
            if count < in_ramp:
                yield math.sqrt(2 * count * self.ramp_up / rate)
            else:
                yield self.ramp_up + (count - in_ramp) / rate
            count += 1 if self.burstiness is None else random.gammavariate(self.burstiness, 1 / self.burstiness)


def part_of(total: int, index: int, count: int) -> int:
    """The size of part `index`, when `total` is split into `count` parts as evenly as possible."""
    return total // count + (index < total % count)
