"""How long a search's probe at a rate must last. A short burst passes at any rate, as no backlog can show."""

import math
from dataclasses import dataclass, replace

from ..analysis.figures import Run
from ..settings import Settings
from . import plan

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


def step_at(settings: Settings, rate: float, pace: Pace, least_requests: int = 0) -> plan.Step:
    """It is as long as the user asks, or longer."""
    cap, number = next(iter(settings.parallel), None), next(iter(settings.number), None)
    least = max(_LEAST_REQUESTS, math.ceil(rate * _LEAST_SECONDS), math.ceil(least_requests / pace.turns))
    level = plan.level_for(settings, cap, rate, number, least)
    if pace.turns > 1:
        # By the clock, since a count would end with conversations that dwindle away while still measured.
        seconds = max(
            pace.seconds, level.duration or 0, (level.number or 0) / rate * (_POISSON_LUCK if least_requests else 1)
        )
        level = replace(level, number=None, duration=float(math.ceil(seconds)), build_up=pace.build_up)
    else:
        level = replace(
            level,
            number=level.number and max(level.number, math.ceil(rate * pace.seconds)),
            duration=level.duration and max(level.duration, pace.seconds),
            warmup=max(level.warmup, math.ceil(rate * pace.build_up)),
        )
    if settings.multi_turn and not pace.latency:  # the first only has to show how long a turn takes
        level = replace(level, number=None, duration=level.duration or (level.number or least) / rate)
    most = math.ceil(_POISSON_LUCK * rate * pace.turns * level.duration) if level.duration and pace.latency else None
    return plan.Step(level, settings.lengths[0], most)


def seconds_of(step: plan.Step) -> float:
    """For how long it is measured."""
    level = step.level
    assert level.rate
    return min(level.duration or math.inf, (level.number or math.inf) / level.rate)
