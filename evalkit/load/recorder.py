"""Collects what a parser reports, under the time at which the bytes arrived."""

import json
import re
from array import array
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from ..record import Choice

MAX_CHOICES = 1024
_THINK = re.compile(r"\s*<think>(.*?)(?:</think>\s*|\Z)", re.DOTALL)


def valid_text(text: str) -> str:
    """Join surrogate halves that came in separate events, and replace any that is alone."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _count(value: Any) -> int | None:
    try:
        number = None if isinstance(value, bool) else int(float(value))
    except (TypeError, ValueError, OverflowError):
        return None
    return number if number is not None and 0 <= number < 2**40 else None


class _Choice:
    __slots__ = ("calls", "calls_at", "counts", "event", "finish", "ids", "reasoning", "text", "times")

    def __init__(self) -> None:
        self.event = -1
        self.times = array("d")
        self.text: list[str] = []  # one for each of `times`
        self.reasoning: list[str] = []
        self.calls: dict[int, tuple[list[str], list[str]]] = {}
        self.calls_at: float | None = None
        self.ids: list[int] = []
        self.counts: dict[int, int] = {}
        self.finish: tuple[str, float] | None = None

    def close(self) -> Choice:
        text, reasoning, skipped = "".join(self.text), "".join(self.reasoning), 0
        if thought := _THINK.match(text):
            skipped = thought.end()
            text, reasoning = text[thought.end() :], reasoning + thought[1]
        answered = (at for at, size in zip(self.times, accumulate(map(len, self.text)), strict=True) if size > skipped)
        starts = [at for at in (next(answered, None), self.calls_at) if at is not None]
        return Choice(
            times=self.times.tobytes(),
            answer_at=min(starts, default=None),
            finished_at=self.finish[1] if self.finish else None,
            finish_reason=valid_text(self.finish[0]) if self.finish else None,
            text=valid_text(text),
            distinct_texts=len(set(self.text) - {""}),
            reasoning=valid_text(reasoning),
            tool_calls=[
                {"name": valid_text("".join(name)), "arguments": valid_text("".join(arguments))}
                for name, arguments in self.calls.values()
            ],
            token_ids=self.ids,
            counts=self.counts,
        )


class Recorder:
    """The `Reply` that parsers are given. Its owner sets `now`, and counts `event` up."""

    def __init__(self) -> None:
        self.now = 0.0
        self.event = 0
        self.over = False  # the end marker or an error has come
        self.finishes = False  # some choice has its finish reason
        self.error: str | None = None
        self.counts: dict[str, int] = {}
        self.prompt_ids: list[int] = []
        self.response_id: str | None = None
        self.seconds: float | None = None
        self.extras: dict[str, Any] = {}
        self._choices: dict[int, _Choice] = {}

    def _choice(self, index: int) -> _Choice:
        if index not in self._choices:
            if len(self._choices) == MAX_CHOICES:
                raise ValueError(f"the reply has over {MAX_CHOICES} choices")
            self._choices[index] = _Choice()
        return self._choices[index]

    def _output(self, index: int) -> _Choice:
        choice = self._choices.get(index) or self._choice(index)
        if choice.event != self.event:
            choice.event = self.event
            choice.times.append(self.now)
            choice.text.append("")
        return choice

    def text(self, text: str, choice: int = 0) -> None:
        if text:
            self._output(choice).text[-1] += text

    def texts(self, texts: list[str], times: list[float]) -> None:
        """Several events, each one piece of the first choice's text."""
        state = self._choice(0)
        state.text += texts
        state.times.fromlist(times)
        self.event += len(texts)
        state.event, self.now = self.event, times[-1]

    def reasoning(self, text: str, choice: int = 0) -> None:
        if text:
            self._output(choice).reasoning.append(text)

    def tool_call(self, index: int, name: str, arguments: str, choice: int = 0) -> None:
        state = self._output(choice)
        if state.calls_at is None:
            state.calls_at = self.now
        names, pieces = state.calls.setdefault(index, ([], []))
        if names != [name] and name:  # some servers repeat the name in every fragment
            names.append(name)
        pieces.append(arguments)

    def token_ids(self, ids: Sequence[int], choice: int = 0, *, textless: bool = False) -> None:
        state = self._output(choice) if textless and ids else self._choice(choice)
        state.ids += array("I", ids)
        if state.event == self.event:
            state.counts[len(state.times) - 1] = len(state.ids)

    def prompt_token_ids(self, ids: Sequence[int]) -> None:
        self.prompt_ids = array("I", ids).tolist()

    def usage(self, **counts: Any) -> None:
        known = {name: n for name, value in counts.items() if value is not None and (n := _count(value)) is not None}
        self.counts |= known
        if known.get("completion") and len(self._choices) == 1:
            (state,) = self._choices.values()
            if state.times:
                state.counts.setdefault(len(state.times) - 1, known["completion"])

    def audio_seconds(self, seconds: float) -> None:
        if type(seconds) in (int, float) and 0 < seconds < 1e9:
            self.seconds = float(seconds)

    def identify(self, response_id: str) -> None:
        self.response_id = valid_text(response_id)

    def extra(self, **values: Any) -> None:
        self.extras |= json.loads(valid_text(json.dumps(values, default=str, ensure_ascii=False)))

    def finish(self, reason: str, choice: int = 0) -> None:
        state = self._choice(choice)
        if state.finish is None:  # a repeat, on the usage chunk, is not a later end
            state.finish, self.finishes = (str(reason), self.now), True

    def end(self) -> None:
        self.over = True

    def fail(self, message: str) -> None:
        self.over = True
        if self.error is None:
            self.error = str(message) or "the server reported an error without a message"

    def finished(self, expected: int) -> bool:
        """Whether every choice has its finish reason."""
        return len(self._choices) >= expected and all(c.finish for c in self._choices.values())

    def output_size(self) -> int:
        """Characters and ids held so far."""
        size = 0
        for choice in self._choices.values():
            groups = [choice.text, choice.reasoning, *(group for call in choice.calls.values() for group in call)]
            size += len(choice.ids) + sum(len(piece) for group in groups for piece in group)
        return size

    def close(self) -> list[Choice]:
        return [self._choices[index].close() for index in sorted(self._choices)]
