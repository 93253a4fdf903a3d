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

_MIN_NUMBER = 20
# A closed loop's default size, in requests for each slot. Few slots get more rounds, or a p90 would have no samples.
_MIN_ROUNDS, _MAX_ROUNDS, _ENOUGH_IN_A_CLOSED_LOOP = 4, 8, 128
_WARMUP_ROUNDS = 2  # one opens the slots, and the next replaces the requests that ran on a half-empty server
# An open loop's default size: enough requests for a p50 unless those take too long, and time for a backlog to show.
_ENOUGH_IN_AN_OPEN_LOOP, _SECONDS_FOR_ENOUGH, _SERVICE_TIMES = 200, 60, 10


def _default_number(parallel: int | None, rate: float | None) -> int:
    if rate:
        return max(_MIN_NUMBER, min(_ENOUGH_IN_AN_OPEN_LOOP, math.ceil(rate * _SECONDS_FOR_ENOUGH)))
    slots = parallel or 1
    return max(_MIN_NUMBER, _MIN_ROUNDS * slots, min(_MAX_ROUNDS * slots, _ENOUGH_IN_A_CLOSED_LOOP))


def load_for(
    settings: PerfLoadSettings, parallel: int | None, rate: float | None, number: int | None, usual: int | None = None
) -> Load:
    """Return one load, with the default warm-up and size. `number` is the user's, and `usual` a search's choice."""
    parallel = parallel or (None if rate else 1)
    is_unsized = number is None and settings.longest is None
    if is_unsized:
        number = usual or _default_number(parallel, rate)
    load = Load(parallel, rate, number, settings.longest, 0, settings.ramp_up, settings.arrival_shape)
    if (warmup := settings.warmup_num or 0) and warmup < 1:
        if number is None:
            raise EvalkitError("A --warmup-num below 1 is a fraction of --number. With --duration, give a count.")
        warmup = max(1, round(warmup * number))
    if settings.warmup_num is not None or settings.ramp_up:
        return replace(load, warmup=int(warmup))
    if rate:
        return replace(load, fills=True, service_times=_SERVICE_TIMES if is_unsized else 0, cools_down=True)
    return replace(load, warmup=_WARMUP_ROUNDS * parallel if parallel and parallel > 1 else 1, cools_down=True)


def reachable_concurrency(settings: PerfLoadSettings) -> float:
    """Return the highest concurrency that a run has enough requests for. The default warm-up reaches any."""
    if settings.warmup_num is None and not settings.ramp_up:
        return math.inf
    return min(settings.number, default=math.inf)


def _staged_load(settings: PerfLoadSettings, cap: int | None) -> Load:
    stages = settings.rate_stages
    mean = sum(stage.seconds * stage.rate for stage in stages) / sum(stage.seconds for stage in stages)
    load = load_for(settings, cap, float(f"{mean:.4g}"), sum(stage.arrivals for stage in stages))
    return replace(load, stages=stages)


def listed_loads(settings: PerfLoadSettings) -> list[Load]:
    """Return a load for each concurrency and rate that the settings list."""
    if settings.stages:
        return [_staged_load(settings, cap) for cap in settings.parallel or [None]]
    rates = settings.rate or [1.0 if settings.search == "rate" else None]  # where a search begins
    pairs = list(product(settings.parallel or [None], rates))
    numbers = settings.number if len(settings.number) > 1 else (settings.number or (None,)) * len(pairs)
    return [load_for(settings, *pair, number) for pair, number in zip(pairs, numbers, strict=True)]


def sized_loads(settings: PerfLoadSettings, items: int) -> list[Load]:
    """Return the listed loads, each with all of a trace's conversations, or enough to reach its concurrency."""
    pairs = product(settings.parallel or [None], settings.rate or [None])
    once = replace(settings, warmup_num=settings.warmup_num or 0)  # a warm-up would use up its first conversations
    return [load_for(once, parallel, rate, max(items, parallel or 1)) for parallel, rate in pairs]


def replayed_loads(settings: PerfLoadSettings, times: Sequence[float], speed: float) -> list[Load]:
    """Return a trace's loads. It runs to its end unless `--number` or `--duration` ends it sooner."""
    for name in ("rate", "stages", "sweep", "ramp_up", "batch_size"):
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
    """Return the load that replays a trace's arrivals, with at most `cap` in flight."""
    number = replay.count * replay.laps - warmup
    return Load(cap, float(f"{replay.rate:.4g}"), number, duration, warmup, times=replay)
