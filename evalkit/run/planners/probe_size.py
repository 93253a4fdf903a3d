"""How long a probe at a rate or a speed must last. A short burst passes at any rate, as no backlog can show."""

import math
from dataclasses import dataclass, replace

from ...analysis.run import ClassResult, Run
from ...config.settings import PerfSettings
from ...load.schedule import Load
from ..loads import load_for, replaying

_MIN_SECONDS, _MIN_REQUESTS = 3, 10
_LATENCIES, _BUILD_UPS = 8, 2  # a probe lasts at least this many times the latency, and the build-up
_TTFTS_PER_TURN = 5  # long enough for an overload of 3% to raise a conversation's waits by a tenth
_POISSON_HEADROOM = 1.2  # a timed probe may send this many times its expected number of requests


@dataclass(frozen=True)
class Pace:
    """The workload's timing without queueing, as the runs so far have shown it. Times are in seconds."""

    latency: float = 0.0
    build_up: float = 0.0  # until the number of requests in flight is steady
    min_ttft: float = 0.0  # the lowest TTFT
    turns: float = 1.0  # per conversation

    @property
    def seconds(self) -> float:
        """How long a probe must be measured for, after its build-up."""
        return max(_LATENCIES * self.latency, _BUILD_UPS * self.build_up, _TTFTS_PER_TURN * self.turns * self.min_ttft)

    def seen_in(self, run: Run) -> "Pace":
        pace, conversations = self, run.conversations
        parts: list[Run | ClassResult] = [*run.by_class.values()] or [run]
        for part in parts:  # a slow class hides in the statistics of all
            if part.latency is None:
                continue
            # The lowest TTFT plus the decode time leaves out queueing, which would stretch the next probe.
            min_ttft = (part.ttft or part.latency).min
            latency = part.latency.p50 - (part.ttft.p50 - min_ttft if part.ttft else 0)
            build_up = part.conversations.build_up if part.conversations else latency
            pace = Pace(
                max(pace.latency, latency),
                max(pace.build_up, build_up),
                max(pace.min_ttft, min_ttft),
                conversations.turns if conversations else 1.0,
            )
        return pace


def load_at(
    settings: PerfSettings,
    rate: float,
    pace: Pace,
    min_requests: int = 0,
    min_arrivals: int = 0,
    conversations: bool = False,
) -> Load:
    """The load of a probe at this rate. It lasts as long as the user asks, or longer."""
    cap, number = next(iter(settings.parallel), None), next(iter(settings.number), None)
    least = max(_MIN_REQUESTS, min_arrivals, math.ceil(rate * _MIN_SECONDS), math.ceil(min_requests / pace.turns))
    load = load_for(settings, cap, rate, number, least)
    if pace.turns > 1:
        # Timed, since with a fixed count the load would tail off while it is still being measured.
        seconds = max(
            pace.seconds, load.duration or 0, (load.number or 0) / rate * (_POISSON_HEADROOM if min_requests else 1)
        )
        load = replace(load, number=None, duration=float(math.ceil(seconds)), build_up=pace.build_up)
    else:
        load = replace(
            load,
            number=load.number and max(load.number, math.ceil(rate * pace.seconds)),
            duration=load.duration and max(load.duration, pace.seconds),
            warmup=max(load.warmup, math.ceil(rate * pace.build_up)),
        )
    if conversations and not pace.latency:  # the first probe only has to show how long a turn takes
        load = replace(load, number=None, duration=load.duration or (load.number or least) / rate)
    return load


def replay_at(first: Load, speed: float, pace: Pace, min_requests: int = 0) -> Load:
    """The requests of the `first` probe at another speed, repeated until they last as long as a probe must."""
    assert first.times
    replay = replace(first.times, speed=speed)
    seconds = max(pace.seconds + pace.build_up, first.duration or _MIN_SECONDS)
    wanted = max(_MIN_REQUESTS, min_requests, 0.95 * seconds * replay.rate)
    laps = math.ceil((wanted + first.warmup) / replay.count)
    return replaying(replace(replay, laps=laps), first.concurrency, None, first.warmup)


def most_requests(load: Load, pace: Pace) -> int | None:
    """An upper estimate of the requests that a timed probe sends, or None if it is unknown."""
    if not (load.rate and load.duration and pace.latency):
        return None
    return math.ceil(_POISSON_HEADROOM * load.rate * pace.turns * load.duration)


def seconds_of(load: Load) -> float:
    """The seconds for which a probe is measured."""
    assert load.rate
    return min(load.duration or math.inf, (load.number or math.inf) / load.rate)
