"""A conversation, which is asked for its next turn given the last reply."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

from ..plugin import Turn
from . import history
from .record import Choice


class NextTurn(NamedTuple):
    new: Turn  # what it adds to the conversation
    whole: Turn  # what is sent
    follows_history: bool = False  # the last prompt and its reply come before what is new


class Fork(NamedTuple):
    """Sub-agents that run at once. When all are over, the conversation is asked again, without a reply."""

    sub_agents: Sequence["Script"]


class Script(Protocol):
    """A copy of it is played in a worker, so it must be fit to pickle."""

    @property
    def planned(self) -> Sequence[Turn]:
        """The turns that are known beforehand, each with only its new messages. The first opens the conversation."""

    @property
    def may_continue(self) -> bool:
        """Whether anything can follow the first reply."""

    def next_turn(self, reply: Choice | None) -> NextTurn | Fork | None:
        """Called with the first choice of each reply. None ends the conversation."""


class PlannedTurns:
    """Turns in their order, with rounds of tool results between them wherever a reply asks for those."""

    def __init__(self, planned: Sequence[Turn]) -> None:
        self.planned = planned
        self.may_continue = len(planned) > 1 or planned[0].tool_loop is not None
        self._sent, self._place = planned[0], 1
        self._rounds = 0  # that were not planned, since the last turn that was
        self._before_fork: Choice | None = None

    def next_turn(self, reply: Choice | None) -> NextTurn | Fork | None:
        reply, self._before_fork = reply or self._before_fork, None
        new = self.planned[self._place] if self._place < len(self.planned) else None
        loop = self._sent.tool_loop
        is_recorded = new is not None and history.is_recorded_round(new)
        if reply and reply.tool_calls and loop and self._rounds < loop.rounds and not is_recorded:
            leaves = loop.abandon_after[self._rounds] if self._rounds < len(loop.abandon_after) else None
            self._rounds += 1
            return self._after(reply, replace(self._sent, prompt=[], think_time=loop.delay, abandon_after=leaves))
        if new is None:
            return None
        if new.sub_agent != self.planned[0].sub_agent:
            self._before_fork = reply
            return self._fork()
        self._place, self._rounds = self._place + 1, 0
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
        while self._place < len(self.planned) and (name := self.planned[self._place].sub_agent) is not None:
            turns.setdefault(name, []).append(self.planned[self._place])
            self._place += 1
        return Fork([PlannedTurns(own) for own in turns.values()])
