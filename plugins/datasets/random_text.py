"""Random words, of an exact length in tokens."""

import math
from collections.abc import Callable, Iterator
from itertools import count
from random import Random
from typing import Literal

from evalkit.plugin import Batch, Context, Conversation, Dataset, EvalkitError, Turn, option


def _length_sampler(
    random: Random, shape: str, bounds: tuple[int, int], stdev: float | None, least: int
) -> Callable[[], int]:
    """Return a function that draws lengths. One length is their mean; a range bounds them, around its middle."""
    low, high = bounds
    mean = (low + high) / 2
    if shape == "uniform" and stdev is None:
        return lambda: random.randint(low, high)
    spread = stdev if stdev is not None else (high - low) / 6 or mean / 4
    floor, ceiling = (low, high) if low < high else (min(least, low), math.inf)
    sigma = math.sqrt(math.log1p((spread / mean) ** 2))
    draws: dict[str, Callable[[], float]] = {
        "uniform": lambda: mean + math.sqrt(3) * spread * random.uniform(-1, 1),
        "normal": lambda: random.gauss(mean, spread),
        "lognormal": lambda: mean * random.lognormvariate(-sigma * sigma / 2, sigma),
    }

    def bounded() -> int:
        for _ in range(10_000):
            if floor <= (length := round(draws[shape]())) <= ceiling:
                return length
        raise EvalkitError(f"A spread of {spread:g} hardly ever gives a length from {low} to {high}. Lower it.")

    return bounded


class RandomText(Dataset):
    """Random words, exactly as many tokens as asked."""

    synthetic = True

    prefix_length: int = option(0, "Tokens that open every prompt, on top of its length.", minimum=0, maximum=10**7)
    prefix_count: int = option(1, "Different prefixes, used in turn.", minimum=1, maximum=10**6)
    length_distribution: Literal["uniform", "normal", "lognormal"] = option(
        "uniform", "Of lengths around --input-tokens, or within their range."
    )
    input_stdev: float | None = option(
        None, "Their standard deviation. Unless uniform, a quarter of the mean or a sixth of the range.", minimum=0
    )
    output_stdev: float | None = option(None, "The same for output caps, which vary only if it is given.", minimum=0)

    def __post_init__(self) -> None:
        if self.prefix_count > 1 and not self.prefix_length:
            raise EvalkitError("--prefix-count needs --prefix-length.")

    def length_samplers(self, context: Context) -> tuple[Callable[[], int], Callable[[], int | None]]:
        """Return functions that draw a prompt's length, and an output cap or None for the run's."""
        random, shape = context.shape_random, self.length_distribution
        length = _length_sampler(random, shape, context.length_range(), self.input_stdev, context.template_tokens + 1)
        if not self.output_stdev:
            return length, lambda: None
        return length, _length_sampler(random, shape, context.output_range(), self.output_stdev, 1)

    def load(self, context: Context) -> Iterator[Turn | Conversation]:
        random, turns = context.shape_random, context.turn_range()
        length, cap = self.length_samplers(context)
        prefixes: list[str] = []
        for index in count():
            if index < self.prefix_count:
                prefixes.append(context.words(self.prefix_length))
            tokens, shared = self.prefix_length + length(), self.prefix_length if index >= self.prefix_count else 0
            prompt = context.prompt_of_length(tokens, prefixes[index % self.prefix_count])
            first = self.finished(Turn(prompt, cap(), tokens, shared), context)
            if turns == (1, 1):
                yield first
            else:  # a later turn has as much text as the first, whose length takes in the template
                sizes = [max(1, length() - context.template_tokens) for _ in range(random.randint(*turns) - 1)]
                yield Conversation([first, *(Turn(context.words(size), cap()) for size in sizes)])

    def finished(self, turn: Turn, context: Context) -> Turn:
        return turn


class RandomMultiTurn(RandomText):
    """The same as random with --multi-turn."""

    defaults = {"multi_turn": True}


class RandomRerank(Dataset):
    """A random query of the length asked, with random documents."""

    synthetic = True

    num_documents: int = option(10, "Documents for each query.", minimum=1, maximum=10**5)
    document_length_ratio: float = option(1.0, "A document's length over the query's.", above=0, maximum=10**4)

    def load(self, context: Context) -> Iterator[Turn]:
        bounds = context.length_range()
        while True:
            tokens = context.shape_random.randint(*bounds)
            size = max(1, round(tokens * self.document_length_ratio))
            yield Turn(Batch([context.words(size) for _ in range(self.num_documents)], context.words(tokens)))
