"""How long a probe at a rate or a speed must last. A short burst passes at any rate, as no backlog can show."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...analysis.run import ClassResult, Run
from ...config.settings import PerfSettings
from ...load.schedule import Load
from ..loads import load_for, replaying

_MIN_SECONDS = 3
_LATENCIES, _BUILD_UPS = 8, 2  # a replay lasts at least this many times the latency, and the build-up
_TTFTS_PER_TURN = 5  # long enough for an overload of 3% to raise a conversation's waits by a tenth


class ProbeSize(NamedTuple):
    """The least that a probe measures."""

    requests: int = 10
    service_times: float = 3


SHORT = ProbeSize()


@dataclass(frozen=True)
class Pace:
    """The workload's timing without queueing, as the runs so far have shown it. Times are in seconds."""

    latency: float = 0.0
    build_up: float = 0.0  # until the number of requests in flight is steady
    min_ttft: float = 0.0  # the lowest TTFT
    turns: float = 1.0  # per conversation

    @property
    def seconds(self) -> float:
        """How long a replay must be measured for, after its build-up."""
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


def load_at(settings: PerfSettings, rate: float, size: ProbeSize, turns: float) -> Load:
    """Return the load of a probe at this rate. It lasts as long as the user asks, or longer."""
    cap, number = next(iter(settings.parallel), None), next(iter(settings.number), None)
    least = max(SHORT.requests, math.ceil(size.requests / turns), math.ceil(rate * _MIN_SECONDS))
    return replace(load_for(settings, cap, rate, number, least), fills=True, service_times=size.service_times)


def replay_at(first: Load, speed: float, pace: Pace, size: ProbeSize) -> Load:
    """Return the requests of the `first` probe at another speed, repeated until they last as long as a probe must."""
    assert first.times
    replay = replace(first.times, speed=speed)
    seconds = max(pace.seconds + pace.build_up, first.duration or _MIN_SECONDS)
    wanted = max(size.requests, 0.95 * seconds * replay.rate)
    laps = math.ceil((wanted + first.warmup) / replay.count)
    return replaying(replace(replay, laps=laps), first.concurrency, None, first.warmup)
