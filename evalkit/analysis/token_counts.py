"""A reply's tokens: how many there were, and whether the server's count fits the text that came."""

import re
from array import array
from collections.abc import Callable
from itertools import pairwise
from statistics import median_low
from typing import NamedTuple

from ..load.record import Choice, Record

Count = Callable[[str], int | None]  # a text's tokens, or None without a tokenizer

# As tokenizers first cut text: a word, a digit, a sign or two, a run of white space. Very long runs are no words.
_PIECE = re.compile(r" ?(?<![A-Za-z])[A-Za-z]{1,14}(?![A-Za-z])| ?[!-/:-@\[-`{-~]{1,2}| ?\S|\s{1,16}")
_UNSPACED = re.compile("[\u3040-\u30ff\u3400-\u9fff]")
_SLACK = 8  # end tokens, tags and stop strings, which are counted and not shown
_AROUND_A_CALL = 32  # a tool parser removes the call's wrapping
_FACTOR, _FACTOR_WITHOUT_TOKENIZER = 1.5, 2.0  # by which a count and its text must differ to be a mismatch
_AFTER_REASONING, _AFTER_REASONING_WITHOUT_TOKENIZER = 1.25, 1.5  # where a surplus has a likely cause, less will do


class Tokens(NamedTuple):
    """A reply's output tokens, and where that count came from."""

    total: int | None
    source: str | None
    unseen: int | None = 0  # reasoning that did not come token by token; None if nothing tells how much
    summarized: bool = False
    mismatch: bool = False
    in_text: int | None = None  # what the text holds, where it had to be counted


def pieces(text: str) -> list[str]:
    """Return a text cut about as a tokenizer would cut it."""
    return _PIECE.findall(text)


def estimate(text: str) -> int:
    """Return about how many tokens a text has, for when there is no tokenizer."""
    return sum(1 for _ in _PIECE.finditer(text))


def at_least(text: str) -> int:
    """Return the fewest tokens that a text can have: one a word, or one in three Chinese or Japanese characters."""
    words = len(text.split())
    return words if text.isascii() else max(words, len(_UNSPACED.findall(text)) // 3)


def _answer(choice: Choice) -> str:
    return choice.text + "".join(call["name"] + call["arguments"] for call in choice.tool_calls)


def completion_tokens(record: Record, events: int, count: Count, forced: int | None) -> Tokens:
    """Count a reply's tokens. `forced` is the length asked, which may be reached with tokens that have no text."""
    reported, choices = record.usage.get("completion"), record.choices
    ids = sum(len(choice.token_ids) for choice in choices)
    if reported and events and reported != ids:
        return _checked(record, reported, events, count, forced)
    if reported or (reported == 0 and not events):  # some servers fill usage with zeros
        return Tokens(reported, "usage")
    if ids:
        return Tokens(ids, "token_ids")
    texts = [
        text for c in choices for text in (c.reasoning, c.text, *(t for call in c.tool_calls for t in call.values()))
    ]
    counts = [count(text) for text in texts if text]
    if counts and None not in counts:
        return Tokens(sum(filter(None, counts)), "tokenizer")
    return Tokens(events, "events") if record.streamed or not events else Tokens(None, None)


def _checked(record: Record, reported: int, events: int, count: Count, forced: int | None) -> Tokens:
    choices, itemized = record.choices, record.usage.get("reasoning", 0)
    thought, text = "".join(choice.reasoning for choice in choices), " ".join(map(_answer, choices))
    summarized = bool(
        thought
        and itemized
        and reported > events + _SLACK
        and itemized > 1.25 * (count(thought) or estimate(thought)) + 4
    )
    unseen = itemized if summarized or not thought else 0
    tokens = Tokens(reported, "usage", unseen, summarized)
    if not summarized:
        text = thought + text
    shown, least = reported - unseen, at_least(text)
    if least > _FACTOR * shown + _SLACK:
        return tokens._replace(mismatch=True, in_text=count(text) or least)
    # Most often there is a token to an event, and then nothing needs tokenizing.
    if abs(shown - events) <= _SLACK or "output_audio_tokens" in record.extra:
        return tokens
    counted = count(text)
    in_text, factor = (counted, _FACTOR) if counted else (estimate(text), _FACTOR_WITHOUT_TOKENIZER)
    slack = _SLACK * len(choices) + _AROUND_A_CALL * sum(len(choice.tool_calls) for choice in choices)
    too_many = shown > max(factor * in_text, _FACTOR * events) + slack
    if not itemized and (thought or "hidden_reasoning" in record.extra):
        factor = _AFTER_REASONING if counted else _AFTER_REASONING_WITHOUT_TOKENIZER
        if shown > max(factor * in_text, _AFTER_REASONING * events) + slack:
            return tokens._replace(unseen=None, summarized=True, in_text=in_text)
    if too_many and reported == forced and _had_time_for(record, shown / max(in_text, events)):
        too_many = False
    too_few = counted is not None and counted > _FACTOR * shown + slack
    return tokens._replace(mismatch=too_few or too_many, in_text=in_text)


def _had_time_for(record: Record, multiple: float) -> bool:
    """Return whether the reply lasted long enough for this multiple of the tokens shown, at half their cost each."""
    assert record.written is not None
    times = array("d", max((choice.times for choice in record.choices), key=len))
    gaps = [later - earlier for earlier, later in pairwise(times)]
    return not gaps or record.ended - record.written - times[0] >= multiple * len(gaps) * median_low(gaps) / 2
