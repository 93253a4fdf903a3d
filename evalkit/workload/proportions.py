"""Draws items at random in given proportions, which hold exactly even over short stretches."""

import math
from collections.abc import Iterator, Mapping
from random import Random
from typing import TypeVar

T = TypeVar("T")
_MAX_ROUND = 1000


def in_proportion(weights: Mapping[T, float], random: Random) -> Iterator[T]:
    """Yield the keys endlessly, in shuffled rounds that are just long enough to include the rarest."""
    total = sum(weights.values())
    fractions = {item: weight / total for item, weight in weights.items() if weight > 0}
    size = min(_MAX_ROUND, math.ceil(1 / min(fractions.values()) - 1e-9))
    owed = dict.fromkeys(fractions, 0.0)
    while True:
        items = []
        for _ in range(size):
            for item, fraction in fractions.items():
                owed[item] += fraction
            items.append(max(owed, key=owed.__getitem__))
            owed[items[-1]] -= 1
        random.shuffle(items)
        yield from items
