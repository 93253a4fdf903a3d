"""How large a block of `ab` is: as short as lets the load be steady, since drift cancels best over a short time."""

import math
from array import array
from collections.abc import Sequence
from dataclasses import replace

from ...load.schedule import Load, Replay
from .probe_size import Pace

_LEAST_REQUESTS, _LEAST_SECONDS = 10, 0.5
_ROUNDS, _ROUNDS_OF_CONVERSATIONS = 4, 2  # how often each slot is filled, or how many latencies pass
_WANTED_PAIRS = 8  # out of a small --number
_MOST_EQUAL_BLOCKS = 32  # later ones grow, since each look at the runs reads them whole


def block_load(load: Load, pace: Pace, conversations: bool, sent: int, most: int | None, warmup: int | None) -> Load:
    """`sent` were measured in earlier blocks, of `most` in all. `warmup` is the user's own."""
    rounds = _ROUNDS_OF_CONVERSATIONS if conversations else _ROUNDS
    if load.rate:
        in_flight = math.ceil(load.rate * pace.build_up)
        per_second = load.rate
    else:
        in_flight = load.concurrency or 1
        per_second = in_flight / pace.build_up if pace.build_up else 0
    least = 1 if conversations and not load.rate else _LEAST_REQUESTS
    number = max(least, rounds * in_flight, math.ceil(per_second * _LEAST_SECONDS), sent // _MOST_EQUAL_BLOCKS)
    if most:
        number = min(number, max(most // _WANTED_PAIRS, 2 * in_flight, 1), most - sent)
    if conversations and load.rate and not load.times:  # whole ones must be going on, and a warm-up has one turn
        return replace(load, number=number, warmup=warmup or 0, build_up=pace.build_up)
    return replace(load, number=number, warmup=max(1, in_flight) if warmup is None else warmup)


def next_of_trace(load: Load, first: int) -> Load:
    """The block with the trace's arrivals from `first` on. After its end, the trace begins again."""
    assert load.times
    assert load.number
    recorded, count = load.times.recorded, load.number + load.warmup
    period = _period(recorded)
    laps_and_places = (divmod(index, len(recorded)) for index in range(first, first + count))
    times = array("d", (lap * period + recorded[place] for lap, place in laps_and_places))
    times[-1] += 1e-6  # or a block of requests that all came at once would have no rate
    return replace(load, times=Replay(times, count, load.times.speed))


def _period(times: Sequence[float]) -> float:
    return (times[-1] - times[0]) * len(times) / (len(times) - 1)
