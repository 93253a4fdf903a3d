"""A conversation, which is asked for its next turn given the last reply."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

from ..plugin import Turn
from . import history
from .record import Choice


class NextTurn(NamedTuple):
    new: Turn  # what it adds to the conversation
    whole: Turn  # what is sent, including the history
    follows_history: bool = False  # whether the previous prompt and its reply come before the new messages


class Fork(NamedTuple):
    """Sub-agents that run concurrently. When all have finished, the parent's `next_turn` is called with no reply."""

    sub_agents: Sequence["Script"]


class Script(Protocol):
    """The logic of one conversation. It runs in a worker process, so it must be picklable."""

    @property
    def planned(self) -> Sequence[Turn]:
        """The turns that are known beforehand, each with only its new messages. The first opens the conversation."""

    @property
    def may_continue(self) -> bool:
        """Whether anything can follow the first reply."""

    def next_turn(self, reply: Choice | None) -> NextTurn | Fork | None:
        """Called with the first choice of each reply. None ends the conversation."""


class PlannedTurns:
    """Sends the planned turns in order, and inserts a round of tool results whenever a reply calls a tool."""

    def __init__(self, planned: Sequence[Turn]) -> None:
        self.planned = planned
        self.may_continue = len(planned) > 1 or planned[0].tool_loop is not None
        self._sent, self._index = planned[0], 1
        self._rounds = 0  # unplanned tool rounds since the last planned turn
        self._before_fork: Choice | None = None

    def next_turn(self, reply: Choice | None) -> NextTurn | Fork | None:
        reply, self._before_fork = reply or self._before_fork, None
        new = self.planned[self._index] if self._index < len(self.planned) else None
        loop = self._sent.tool_loop
        is_recorded = new is not None and history.is_recorded_round(new)
        if reply and reply.tool_calls and loop and self._rounds < loop.rounds and not is_recorded:
            abandon_after = loop.abandon_after[self._rounds] if self._rounds < len(loop.abandon_after) else None
            self._rounds += 1
            return self._after(
                reply, replace(self._sent, prompt=[], think_time=loop.delay, abandon_after=abandon_after)
            )
        if new is None:
            return None
        if new.sub_agent != self.planned[0].sub_agent:
            self._before_fork = reply
            return self._fork()
        self._index, self._rounds = self._index + 1, 0
        if new.kept_characters is None:
            return self._after(reply, new)
        self._sent = replace(new, prompt=(self._sent.text or "")[: new.kept_characters] + (new.text or ""))
        return NextTurn(new, self._sent)

    def _after(self, reply: Choice | None, new: Turn) -> NextTurn:
        earlier = self._sent.messages
        answer, added = history.continuation(reply, new, self._sent.tool_loop, len(earlier))
        self._sent = replace(new, prompt=[*earlier, answer, *added], tokens=None)
        return NextTurn(replace(new, prompt=added, tokens=None), self._sent, follows_history=True)

    def _fork(self) -> Fork:
        turns: dict[str, list[Turn]] = {}
        while self._index < len(self.planned) and (name := self.planned[self._index].sub_agent) is not None:
            turns.setdefault(name, []).append(self.planned[self._index])
            self._index += 1
        return Fork([PlannedTurns(own) for own in turns.values()])
