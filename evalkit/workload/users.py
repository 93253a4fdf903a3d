"""Simulated user behaviour: think time, tool loops, session headers and abandoned requests."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import count
from random import Random
from typing import TypeVar

from ..config.workload import DatasetSettings
from ..load.conversation import is_recorded_round
from ..plugin import ToolLoop, Turn
from .inputs import Inputs
from .random_text import TextMaker
from .shaping import Turns
from .token_counter import tools_of

_ROUNDS, _RESULT_TOKENS = 8, 128
_MAX_DRAWS = 1000

T = TypeVar("T")
_MAX_ROUND = 1000


class UserBehaviour:
    """Adds to one run's conversations what its users and their tools do."""

    def __init__(self, settings: DatasetSettings, inputs: Inputs, run_index: int, speed: float) -> None:
        self._settings, self._speed = settings, speed
        self._results = TextMaker(inputs.counter, Random(f"{inputs.text_seed} {run_index} results"))
        self._sessions = (f"{inputs.text_seed:x}-{run_index}-{number}" for number in count())
        self._fraction = fraction = settings.abandon or 0.0
        self._random = Random(f"{inputs.shape_seed} leaving a loop")
        self._abandons = in_proportion({True: fraction, False: 1 - fraction}, Random(f"{inputs.shape_seed} leaving"))

    def apply(self, turns: Turns) -> Turns:
        """Return the conversation with the run's user behaviour added to its turns."""
        settings = self._settings
        if self._speed != 1:
            turns = tuple(map(self._with_quicker_tools, turns))
        if (len(turns) > 1 or settings.multi_turn or settings.tool_options) and any(map(tools_of, turns)):
            turns = self._with_tool_loop(turns)
        if len(turns) > 1:
            turns = tuple(replace(turn, think_time=self._think_time(turn)) for turn in turns)
        if settings.session_header:
            session = {settings.session_header: next(self._sessions)}
            turns = tuple(replace(turn, headers={**turn.headers, **session}) for turn in turns)
        if settings.abandon:
            turns = tuple(map(self._maybe_abandoned, turns))
        return turns

    def _maybe_abandoned(self, turn: Turn) -> Turn:
        after, loop = self._settings.abandon_after, turn.tool_loop
        if loop:  # independent draws, since the number of rounds is not known in advance
            draws = (self._random.random() < self._fraction for _ in range(min(loop.rounds, _MAX_DRAWS)))
            turn = replace(
                turn, tool_loop=replace(loop, abandon_after=[after if abandons else None for abandons in draws])
            )
        return replace(turn, abandon_after=after) if next(self._abandons) else turn

    def _with_quicker_tools(self, turn: Turn) -> Turn:
        loop = turn.tool_loop
        return replace(turn, tool_loop=replace(loop, delay=loop.delay / self._speed)) if loop else turn

    def _think_time(self, turn: Turn) -> float:
        if turn.think_time is not None:
            return turn.think_time / self._speed
        return self._settings.tool_seconds if is_recorded_round(turn) else self._settings.think_time

    def _with_tool_loop(self, turns: Turns) -> Turns:
        settings = self._settings
        rounds = _ROUNDS if settings.tool_rounds is None else settings.tool_rounds
        result = self._results.words(settings.tool_result_tokens or _RESULT_TOKENS)
        loop = ToolLoop(rounds, result, settings.tool_seconds)
        return tuple(turn if turn.tool_loop else replace(turn, tool_loop=loop) for turn in turns)


def in_proportion(weights: Mapping[T, float], random: Random) -> Iterator[T]:
    """Yield the keys endlessly, in shuffled rounds so short that the proportions hold even over a few draws."""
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
