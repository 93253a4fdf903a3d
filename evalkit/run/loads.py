"""The loads that the options of `perf` ask for."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from itertools import product

from ..config.load import PerfLoadSettings
from ..errors import EvalkitError
from ..load.schedule import Load, Replay
from ..plugin.options import flag_of

_MIN_NUMBER, _NUMBER_PER_CONCURRENCY = 20, 4  # for the default --number


def load_for(
    settings: PerfLoadSettings, parallel: int | None, rate: float | None, number: int | None, usual: int | None = None
) -> Load:
    """One load, with the default warm-up and size. `number` is the user's, and `usual` a search's own choice."""
    parallel = parallel or (None if rate else 1)
    warmup = settings.warmup_num
    if warmup is None:
        warmup = 0 if number or settings.ramp_up else min(parallel or 1, math.ceil(rate or parallel or 1))
    if number is None and settings.longest is None:
        number = usual or max(_MIN_NUMBER, _NUMBER_PER_CONCURRENCY * (parallel or 1))
    if 0 < warmup < 1:
        if number is None:
            raise EvalkitError("A --warmup-num below 1 is a fraction of --number. With --duration, give a count.")
        warmup = max(1, round(warmup * number))
    return Load(parallel, rate, number, settings.longest, int(warmup), settings.ramp_up, settings.arrival_shape)


def listed_loads(settings: PerfLoadSettings) -> list[Load]:
    pairs = list(product(settings.parallel or [None], settings.rate or [None]))
    numbers = settings.number if len(settings.number) > 1 else (settings.number or (None,)) * len(pairs)
    return [load_for(settings, *pair, number) for pair, number in zip(pairs, numbers, strict=True)]


def sized_loads(settings: PerfLoadSettings, items: int) -> list[Load]:
    """The listed loads, each with all of a trace's conversations, or enough to reach its concurrency."""
    pairs = product(settings.parallel or [None], settings.rate or [None])
    return [load_for(settings, parallel, rate, max(items, parallel or 1)) for parallel, rate in pairs]


def replayed_loads(settings: PerfLoadSettings, times: Sequence[float], speed: float) -> list[Load]:
    """A trace's loads. It runs to its end unless `--number` or `--duration` ends it sooner."""
    for name in ("rate", "sweep", "ramp_up", "batch_size"):
        if getattr(settings, name, None):
            raise EvalkitError(f"A trace has its own times. Leave out {flag_of(name)}; --speed changes the pace.")
    if settings.search not in (None, "speed"):
        raise EvalkitError("A trace has its own times. Use --search speed.")

    def timed(load: Load, parallel: int | None) -> Load:
        if (warmup := load.warmup if settings.warmup_num else 0) >= len(times):
            raise EvalkitError(f"The trace has {len(times):,} requests, so --warmup-num leaves none to measure.")
        count = bisect_left(times, times[warmup] + (settings.longest or math.inf) * speed)
        replay = Replay(times, min(count, warmup + load.number) if load.number else count, speed)
        if not replay.span:  # all at once, which has no rate
            return Load(parallel or replay.count, None, replay.count - warmup, None, warmup)
        return replaying(replay, parallel, settings.longest, warmup)

    sized = settings if settings.number else replace(settings, number=(len(times),))
    return [timed(load, load.concurrency if settings.parallel else None) for load in listed_loads(sized)]


def replaying(replay: Replay, cap: int | None, duration: float | None, warmup: int) -> Load:
    number = replay.count * replay.laps - warmup
    return Load(cap, float(f"{replay.rate:.4g}"), number, duration, warmup, times=replay)
