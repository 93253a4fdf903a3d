"""How the users of one run behave: their pauses, their tools, their sessions and when they leave."""

from dataclasses import replace
from itertools import count
from random import Random

from ..config.workload import DatasetSettings
from ..load.history import is_recorded_round
from ..plugin import ToolLoop, Turn
from .dealing import dealt
from .inputs import Inputs
from .random_text import TextMaker
from .shaping import Turns

_ROUNDS, _RESULT_TOKENS = 8, 128
_MOST_DRAWN = 1000


def has_tools(turn: Turn) -> bool:
    return bool(turn.tools or turn.fields.get("tools"))


class Users:
    def __init__(self, settings: DatasetSettings, inputs: Inputs, run_index: int, speed: float) -> None:
        self._settings, self._speed = settings, speed
        self._results = TextMaker(inputs.counter, Random(f"{inputs.text_seed} {run_index} results"))
        self._sessions = (f"{inputs.text_seed:x}-{run_index}-{number}" for number in count())
        fraction = settings.abandon or 0.0
        self._random = Random(f"{inputs.shape_seed} leaving a loop")
        self._leaves = dealt({True: fraction, False: 1 - fraction}, Random(f"{inputs.shape_seed} leaving"))

    def playing(self, turns: Turns) -> Turns:
        """One conversation, as its user goes through it."""
        settings = self._settings
        if self._speed != 1:
            turns = tuple(map(self._with_quicker_tools, turns))
        if (len(turns) > 1 or settings.multi_turn or settings.tool_options) and any(map(has_tools, turns)):
            turns = self._with_tool_loop(turns)
        if len(turns) > 1:
            turns = tuple(replace(turn, think_time=self._pause(turn)) for turn in turns)
        if settings.session_header:
            session = {settings.session_header: next(self._sessions)}
            turns = tuple(replace(turn, headers={**turn.headers, **session}) for turn in turns)
        if settings.abandon:
            turns = tuple(map(self._maybe_abandoned, turns))
        return turns

    def _maybe_abandoned(self, turn: Turn) -> Turn:
        after, loop = self._settings.abandon_after, turn.tool_loop
        if loop:  # not dealt, since it is not known how many rounds there will be
            draws = (
                self._random.random() < (self._settings.abandon or 0) for _ in range(min(loop.rounds, _MOST_DRAWN))
            )
            turn = replace(turn, tool_loop=replace(loop, abandon_after=[after if leaves else None for leaves in draws]))
        return replace(turn, abandon_after=after) if next(self._leaves) else turn

    def _with_quicker_tools(self, turn: Turn) -> Turn:
        loop = turn.tool_loop
        return replace(turn, tool_loop=replace(loop, delay=loop.delay / self._speed)) if loop else turn

    def _pause(self, turn: Turn) -> float:
        if turn.think_time is not None:
            return turn.think_time / self._speed
        return self._settings.tool_seconds if is_recorded_round(turn) else self._settings.think_time

    def _with_tool_loop(self, turns: Turns) -> Turns:
        settings = self._settings
        rounds = _ROUNDS if settings.tool_rounds is None else settings.tool_rounds
        result = self._results.words(settings.tool_result_tokens or _RESULT_TOKENS)
        loop = ToolLoop(rounds, result, settings.tool_seconds)
        return tuple(turn if turn.tool_loop else replace(turn, tool_loop=loop) for turn in turns)
