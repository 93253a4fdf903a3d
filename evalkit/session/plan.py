"""What to run: the steps of an invocation, and the workers that each needs."""

import math
import os
import resource
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

from ..errors import EvalkitError
from ..load.level import Level
from ..options import flag_of
from ..settings import Lengths, Settings

_LEAST_NUMBER, _PER_STREAM = 20, 4
_SPARE_FILES = 32
# What one worker carries with room to spare, for `--workers auto`.
_STREAMS_PER_WORKER, _RATE_PER_WORKER = 512, 200


@dataclass(frozen=True)
class Step:
    level: Level
    lengths: Lengths
    most_requests: int | None = None  # about as many as a timed level can send, if that is known


def level_for(
    settings: Settings, parallel: int | None, rate: float | None, number: int | None, usual: int | None = None
) -> Level:
    """`number` is the user's. `usual` is a search's own choice, which keeps the warm-up."""
    parallel = parallel or (None if rate else 1)
    warmup = settings.warmup_num
    if warmup is None:
        warmup = 0 if number or settings.ramp_up else min(parallel or 1, math.ceil(rate or parallel or 1))
    if number is None and settings.duration is None:
        number = usual or max(_LEAST_NUMBER, _PER_STREAM * (parallel or 1))
    if 0 < warmup < 1:
        if number is None:
            raise EvalkitError("A --warmup-num below 1 is a share of --number. With --duration, give a count.")
        warmup = max(1, round(warmup * number))
    burstiness = None if settings.arrival == "constant" else settings.burstiness or 1.0
    return Level(parallel, rate, number, settings.duration, int(warmup), settings.ramp_up, burstiness)


def steps(settings: Settings) -> list[Step]:
    loads = list(product(settings.parallel or [None], settings.rate or [None]))
    numbers = settings.number if len(settings.number) > 1 else (settings.number or (None,)) * len(loads)
    levels = [level_for(settings, *load, number) for load, number in zip(loads, numbers, strict=True)]
    return [Step(level, lengths) for lengths in settings.lengths for level in levels]


def replay(settings: Settings, times: Sequence[float]) -> list[Step]:
    """A trace's steps. It runs to its end unless `--number` or `--duration` ends it sooner."""
    for name in ("rate", "sweep", "search", "ramp_up", "batch_size"):
        if getattr(settings, name):
            raise EvalkitError(f"A trace has its own times. Leave out {flag_of(name)}; --speed changes the pace.")

    def timed(level: Level, parallel: int | None) -> Level:
        if (warmup := level.warmup if settings.warmup_num else 0) >= len(times):
            raise EvalkitError(f"The trace has {len(times):,} requests, so --warmup-num leaves none to measure.")
        end = times[warmup] + (settings.duration or math.inf)
        kept = [
            at - times[0]
            for at in times[: warmup + level.number if settings.number and level.number else None]
            if at < end
        ]
        number = len(kept) - warmup
        if not kept[-1]:  # all at once, which has no rate
            return Level(parallel or len(kept), None, number, None, warmup)
        rate = float(f"{(len(kept) - 1) / kept[-1]:.4g}")
        return Level(parallel, rate, number, settings.duration, warmup, times=tuple(kept))

    sized = settings if settings.number else replace(settings, number=(len(times),))
    return [replace(s, level=timed(s.level, s.level.parallel if settings.parallel else None)) for s in steps(sized)]


def each_once(steps: Sequence[Step], samples: int) -> list[Step]:
    """An eval's steps."""
    return [replace(step, level=replace(step.level, number=samples, warmup=0)) for step in steps]


def worker_count(settings: Settings, level: Level) -> int:
    if settings.workers == "auto" and level.rate and level.parallel:
        count = 1  # a cap that is split makes requests wait while another worker has a free slot
    elif settings.workers == "auto":
        need = level.rate / _RATE_PER_WORKER if level.rate else (level.parallel or 1) / _STREAMS_PER_WORKER
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        count = math.ceil(need) if settings.ray else max(1, min(math.ceil(need), cores - 1))
    else:
        count = int(settings.workers)
    return min(count, level.parallel or count)


def most_streams(settings: Settings, level: Level) -> float:
    """What the limit on open files allows. Each worker raises its own to the hard limit."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if hard == resource.RLIM_INFINITY or settings.ray:
        return math.inf
    return (min(hard, 2**20) - _SPARE_FILES) * worker_count(settings, level)


def check_limits(settings: Settings, level: Level) -> None:
    streams = min(level.parallel or 0, level.number + level.warmup if level.number else math.inf)
    if streams > (most := most_streams(settings, level)):
        raise EvalkitError(
            f"--parallel {level.parallel} is over the {most:,.0f} streams that the limit on open files allows. "
            "Raise it (ulimit -Hn), or add --workers."
        )
