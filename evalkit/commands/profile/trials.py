"""The requests and the prompts of one of a profile's loads, and the mixed loads that stand for real traffic."""

from collections.abc import Iterator, Sequence
from random import Random
from typing import Any, NamedTuple

import numpy as np

from evalkit_server.engine_model import Profile

from ...analysis.values import Floats
from ...load.conversation import PlannedTurns
from ...load.feeder import Prompt
from ...load.schedule import Load, Replay
from ...plugin import Turn
from ...run.loads import replaying
from ...workload.base import Workload, WorkloadFacts
from ...workload.random_text import TextMaker
from .chunk_times import ChunkTimes, Shape

_LEAST_CHUNKS = 4  # of a reply in a mix


class Trial(NamedTuple):
    """Requests to send: with so many slots, or at these times."""

    shapes: Sequence[Shape]
    concurrency: int | None
    due: Sequence[float] = ()
    shared: int = 0  # the tokens that every prompt opens with

    @property
    def tokens(self) -> int:
        return sum(map(sum, self.shapes))

    @property
    def load(self) -> Load:
        if self.due:
            return replaying(Replay(self.due, len(self.due)), None, None, 0)
        return Load(self.concurrency, None, len(self.shapes), None)

    def seconds(self, engine: Profile, most: float = np.inf) -> float:
        return ChunkTimes.planned(self.shapes, self.concurrency, self.due).seconds_on(engine, most)


class Bounds(NamedTuple):
    """The requests that a server is known to take."""

    shortest: int  # tokens of a prompt
    longest: int  # tokens of a prompt and its reply
    slots: int


class Mix(NamedTuple):
    """A load of mixed lengths, which are multiples of a usual request's."""

    concurrency: int
    prompts: tuple[float, float]
    outputs: tuple[float, float]
    utilization: float | None = None  # makes it an open loop, at this fraction of what the concurrency would serve

    def trial(self, usual: tuple[float, float], draws: Floats, engine: Profile, bounds: Bounds) -> Trial:
        """Return a request for each three even draws. `usual` has the tokens of a usual prompt and of its reply."""
        texts, outputs = (
            length * np.interp(draws[:, place], (0, 1), bounds)
            for place, (length, bounds) in enumerate(zip(usual, (self.prompts, self.outputs), strict=True))
        )
        outputs = np.minimum(outputs + _LEAST_CHUNKS * engine.tokens_per_chunk, bounds.longest // 3).round()
        prompts = np.minimum(texts + bounds.shortest, bounds.longest - outputs).round()
        shapes = [Shape(int(prompt), int(output)) for prompt, output in zip(prompts, outputs, strict=True)]
        closed = Trial(shapes, min(self.concurrency, bounds.slots, len(shapes) // 3))
        if self.utilization is None:
            return closed
        intervals = -np.log1p(-draws[:, 2])
        intervals *= closed.seconds(engine) / self.utilization / intervals.sum()
        return Trial(shapes, None, [0.0, *intervals[:-1].cumsum().tolist()])


FITTED = (Mix(12, (0.25, 2), (0.5, 1.5)), Mix(16, (0.1, 1), (0.3, 1), 0.6))
HELD_OUT = (Mix(3, (1, 3), (0.4, 1)), Mix(32, (0.25, 1.5), (0.25, 1.5), 0.7), Mix(96, (0.1, 0.5), (0.5, 1.5)))


class TrialWorkload(Workload):
    """Random prompts of a trial's lengths. `pattern` is a workload of random text that was fitted to the server."""

    def __init__(self, pattern: Workload, trial: Trial) -> None:
        self.counter, self._facts = pattern.counter, pattern.facts()
        self._shapes, self._shared = trial.shapes, trial.shared

    def first(self) -> Prompt:
        return next(self.prompts(0))

    def prompts(self, run_index: int) -> Iterator[Prompt]:
        maker = TextMaker(self.counter, Random(f"{self._facts.text_seed} {run_index}"))
        opening = maker.words(self._shared, key="opening")
        for index, (tokens, output) in enumerate(self._shapes):
            turn = Turn(maker.prompt(tokens, opening), output, tokens, self._shared * (index > 0))
            yield Prompt(PlannedTurns([turn]))

    def facts(self) -> WorkloadFacts:
        prompt, output = (sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*self._shapes, strict=True))
        return self._facts._replace(input_tokens=prompt, output_tokens=output, options={})

    def identity(self) -> dict[str, Any]:
        return {"dataset": "profile", "shapes": self._shapes, "shared": self._shared}
