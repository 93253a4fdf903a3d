"""Deals things out in given proportions: at random, yet exact over any short stretch."""

import math
from collections.abc import Iterator, Mapping
from random import Random
from typing import TypeVar

T = TypeVar("T")
_LONGEST_ROUND = 1000


def dealt(weights: Mapping[T, float], random: Random) -> Iterator[T]:
    """Each round is just long enough for the rarest to have its turn, and is shuffled."""
    total = sum(weights.values())
    fractions = {thing: weight / total for thing, weight in weights.items() if weight > 0}
    size = min(_LONGEST_ROUND, math.ceil(1 / min(fractions.values()) - 1e-9))
    owed = dict.fromkeys(fractions, 0.0)
    while True:
        things = []
        for _ in range(size):
            for thing, fraction in fractions.items():
                owed[thing] += fraction
            things.append(max(owed, key=owed.__getitem__))
            owed[things[-1]] -= 1
        random.shuffle(things)
        yield from things
