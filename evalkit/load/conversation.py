"""A conversation, which is asked for its next turn given the last reply."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

from ..plugin import Message, Turn
from .record import Choice, has_valid_arguments

_NO_ANSWER, _TOOL_RESULT = "...", "Done."  # stand-ins in a conversation's history


class NextTurn(NamedTuple):
    new: Turn  # what it adds to the conversation
    whole: Turn  # what is sent: that, after all that went before


class Script(Protocol):
    """A copy of it is played in a worker, so it must be fit to pickle."""

    @property
    def planned(self) -> Sequence[Turn]:
        """The turns that are known beforehand, each with only its new messages. The first opens the conversation."""

    @property
    def may_continue(self) -> bool:
        """Whether anything can follow the first reply."""

    def next_turn(self, reply: Choice | None) -> NextTurn | None:
        """Called with the first choice of each reply. None ends the conversation."""


class FixedTurns:
    """Turns that follow each other whatever the replies say."""

    def __init__(self, planned: Sequence[Turn]) -> None:
        self.planned, self.may_continue = planned, len(planned) > 1
        self._sent, self._replies = planned[0], 0

    def next_turn(self, reply: Choice | None) -> NextTurn | None:
        self._replies += 1
        if self._replies == len(self.planned):
            return None
        new = self.planned[self._replies]
        messages = [*self._sent.messages, *_as_history(reply, self._replies - 1), *new.messages]
        self._sent = replace(new, prompt=messages, tokens=None)
        return NextTurn(new, self._sent)


def _as_history(reply: Choice | None, turn: int) -> list[Message]:
    """Servers refuse an empty turn, and a call without its result."""
    text = reply.text if reply and reply.text.strip() else None
    if not (reply and reply.tool_calls):
        return [Message("assistant", text or _NO_ANSWER)]
    calls = [
        {
            "id": f"c{turn:04}{number:04}",  # Mistral's template takes only nine letters or digits
            "type": "function",
            "function": {"name": call["name"], "arguments": call["arguments"] if has_valid_arguments(call) else "{}"},
        }
        for number, call in enumerate(reply.tool_calls)
    ]
    results = [Message("tool", _TOOL_RESULT, {"tool_call_id": call["id"]}) for call in calls]
    return [Message("assistant", text, {"tool_calls": calls}), *results]
