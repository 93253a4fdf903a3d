"""Marks prompts: to be new to a server's prefix cache, as with `[1042]`, or to be recognised by `--isolation`."""

import secrets
from collections.abc import Sequence
from dataclasses import replace
from itertools import count, takewhile
from typing import NamedTuple

from ..errors import EvalkitError
from ..plugin import Markers, Message, Turn
from .shaping import Turns
from .token_counter import TokenCounter

SHORT_PROMPT = 64  # characters; a cache does not speed up a greeting


def _with_cache_mark(turns: Sequence[Turn], number: int, shared_messages: int = 0) -> Turns:
    """Return a conversation with the mark after its shared messages, and at the start of each sub-agent."""
    openings = {turn.sub_agent: place for place, turn in reversed(list(enumerate(turns)))}.values()
    return tuple(
        _with_mark(turn, number, 0 if place else shared_messages) if place in openings else turn
        for place, turn in enumerate(turns)
    )


def _with_mark(turn: Turn, number: int, skipped: int) -> Turn:
    mark = f"[{number}]"
    if isinstance(turn.prompt, str):
        return replace(turn, prompt=f"{mark} {turn.prompt}", tokens=None)
    if turn.token_ids:
        return replace(turn, prompt=[*str(number).encode(), *turn.token_ids], tokens=None)
    if not (turn.messages and turn.messages[skipped].text):  # a batch or a recording
        return turn
    first, *rest = turn.messages[skipped:]
    content = f"{mark} {first.content}" if isinstance(first.content, str) else [mark, *first.parts]
    messages = [*turn.messages[:skipped], Message(first.role, content, first.fields), *rest]
    return replace(turn, prompt=messages, tokens=None)


class CacheMarks:
    """The marks of one command. A system prompt that all prompts share stays cacheable, as it is in production."""

    def __init__(self, text_seed: int) -> None:
        self._suffix = text_seed % 1000  # or a server would have seen the marks in an earlier command
        self._numbers = count(3)  # 1 and 2 are the sides of `ab`
        self._lap: object = None
        self._lap_number = 0
        self._system: list[Message] | None = None

    def avoid_earlier_commands(self) -> None:
        """Use new marks, even if this command has an earlier one's `--seed`."""
        self._suffix = secrets.randbelow(1000)

    def see(self, turns: Sequence[Turn]) -> None:
        """Note which system messages open every prompt so far."""
        system = list(takewhile(lambda message: message.role in ("system", "developer"), turns[0].messages[:-1]))
        pairs = zip(system, system if self._system is None else self._system, strict=False)
        self._system = [one for one, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]

    def renewed(self, turns: Sequence[Turn], lap: object = None) -> Turns:
        """Return the conversation with a new mark.

        The conversations of one lap through the data get the same, and so share what they shared the first time.
        """
        if lap not in (None, self._lap):
            self._lap, self._lap_number = lap, next(self._numbers)
        number = next(self._numbers) if lap is None else self._lap_number
        return _with_cache_mark(turns, 1000 * number + self._suffix, len(self._system or ()))


class Twin(NamedTuple):
    """One side of `ab`. Random prompts get their own text, of the same lengths. Other prompts start with a mark."""

    side: int
    text_seed: int

    def marked(self, turns: Turns) -> Turns:
        """Add this side's mark. It differs between commands too, or an older server would have a warmer cache."""
        return _with_cache_mark(turns, 1000 * (self.side + 1) + self.text_seed % 1000)


def with_isolation_marker(turns: Turns, markers: Markers, counter: TokenCounter) -> Turns:
    """Return a synthetic conversation with a unique marker, at the same length.

    The marker replaces the first prompt's last words, so shared prefixes stay as they are. Without a tokenizer, its
    digits count as one word, so the prompt is about 16 tokens longer than was asked.
    """
    first = turns[0]
    if not (first.messages and isinstance(text := first.messages[-1].content, str)) or turns[-1].kept_characters:
        raise EvalkitError("--isolation needs prompts of plain random text. Use --dataset random or a --scenario.")
    sentence, words = markers.request(), text.split(" ")
    size = len(counter.tokenizer.encode(f" \n\n{sentence}")) if counter.tokenizer else len(sentence.split())
    text = " ".join([*words[: max(1, len(words) - size)], f"\n\n{sentence}"])
    prompt = text if isinstance(first.prompt, str) else [*first.messages[:-1], Message(first.messages[-1].role, text)]
    opening = replace(first, prompt=prompt)
    return (replace(opening, tokens=first.tokens and counter.count(opening)), *turns[1:])
