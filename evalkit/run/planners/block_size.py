"""The size of a block of `ab`: just long enough for a steady load, since drift cancels best over a short time."""

import math
from array import array
from collections.abc import Sequence
from dataclasses import replace

from ...load.schedule import Load, Replay
from .probes import Pace

_MIN_REQUESTS, _MIN_SECONDS = 10, 0.5
_ROUNDS, _ROUNDS_OF_CONVERSATIONS = 4, 2  # a block's size, as a multiple of the requests in flight
_ROUNDS_TO_FILL = 2  # at a request rate, since a server that batches slows down as it fills
_WANTED_PAIRS = 8  # a small --number is split into this many pairs of blocks
_MAX_EQUAL_BLOCKS = 32  # later ones grow, since each comparison reads both runs in full


def block_load(load: Load, pace: Pace, conversations: bool, sent: int, most: int | None, warmup: int | None) -> Load:
    """The next block's load. `sent` counts earlier blocks' requests, `most` is --number and `warmup` --warmup-num."""
    load = replace(load, fills=False, service_times=0.0, cools_down=False)  # both sides must get the same requests
    rounds = _ROUNDS_OF_CONVERSATIONS if conversations else _ROUNDS
    if load.rate:
        in_flight = math.ceil(load.rate * pace.build_up)
        per_second = load.rate
    else:
        in_flight = load.concurrency or 1
        per_second = in_flight / pace.build_up if pace.build_up else 0
    least = 1 if conversations and not load.rate else _MIN_REQUESTS
    number = max(least, rounds * in_flight, math.ceil(per_second * _MIN_SECONDS), sent // _MAX_EQUAL_BLOCKS)
    if most:
        number = min(number, max(most // _WANTED_PAIRS, 2 * in_flight, 1), most - sent)
    if conversations and load.rate and not load.times:
        # A warm-up request has only one turn, so whole conversations build the load up instead.
        return replace(load, number=number, warmup=warmup or 0, build_up=pace.build_up)
    filling = in_flight * (_ROUNDS_TO_FILL if load.rate else 1)
    return replace(load, number=number, warmup=max(1, filling) if warmup is None else warmup)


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
