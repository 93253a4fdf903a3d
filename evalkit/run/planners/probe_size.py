"""How long a search's probe at a rate must last. A short burst passes at any rate, as no backlog can show."""

import math
from dataclasses import dataclass, replace

from ...analysis.run import Run
from ...config.settings import PerfSettings
from ...load.schedule import Load
from ..loads import load_for

_LEAST_SECONDS, _LEAST_REQUESTS = 3, 10
_LATENCIES, _BUILD_UPS = 8, 2
_WAITS = 5  # for each turn of a conversation, so that an overload of 3% lifts its waits by a tenth
_POISSON_LUCK = 1.2  # how many more requests than the mean a timed probe may have


@dataclass(frozen=True)
class Pace:
    """What the probes so far have shown of the workload."""

    latency: float = 0.0
    build_up: float = 0.0
    first_wait: float = 0.0
    turns: float = 1.0

    @property
    def seconds(self) -> float:
        """That are measured, after the build-up."""
        return max(_LATENCIES * self.latency, _BUILD_UPS * self.build_up, _WAITS * self.turns * self.first_wait)

    def seen_in(self, run: Run) -> "Pace":
        if run.latency is None:
            return self
        talks = run.conversations
        # The quickest start and the time after it are free of queueing, which would stretch the next probe.
        first_wait = (run.ttft or run.latency).min
        latency = run.latency.p50 - (run.ttft.p50 - first_wait if run.ttft else 0)
        return Pace(
            max(self.latency, latency),
            max(self.build_up, talks.build_up if talks else latency),
            max(self.first_wait, first_wait),
            talks.turns if talks else 1.0,
        )


def load_at(settings: PerfSettings, rate: float, pace: Pace, least_requests: int = 0) -> Load:
    """The load of a probe at this rate. It lasts as long as the user asks, or longer."""
    cap, number = next(iter(settings.parallel), None), next(iter(settings.number), None)
    least = max(_LEAST_REQUESTS, math.ceil(rate * _LEAST_SECONDS), math.ceil(least_requests / pace.turns))
    load = load_for(settings, cap, rate, number, least)
    if pace.turns > 1:
        # By the clock, since a count would end with conversations that dwindle away while still measured.
        seconds = max(
            pace.seconds, load.duration or 0, (load.number or 0) / rate * (_POISSON_LUCK if least_requests else 1)
        )
        load = replace(load, number=None, duration=float(math.ceil(seconds)), build_up=pace.build_up)
    else:
        load = replace(
            load,
            number=load.number and max(load.number, math.ceil(rate * pace.seconds)),
            duration=load.duration and max(load.duration, pace.seconds),
            warmup=max(load.warmup, math.ceil(rate * pace.build_up)),
        )
    if settings.multi_turn and not pace.latency:  # the first only has to show how long a turn takes
        load = replace(load, number=None, duration=load.duration or (load.number or least) / rate)
    return load


def most_requests(load: Load, pace: Pace) -> int | None:
    """About as many as a timed probe can send, if that is known."""
    if not (load.rate and load.duration and pace.latency):
        return None
    return math.ceil(_POISSON_LUCK * load.rate * pace.turns * load.duration)


def seconds_of(load: Load) -> float:
    """The seconds for which a probe is measured."""
    assert load.rate
    return min(load.duration or math.inf, (load.number or math.inf) / load.rate)
