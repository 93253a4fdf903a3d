"""Random words of an exact length in tokens: alone, with pictures, as an agent's turns, or as documents to rank."""

import io
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count
from random import Random
from typing import ClassVar, Literal

from evalkit.plugin import Batch, Context, Conversation, Dataset, EvalkitError, Image, Message, Turn, option

_SUB_AGENTS, _SUB_AGENT_TURNS = (2, 3), (2, 4)  # the fewest and the most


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

    def bounded() -> int:  # a length out of bounds is drawn again, which shifts the mean of a wide distribution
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


class RandomVision(RandomText):
    """Random words and drawn images, whose tokens come on top of the length."""

    image_width: int = option(224, "In pixels.", minimum=1, maximum=8192)
    image_height: int = option(224, "In pixels.", minimum=1, maximum=8192)
    image_num: int = option(1, "Images in each request.", minimum=1, maximum=256)
    image_format: Literal["RGB", "RGBA", "L"] = option("RGB", "The colour mode of the PNG.")
    image_patch_size: int = option(
        28, "Pixels to a token's side, to estimate with if the server reports no usage.", minimum=1
    )

    def finished(self, turn: Turn, context: Context) -> Turn:
        side = self.image_patch_size
        patches = math.ceil(self.image_width / side) * math.ceil(self.image_height / side)
        images = [Image(self._draw(context.text_random), tokens=patches) for _ in range(self.image_num)]
        return replace(turn, prompt=[Message("user", [turn.messages[0].text, *images])])

    def _draw(self, random: Random) -> bytes:
        """Return shapes on blotches of colour, which give a PNG of about a photograph's size."""
        import PIL.Image
        import PIL.ImageDraw

        width, height = self.image_width, self.image_height
        coarse = (math.ceil(width / 8), math.ceil(height / 8))
        blotches = PIL.Image.frombytes("RGB", coarse, random.randbytes(3 * coarse[0] * coarse[1]))
        picture = blotches.resize((width, height), PIL.Image.Resampling.BILINEAR)
        pen = PIL.ImageDraw.Draw(picture)
        for _ in range(random.randint(1, 5)):
            left, top = random.randrange(width), random.randrange(height)
            box = (left, top, left + random.randint(0, width // 3), top + random.randint(0, height // 3))
            random.choice([pen.rectangle, pen.ellipse])(box, fill=tuple(random.randbytes(3)))
        file = io.BytesIO()
        picture.convert(self.image_format).save(file, "PNG", compress_level=1)
        return file.getvalue()


class RandomAgent(RandomText):
    """Random conversations of an agent. --prefix-length is its system prompt, and --input-tokens a tool's result."""

    defaults = {"multi_turn": True}

    sub_agent_chance: float = option(
        0.1, "That two or three sub-agents run before a turn.", metavar="FRACTION", minimum=0, maximum=1
    )

    def load(self, context: Context) -> Iterator[Conversation]:
        random, delay = context.shape_random, context.tool_delay()
        length, cap = self.length_samplers(context)
        systems: dict[tuple[int, bool], str] = {}

        def opening(variant: int, sub_agent: str | None) -> Turn:
            """Sub-agents have a system prompt of their own, of half the length."""
            key, size = (variant, sub_agent is None), self.prefix_length // (2 if sub_agent else 1)
            shared = size if key in systems else 0
            if key not in systems:
                systems[key] = context.words(size)
            messages = [Message("system", systems[key]), Message("user", context.words(length()))]
            return Turn(messages if size else messages[1:], cap(), None, shared, think_time=0.0, sub_agent=sub_agent)

        def result(sub_agent: str | None) -> Turn:
            # A message of the user, since a server refuses a result for a call that its model did not make.
            return Turn(context.words(length()), cap(), think_time=delay * random.expovariate(1), sub_agent=sub_agent)

        for index in count():
            variant, names = index % self.prefix_count, count(1)
            turns = [opening(variant, None)]
            for _ in range(random.randint(*context.turn_range()) - 1):
                for _ in range(random.randint(*_SUB_AGENTS) if random.random() < self.sub_agent_chance else 0):
                    name = f"agent {next(names)}"
                    turns.append(opening(variant, name))
                    turns += [result(name) for _ in range(random.randint(*_SUB_AGENT_TURNS) - 1)]
                turns.append(result(None))
            yield Conversation(turns)


class SpeedBenchmark(Dataset):
    """Two completions each of 1, 6144, 14336 and 30720 tokens, with metrics for each length."""

    synthetic = True
    lengths: ClassVar[tuple[int, ...]] = (1, 6144, 14336, 30720)
    defaults = {"apply_chat_template": False, "number": 2 * len(lengths), "output_tokens": 2048}

    def load(self, context: Context) -> Iterator[Turn]:
        while True:  # fresh words each time: one repeated character would measure the prefix cache
            for length in sorted(2 * self.lengths):
                tokens = max(length, context.template_tokens + 1)
                yield Turn(context.prompt_of_length(tokens), tokens=tokens, label=f"{length} in")


class SpeedBenchmarkLong(SpeedBenchmark):
    """The same, of 63488 and 129024 tokens."""

    lengths = (63488, 129024)
    defaults = {**SpeedBenchmark.defaults, "number": 2 * len(lengths)}
