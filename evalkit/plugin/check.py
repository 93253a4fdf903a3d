"""Check plugins, which `evalkit check` runs to test one behaviour of an endpoint."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import ClassVar, Literal, NamedTuple, Protocol

from .api import Logprob
from .options import Plugin
from .turn import Turn

_MARKER = re.compile(r"(?=(\d{10}))")


class Markers:
    """Issues random ten-digit codes, so that a model that miscopies its own is very unlikely to produce another."""

    def __init__(self, random: Random) -> None:
        self._random, self._issued = random, set[str]()

    def request(self) -> str:
        """Return a prompt that asks the model to repeat a new code. Even a small model follows it."""
        while (marker := str(self._random.randrange(10**9, 10**10))) in self._issued:
            pass
        self._issued.add(marker)
        return f"Rewrite this sentence: The code is {marker}."

    def found_in(self, text: str) -> set[str]:
        """Return the issued codes that appear in the text."""
        return {marker for marker in _MARKER.findall(text) if marker in self._issued}


class Finding(NamedTuple):
    """A check's result, with a sentence of evidence.

    Use `unsupported` if the server rejects the feature with a proper error, `fail` if it accepts the feature and then
    ignores it or gets it wrong, and `skipped` if the replies show neither that it works nor that it is broken.
    """

    result: Literal["pass", "fail", "unsupported", "skipped"]
    evidence: str


@dataclass(frozen=True)
class Observed:
    """A reply as the server gave it. Nothing in it is estimated or corrected."""

    error: str | None  # None if the request succeeded
    http_status: int | None
    text: str
    reasoning: str
    tool_calls: Sequence[Mapping[str, str]]  # each with its `name` and its `arguments`
    finish_reason: str | None
    usage: Mapping[str, int]  # the server's token counts, with the keys of `Reply.usage`
    pieces: Sequence[str]  # the output in each event of a stream
    seconds: float  # the request's latency
    buffered: bool  # whether a stream arrived all at once or in bursts
    logprobs: Sequence[Logprob]
    irregular_calls: str | None = None  # why a client that follows the API would get other tool calls than these

    @property
    def refused(self) -> bool:
        """Whether the server rejected the request itself: HTTP 501, or any 4xx except 401, 408 and 429."""
        return self.http_status == 501 or (
            self.http_status not in (401, 408, 429) and 400 <= (self.http_status or 0) < 500
        )

    @property
    def said(self) -> str:
        """All the generated text: the reasoning, then the answer."""
        return self.reasoning + self.text


class Endpoint(Protocol):
    """The server under test. Turns are sent as chat requests with greedy sampling, which `Turn.fields` can override."""

    @property
    def context_length(self) -> int | None:
        """The model's context length in tokens, if the server lists it."""

    @property
    def streams(self) -> bool:
        """Whether the server accepts streaming. If it does not, requests are sent without it."""

    @property
    def only_streams(self) -> bool:
        """Whether the server refuses requests that are not streamed. If it does, all are streamed."""

    def ask(self, turn: Turn, *, stream: bool = True) -> Observed:
        """Send one request, and wait for its reply."""

    def ask_together(self, turns: Sequence[Turn], concurrency: int) -> list[Observed]:
        """Send streaming requests, `concurrency` at a time, and return the replies in the same order."""

    def send_bytes(self, body: bytes) -> Observed:
        """Send these bytes as the body of a request, such as to test malformed JSON."""

    def words(self, count: int) -> str:
        """Return `count` random common words, each of which is one token in most vocabularies."""

    def markers(self) -> Markers:
        """Return a new `Markers`, to test that output does not leak between requests."""


class Check(Plugin):
    """A test of the server's behaviour, run by `evalkit check`.

    It must test the server and not the model. A weak model must not make it fail, nor make it pass without testing
    anything.
    """

    order: ClassVar[int] = 50  # checks run in ascending order; use a higher one if it may crash the server

    def run(self, server: Endpoint) -> Finding:
        """Send requests to the server, and judge the replies."""
        raise NotImplementedError
