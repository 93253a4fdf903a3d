"""Collects what a parser reports, with the arrival time of each event."""

import json
from array import array
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain, compress, islice, repeat, zip_longest
from operator import add
from typing import Any

from ..plugin import Deltas, Logprob
from .endings import ending_of
from .record import Choice, Record
from .repairs import JoinedArguments, SplitText, join_arguments, split_reasoning, without_repeats

_MAX_CHOICES = 1024
_MAX_LOGPROBS = 2**17


def valid_text(text: str) -> str:
    """Join surrogate halves that came in separate events, and replace any that is alone."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _sanitized(position: Logprob) -> Logprob:
    top = [(valid_text(str(token)), float(logprob)) for token, logprob in position.top]
    return Logprob(valid_text(str(position.token)), float(position.logprob), top, _count(position.id))


def _count(value: Any) -> int | None:
    try:
        number = None if isinstance(value, bool) else int(float(value))
    except (TypeError, ValueError, OverflowError):
        return None
    return number if number is not None and 0 <= number < 2**40 else None


def _seconds(value: Any) -> float | None:
    return float(value) if type(value) in (int, float) and 0 <= value < 1e9 else None


def _valid_json(values: Mapping[str, Any]) -> dict[str, Any]:
    return dict(json.loads(valid_text(json.dumps(values, default=str, ensure_ascii=False))))


@dataclass(slots=True)
class _OpenChoice:
    event: int = -1
    finish_event: int = -1
    times: "array[float]" = field(default_factory=lambda: array("d"))
    text: list[str] = field(default_factory=list)  # one for each of `times`
    reasoning: dict[int, str] = field(default_factory=dict)  # by output event, as are the fragments of calls
    fragments: dict[int, str] = field(default_factory=dict)
    calls: dict[int, tuple[list[str], list[str]]] = field(default_factory=dict)  # pieces of name and arguments
    call_ids: dict[int, str] = field(default_factory=dict)
    sent_back: dict[int | None, dict[str, Any]] = field(default_factory=dict)  # by call; under None, the message's
    calls_at: float | None = None
    ids: list[int] = field(default_factory=list)
    counts: dict[int, int] = field(default_factory=dict)
    finish: tuple[str, float] | None = None

    def close(self, repairs: bool) -> Choice:
        new_text = without_repeats(self.text) if repairs else None
        new_thoughts = without_repeats(list(self.reasoning.values())) if repairs else None
        pieces = texts = new_text or self.text
        thoughts = dict(zip(self.reasoning, new_thoughts, strict=True)) if new_thoughts else self.reasoning
        if thoughts:
            pieces = list(map(add, map(thoughts.get, range(len(texts)), repeat("")), pieces))
        if self.fragments:
            pieces = [piece + self.fragments.get(index, "") for index, piece in enumerate(pieces)]
        if not "".join(pieces).isascii():
            pieces = list(map(valid_text, pieces))
        parts = split_reasoning("".join(texts)) if repairs else SplitText("".join(texts), "", 0)
        answering = bisect_right(list(accumulate(map(len, texts))), parts.answer_start)
        answered = self.times[answering] if answering < len(texts) else None
        joined = {
            index: join_arguments(fragments) if repairs else JoinedArguments(["".join(fragments)])
            for index, (_, fragments) in self.calls.items()
        }
        calls = [(index, text) for index, arguments in joined.items() for text in arguments.calls]
        return Choice(
            times=self.times.tobytes(),
            answer_at=min((at for at in (answered, self.calls_at) if at is not None), default=None),
            finished_at=self.finish[1] if self.finish else None,
            finish_reason=valid_text(self.finish[0]) if self.finish else None,
            text=valid_text(parts.answer),
            distinct_texts=len(set(texts) - {""}),
            reasoning=valid_text("".join(thoughts.values()) + parts.reasoning),
            tool_calls=[
                {"name": valid_text("".join(self.calls[index][0])), "arguments": valid_text(text)}
                for index, text in calls
            ],
            token_ids=self.ids,
            counts=self.counts,
            pieces=pieces,
            calls_at=self.calls_at,
            call_ids=[valid_text(self.call_ids.get(index, "")) for index, _ in calls],
            call_fields=[self.sent_back.get(index, {}) for index, _ in calls],
            message_fields=self.sent_back.get(None, {}),
            cumulative=bool(new_text or new_thoughts) or any(arguments.repeated for arguments in joined.values()),
        )


class Recorder:
    """The `Reply` that parsers are given. Before each event, its owner sets `now` and increments `event`."""

    def __init__(self, record: Record, *, repairs: bool = True) -> None:
        """It fills in `record`. Without `repairs`, the pieces are only joined, as a plain client would join them."""
        self._record, self._repairs = record, repairs
        self.now = 0.0
        self.event = 0
        self.over = False  # the end marker or an error has come
        self.finishes = False  # some choice has its finish reason
        self.error: str | None = None
        self._choices: dict[int, _OpenChoice] = {}

    def _choice(self, index: int) -> _OpenChoice:
        if index not in self._choices:
            if len(self._choices) == _MAX_CHOICES:
                raise ValueError(f"the reply has over {_MAX_CHOICES} choices")
            self._choices[index] = _OpenChoice()
        return self._choices[index]

    def _output(self, index: int) -> _OpenChoice:
        choice = self._choices.get(index) or self._choice(index)
        if choice.event != self.event:
            choice.event = self.event
            choice.times.append(self.now)
            choice.text.append("")
        return choice

    def text(self, text: str, choice: int = 0) -> None:
        if text:
            self._output(choice).text[-1] += text

    def deltas(self, deltas: Deltas, times: list[float]) -> None:
        """Record several events at once, with the same result as one by one."""
        texts, thoughts, ids, totals = deltas
        all_have_output = all(ids) if ids else all(texts) or (thoughts and all(map(add, texts, thoughts)))
        if not all_have_output or (totals and not (all(totals) and self._choices.keys() <= {0})):
            self._one_by_one(deltas, times)
            return
        state = self._choice(0)
        places = range(len(state.times), len(state.times) + len(times))
        state.text += texts
        state.times.fromlist(times)
        state.reasoning.update(compress(zip(places, thoughts, strict=False), thoughts))
        if totals:
            state.counts.update(zip(places, totals, strict=True))
            self._record.usage["completion"] = totals[-1]
        if ids:  # counts from token ids override the server's running totals
            running = accumulate(map(len, ids), initial=len(state.ids))
            state.counts.update(zip(places, islice(running, 1, None), strict=True))
            state.ids += array("I", chain.from_iterable(ids))
        self.event += len(times)
        state.event, self.now = self.event, times[-1]

    def _one_by_one(self, deltas: Deltas, times: list[float]) -> None:
        for self.now, text, thought, ids, total in zip_longest(times, *deltas):
            self.event += 1
            self.reasoning(thought)
            self.text(text)
            if ids:
                self.token_ids(ids)
            if total is not None:
                self.usage(completion=total)

    def reasoning(self, text: str, choice: int = 0) -> None:
        if text:
            state = self._output(choice)
            event = len(state.times) - 1
            state.reasoning[event] = state.reasoning.get(event, "") + text

    def tool_call(self, index: int, name: str, arguments: str, choice: int = 0) -> None:
        state = self._output(choice)
        if state.calls_at is None:
            state.calls_at = self.now
        names, pieces = state.calls.setdefault(index, ([], []))
        if names == [name] and self._repairs:  # some servers repeat the name in every fragment
            name = ""
        if name:
            names.append(name)
        pieces.append(arguments)
        event = len(state.times) - 1
        state.fragments[event] = state.fragments.get(event, "") + name + arguments

    def tool_call_id(self, index: int, call_id: str, choice: int = 0) -> None:
        if call_id:
            self._choice(choice).call_ids[index] = call_id

    def send_back(self, fields: Mapping[str, Any], call: int | None = None, choice: int = 0) -> None:
        self._choice(choice).sent_back.setdefault(call, {}).update(_valid_json(fields))

    def token_ids(self, ids: Sequence[int], choice: int = 0) -> None:
        state = self._output(choice) if ids else self._choice(choice)
        state.ids += array("I", ids)
        if state.event == self.event:
            state.counts[len(state.times) - 1] = len(state.ids)

    def prompt_token_ids(self, ids: Sequence[int]) -> None:
        self._record.prompt_token_ids = array("I", ids).tolist()

    def logprobs(self, positions: Sequence[Logprob]) -> None:
        self._record.logprobs += map(_sanitized, positions[: max(0, _MAX_LOGPROBS - len(self._record.logprobs))])

    def prompt_logprobs(self, positions: Sequence[Logprob]) -> None:
        self._record.prompt_logprobs = list(map(_sanitized, positions[:_MAX_LOGPROBS]))

    def usage(self, **counts: Any) -> None:
        known = {name: n for name, value in counts.items() if value is not None and (n := _count(value)) is not None}
        before, completion = self._record.usage.get("completion"), known.get("completion")
        self._record.usage |= known
        if not completion or len(self._choices) > 1:
            return
        index = next(iter(self._choices), 0)
        state = self._choices.get(index)
        if before is not None and completion > before and (state is None or self._counts_as_it_goes(state)):
            state = self._output(index)  # a token without text, or one that a parser holds back
        if state and state.times:
            state.counts.setdefault(len(state.times) - 1, completion)

    def _counts_as_it_goes(self, state: _OpenChoice) -> bool:
        """Return whether each earlier event had its count, so that a rise is a new token and not the final total."""
        return len(state.counts) == len(state.times) and state.finish_event in (-1, self.event)

    def server_times(self, queue: float | None = None, prefill: float | None = None) -> None:
        if queue is not None:
            self._record.queue_time = _seconds(queue)
        if prefill is not None:
            self._record.prefill_time = _seconds(prefill)

    def audio_seconds(self, seconds: float) -> None:
        if type(seconds) in (int, float) and 0 < seconds < 1e9:
            self._record.audio_seconds = float(seconds)

    def identify(self, response_id: str) -> None:
        self._record.response_id = valid_text(response_id)

    def answered_by(self, model: str) -> None:
        self._record.model = valid_text(model)

    def extra(self, **values: Any) -> None:
        self._record.extra |= _valid_json(values)

    def finish(self, reason: str, choice: int = 0) -> None:
        state, ending = self._choice(choice), ending_of(reason := str(reason))
        if state.finish is None:  # a repeat, on the usage chunk, is not a later end
            state.finish, state.finish_event, self.finishes = (reason, self.now), self.event, True
        elif ending in ("failed", "filtered") and ending != ending_of(state.finish[0]):  # but it may say more
            state.finish = reason, state.finish[1]
        if ending == "failed":
            self.fail(f"the finish reason is {reason!r}")

    def end(self) -> None:
        self.over = True

    def fail(self, message: str) -> None:
        self.over = True
        if self.error is None:
            self.error = str(message) or "the server reported an error without a message"

    def finished(self, expected: int) -> bool:
        """Return whether every choice has its finish reason."""
        return len(self._choices) >= expected and all(c.finish for c in self._choices.values())

    def output_size(self) -> int:
        """Return the number of characters and token ids held so far."""
        size = 0
        for choice in self._choices.values():
            groups = (choice.text, choice.reasoning.values(), choice.fragments.values())
            size += max(len(choice.ids), len(choice.times)) + sum(len(piece) for group in groups for piece in group)
        return size

    def output_times(self) -> "dict[int, array[float]]":
        """Return the times of each choice's output events so far."""
        return {index: choice.times for index, choice in self._choices.items()}

    def last_output(self) -> float:
        """Return when the latest output came, or 0."""
        return max((choice.times[-1] for choice in self._choices.values() if choice.times), default=0.0)

    def close(self) -> list[Choice]:
        return [self._choices[index].close(self._repairs) for index in sorted(self._choices)]
