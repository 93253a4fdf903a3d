"""How long a probe at a rate or a speed must last. A short burst passes at any rate, as no backlog can show."""

import math
from dataclasses import dataclass, replace

from ...analysis.run import ClassResult, Run
from ...config.settings import PerfSettings
from ...load.schedule import Load
from ..loads import load_for, replaying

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
        pace, talks = self, run.conversations
        parts: list[Run | ClassResult] = [*run.by_class.values()] or [run]
        for part in parts:  # a slow class hides in the statistics of all
            if part.latency is None:
                continue
            # The quickest start and the time after it are free of queueing, which would stretch the next probe.
            first_wait = (part.ttft or part.latency).min
            latency = part.latency.p50 - (part.ttft.p50 - first_wait if part.ttft else 0)
            build_up = part.conversations.build_up if part.conversations else latency
            pace = Pace(
                max(pace.latency, latency),
                max(pace.build_up, build_up),
                max(pace.first_wait, first_wait),
                talks.turns if talks else 1.0,
            )
        return pace


def load_at(
    settings: PerfSettings,
    rate: float,
    pace: Pace,
    least_requests: int = 0,
    least_arrivals: int = 0,
    conversations: bool = False,
) -> Load:
    """The load of a probe at this rate. It lasts as long as the user asks, or longer."""
    cap, number = next(iter(settings.parallel), None), next(iter(settings.number), None)
    least = max(
        _LEAST_REQUESTS, least_arrivals, math.ceil(rate * _LEAST_SECONDS), math.ceil(least_requests / pace.turns)
    )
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
    if conversations and not pace.latency:  # the first only has to show how long a turn takes
        load = replace(load, number=None, duration=load.duration or (load.number or least) / rate)
    return load


def replay_at(first: Load, speed: float, pace: Pace, least_requests: int = 0) -> Load:
    """The requests of the `first` probe at another speed, repeated until they last as long as a probe must."""
    assert first.times
    replay = replace(first.times, speed=speed)
    seconds = max(pace.seconds + pace.build_up, first.duration or _LEAST_SECONDS)
    wanted = max(_LEAST_REQUESTS, least_requests, 0.95 * seconds * replay.rate)
    laps = math.ceil((wanted + first.warmup) / replay.count)
    return replaying(replace(replay, laps=laps), first.concurrency, None, first.warmup)


def most_requests(load: Load, pace: Pace) -> int | None:
    """About as many as a timed probe can send, if that is known."""
    if not (load.rate and load.duration and pace.latency):
        return None
    return math.ceil(_POISSON_LUCK * load.rate * pace.turns * load.duration)


def seconds_of(load: Load) -> float:
    """The seconds for which a probe is measured."""
    assert load.rate
    return min(load.duration or math.inf, (load.number or math.inf) / load.rate)
