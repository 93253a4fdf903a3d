"""A schedule of request rates, as `--stages` gives it, and which of its stages are surges."""

import math
import re
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from ..errors import EvalkitError
from ..plugin.options import seconds

MOST_STAGES = 100
_SHORTEST, _LONGEST, _HIGHEST_RATE = 0.1, 1e8, 1e6


class Stage(NamedTuple):
    """A time at one request rate. At a rate of zero it is a pause."""

    seconds: float
    rate: float

    @classmethod
    def parse(cls, text: str) -> "Stage":
        """Read a stage such as `60s:5`."""
        length, _, rate = text.rpartition(":")
        try:
            stage = cls(seconds(length), float(rate))
        except ValueError:
            raise EvalkitError(f"--stages takes TIME:RATE for each stage, such as 60s:5, not {text!r}.") from None
        if not _SHORTEST <= stage.seconds <= _LONGEST:
            raise EvalkitError(f"--stages {text}: a stage lasts from {_SHORTEST:g} to {_LONGEST:,.0f} seconds.")
        if not 0 <= stage.rate <= _HIGHEST_RATE:
            raise EvalkitError(f"--stages {text}: a rate is from 0, which is a pause, to {_HIGHEST_RATE:,.0f}.")
        if stage.rate and not stage.arrivals:
            raise EvalkitError(f"--stages {text} is too short for one arrival. Lengthen it, or give 0 for a pause.")
        return stage

    @property
    def arrivals(self) -> int:
        """The whole number of arrivals that is nearest to what its rate gives."""
        return math.floor(self.seconds * self.rate + 0.5)

    def __str__(self) -> str:
        return f"{self.seconds:.12g}s:{self.rate:.12g}"


def parse_stages(words: Sequence[str]) -> tuple[Stage, ...]:
    """Read the values of `--stages`. One may hold several stages, with commas or spaces between them."""
    texts = [text for word in words for text in re.split(r"[\s,]+", word.strip(" ,"))]
    if len(texts) > MOST_STAGES:
        raise EvalkitError(f"--stages takes up to {MOST_STAGES} stages, not {len(texts):,}. For more, replay a trace.")
    stages = tuple(map(Stage.parse, texts))
    if stages and not stages[0].rate:
        raise EvalkitError("--stages cannot begin with a pause. To begin on an idle server, give --warmup-num 0.")
    return stages


def edges_of(stages: Sequence[Stage]) -> list[float]:
    """Return the seconds at which each stage begins, and at which the last one ends."""
    return [0.0, *accumulate(stage.seconds for stage in stages)]


def is_surge(stages: Sequence[Stage], index: int) -> bool:
    """Return whether the rate falls after a stage. The lowest rate is no surge, even before a pause."""
    rates = [stage.rate for stage in stages]
    return index + 1 < len(rates) and rates[index] > max(rates[index + 1], min(filter(None, rates)))


def rises_after(stages: Sequence[Stage], surge: int) -> list[int]:
    """Return the stages after a surge at which the rate rises, up to the next surge or else the run's end."""
    rates, rises = [stage.rate for stage in stages], []
    for index in range(surge + 2, len(rates)):
        if rates[index] > rates[index - 1]:
            rises.append(index)
            last_alike = index
            while rates[last_alike + 1 : last_alike + 2] == [rates[index]]:
                last_alike += 1
            if rates[index] >= rates[surge] or is_surge(stages, last_alike):
                return rises
    return [*rises, len(rates)]
