"""Check plugins, which ask an endpoint a few things and judge how it behaves."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple, Protocol

from .api import Logprob
from .base import Plugin
from .markers import Markers
from .turn import Turn


class Finding(NamedTuple):
    """A clean refusal is `unsupported`. To take a field and ignore it is `fail`. What shows nothing is `skipped`."""

    result: Literal["pass", "fail", "unsupported", "skipped"]
    evidence: str


@dataclass(frozen=True)
class Observed:
    """A reply as the server gave it. Nothing in it is estimated or corrected."""

    error: str | None  # None if it ended properly
    http_status: int | None
    text: str
    reasoning: str
    tool_calls: Sequence[Mapping[str, str]]  # each with its `name` and its `arguments`
    finish_reason: str | None
    usage: Mapping[str, int]  # as `Reply.usage` names them
    pieces: Sequence[str]  # what each event of a stream held
    seconds: float
    buffered: bool  # a stream was asked for, and came whole or in bursts
    logprobs: Sequence[Logprob]

    @property
    def refused(self) -> bool:
        """Cleanly: with a 4xx, or as not implemented."""
        return self.http_status == 501 or (
            self.http_status not in (401, 408, 429) and 400 <= (self.http_status or 0) < 500
        )

    @property
    def said(self) -> str:
        return self.reasoning + self.text


class Endpoint(Protocol):
    """The server under test. A turn's `fields` are laid over a greedy chat request."""

    @property
    def context_length(self) -> int | None:
        """If the server lists it."""

    @property
    def streams(self) -> bool:
        """If it refuses to, every request goes without."""

    def ask(self, turn: Turn, *, stream: bool = True) -> Observed:
        """Sends it alone."""

    def ask_together(self, turns: Sequence[Turn], concurrency: int) -> list[Observed]:
        """Streams them, so many at a time."""

    def send_bytes(self, body: bytes) -> Observed:
        """Sends this in place of a request's body."""

    def words(self, count: int) -> str:
        """Random common words, of one token each in most vocabularies."""

    def markers(self) -> Markers: ...


class Check(Plugin):
    """It judges the server and not the model: a weak model must not fail it, nor pass it emptily."""

    order: ClassVar[int] = 50  # those that may upset a server have a higher one, and run later

    def run(self, server: Endpoint) -> Finding:
        raise NotImplementedError
