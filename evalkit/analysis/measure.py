"""One request's metrics, from what its worker saw. docs/metrics.md gives the definitions."""

import functools
import operator
import sys
from array import array
from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import chain
from statistics import median
from typing import Any

from ..load.endings import ending_of, repetition, used_its_cap
from ..load.record import TOGETHER, Choice, Record
from ..plugin import Request
from ..store.rows import CUT_SHORT, RequestRow
from .token_counts import Count, Tokens, completion_tokens, estimate

_INSTANT = 0.025  # a reply that is over this soon has hidden nothing that matters
MOST_IN_A_STEP = 8  # tokens; speculative decoding makes bursts of up to so many, which are no buffering
_MOST_IN_A_LONG_STEP = 17  # a usual draft of 16 tokens, on a server that sends an event for each and tells no counts
_MOST_IN_A_COPIED_STEP, _SINGLE_TOKENS = 65, 4  # a draft from the prompt, which single tokens must first have matched
_STEPS_SEEN = 0.75  # the fraction of a server's steps that must have come apart
_CLOCK_FACTOR, _CLOCK_SECONDS = 1.02, 0.005  # how far a server's times may exceed the client's, by drift and rounding

Span = tuple[float, int]  # seconds, and the tokens that were made in them

Decode = Callable[[Sequence[int]], str]
_MASK_CHECKED = 200  # characters; a server that ignores the mask shows it early


def _burst_end(times: Sequence[float], start: int) -> int:
    """Return the first event after `start` that did not arrive with it."""
    end = start + 1
    while end < len(times) and times[end] - times[end - 1] < TOGETHER:
        end += 1
    return end


def is_buffered(gaps: Sequence[float], latency: float, accepted: int = 0) -> bool:
    """Return whether a reply's events came all at once, or mostly in bursts that no step of decoding explains.

    `accepted` is the number of drafted tokens that the server says it kept. Each came with the token before it.
    """
    if not gaps or latency < _INSTANT or min(gaps) >= TOGETHER:
        return False
    sizes = [1]
    for gap in gaps:
        if gap < TOGETHER:
            sizes[-1] += 1
        else:
            sizes.append(1)
    if len(sizes) == 1:
        return True
    # A model's first step gives one token. A buffer holds that one back like the rest.
    if sizes[0] > MOST_IN_A_STEP and sizes[0] * median(gap for gap in gaps if gap >= TOGETHER) >= _INSTANT:
        return True
    if sizes[0] == 1 and len(sizes) >= _STEPS_SEEN * (sum(sizes) - accepted):
        return False
    most = MOST_IN_A_STEP
    if sizes[0] == 1:  # and the more single tokens come through, the less likely is a buffer
        most = _MOST_IN_A_COPIED_STEP if sizes.count(1) >= _SINGLE_TOKENS else _MOST_IN_A_LONG_STEP
    return sum(size for size in sizes if size > most) >= sum(sizes) / 2


def _end_of(choice: Choice, times: Sequence[float]) -> float | None:
    return max((at for at in (times[-1] if times else None, choice.finished_at) if at is not None), default=None)


def _tpot(choices: Sequence[Choice], times: Sequence[Sequence[float]], tokens: Tokens, count: Count) -> float | None:
    """Return the time from the first output to the end, over the tokens that came after the first output."""
    if tokens.mismatch:
        return None
    if len(choices) == 1:
        spans = [_span(choices[0], times[0], tokens, count)]
    elif all(choice.token_ids for choice in choices):  # usage tells only the sum of all choices
        each = zip(choices, times, strict=True)
        spans = [_span(choice, at, Tokens(len(choice.token_ids), "token_ids"), count) for choice, at in each]
    else:
        return None
    known = [span for span in spans if span and span[1] > 0]
    return sum(seconds for seconds, _ in known) / sum(made for _, made in known) if known else None


def _span(choice: Choice, times: Sequence[float], tokens: Tokens, count: Count) -> Span | None:
    """Return the seconds after a choice's first output, and the tokens of that time.

    The first output's own tokens come from the running counts, else from the tokenizer, else from its part of the text.
    """
    start = 0
    if tokens.summarized:  # the summary's pace is not the model's, so only the answer is timed
        start = len(times) if choice.answer_at is None else bisect_left(times, choice.answer_at)
    if tokens.total is None or (later := _burst_end(times, start)) >= len(times):
        return None
    seconds = (_end_of(choice, times) or 0.0) - times[start]
    first_events, later_events = later - start, len(times) - later
    if later - 1 in choice.counts:
        return seconds, tokens.total - max(choice.counts[later - 1], (tokens.unseen or 0) + first_events)
    if tokens.unseen is not None and tokens.total - tokens.unseen <= first_events + later_events + 1:
        return seconds, tokens.total - tokens.unseen - first_events
    first, rest = "".join(choice.pieces[start:later]), "".join(choice.pieces[later:])
    if tokens.unseen is None:
        made = count(rest)
        if made is None and estimate(rest) <= 1.1 * later_events:
            made = later_events
        return None if made is None else (times[-1] - times[start], made)
    shown = tokens.total - tokens.unseen
    if choice.calls_at is not None and choice.calls_at <= times[later - 1]:
        # A tool parser held back an opening that no event shows, so only the later events can be counted.
        made = max(later_events, count(rest) or sum(map(estimate, choice.pieces[later:])))
        return times[-1] - times[start], min(made, shown - first_events)
    # Tokens without text, such as the end tokens of a forced length, make a surplus that is not in the first event.
    text_seconds = times[-1] - times[start]
    silent_end = seconds - text_seconds > 2 * text_seconds / later_events
    one_word = len(first.split()) <= first_events and (count(first) or estimate(first)) <= 3
    if one_word and shown < 1.5 * (first_events + later_events):
        held = first_events
    elif silent_end and tokens.in_text and shown > 2 * tokens.in_text:
        held = count(first) or estimate(first.strip())
    else:
        held = count(first) or round(shown * len(first) / max(1, len(first) + len(rest)))
    return seconds, shown - min(max(held, first_events), shown - later_events)


def _bare(text: str) -> str:
    """Return the text without white space, which depends on a token's neighbours."""
    return "".join(text.split())


@functools.lru_cache(maxsize=8)
def _pieces(allowed: tuple[int, ...], decode: Decode) -> frozenset[str]:
    return frozenset(_bare(decode([token])) for token in allowed) - {""}


def _can_spell(text: str, pieces: frozenset[str]) -> bool:
    longest, reached = max(map(len, pieces), default=0), {0}
    for at in range(min(len(text), _MASK_CHECKED)):
        if at in reached:
            reached |= {at + size for size in range(1, longest + 1) if text[at : at + size] in pieces}
    return max(reached) >= min(len(text), _MASK_CHECKED)


def mask_ignored(record: Record, allowed: Sequence[int], decode: Decode | None) -> bool | None:
    """Return whether a reply has tokens outside `allowed_token_ids`, or None if it has no mask or cannot tell."""
    choices = record.choices
    if not allowed or record.failure or not choices:
        return None
    if any(choice.token_ids for choice in choices):
        return not all(set(choice.token_ids) <= set(allowed) for choice in choices)
    if decode and not any("\ufffd" in piece for piece in _pieces(tuple(allowed), decode)):
        return not all(_can_spell(_bare(choice.text), _pieces(tuple(allowed), decode)) for choice in choices)
    # With one token to an event, there can be no more different texts than tokens, but for the first's spacing.
    one_each = record.usage.get("completion") == sum(len(choice.times) // 8 for choice in choices)
    return (one_each and any(choice.distinct_texts > len(set(allowed)) + 1 for choice in choices)) or None


def _little_endian(values: "array[Any]") -> bytes:
    if sys.byteorder == "big":
        values.byteswap()
    return values.tobytes()


def _tokens_per_event(choices: list[Choice], times: list["array[float]"]) -> bytes | None:
    if not choices or any(len(choice.counts) != len(t) or not t for choice, t in zip(choices, times, strict=True)):
        return None
    steps = [c.counts[i] - c.counts.get(i - 1, 0) for c in choices for i in range(len(c.counts))]
    return _little_endian(array("I", steps)) if min(steps) >= 0 and max(steps) < 2**32 else None


def _buffered(record: Record, request: Request, gaps: list[float], tokens: Tokens, latency: float) -> bool:
    if not record.streamed:
        return request.framing != "whole"
    if gaps or not record.choices:
        return is_buffered(gaps, latency, record.usage.get("accepted", 0))
    shown = (tokens.total or 0) - (tokens.unseen or 0) if tokens.source != "events" else sys.maxsize
    in_text = estimate("".join(record.choices[0].pieces)[:1000])
    return min(shown, in_text) > MOST_IN_A_STEP and latency >= _INSTANT  # its one event is too long for one step


def _server_times(record: Record, waited: float) -> tuple[float | None, float | None]:
    """Return the server's own queue and prefill times, if they fit in the seconds that the client `waited` for output.

    Longer ones are another request's, as in a cache's replay. With several choices, they may be those of any one.
    """
    queue, prefill = record.queue_time, record.prefill_time
    fit = (queue or 0.0) + (prefill or 0.0) <= waited * _CLOCK_FACTOR + _CLOCK_SECONDS
    return (queue, prefill) if fit and len(record.choices) == 1 and not record.from_cache else (None, None)


def measure(record: Record, request: Request, count: Count) -> RequestRow:
    """Return a row with the columns that follow from the request and its reply alone."""
    choices, failure, usage = record.choices, record.failure, record.usage
    row = RequestRow(
        status="ok",
        inter_token_latencies=b"",
        finish_reason=choices[0].finish_reason if choices else None,
        output_words=sum(len(choice.text.split()) for choice in choices),
        output_characters=sum(len(choice.text) for choice in choices),
        completion_tokens=usage.get("completion"),
        token_source="usage" if "completion" in usage else None,
        cached_tokens=usage.get("cached"),
        reasoning_tokens=usage.get("reasoning"),
        image_tokens=usage.get("image"),
        video_tokens=usage.get("video"),
        audio_tokens=usage.get("audio"),
        drafted_tokens=usage.get("drafted"),
        accepted_tokens=usage.get("accepted"),
    )
    times, gaps = [array("d", choice.times) for choice in choices], []
    events = sum(map(len, times))
    if record.streamed:
        gaps = list(chain.from_iterable(map(operator.sub, t[1:], t) for t in times))
        row.ttft = min((t[0] for t in times if t), default=None)
        row.time_to_answer = min((c.answer_at for c in choices if c.answer_at is not None), default=None)
        row.inter_token_latencies = _little_endian(array("f", gaps))
        row.output_events, row.tokens_per_event = events, _tokens_per_event(choices, times)
    if gaps:
        row.mean_itl, row.max_itl = sum(gaps) / len(gaps), max(gaps)
    if failure is not None:
        row.status, row.error_kind = (failure.kind, None) if failure.kind in CUT_SHORT else ("failed", failure.kind)
        return row
    assert record.written is not None
    ends = [end for c, t in zip(choices, times, strict=True) if (end := _end_of(c, t)) is not None]
    row.latency = max(ends) if ends and record.streamed else record.ended - record.written
    row.queue_time, row.prefill_time = _server_times(record, row.latency if row.ttft is None else row.ttft)
    tokens = completion_tokens(record, events, count, request.min_tokens and request.min_tokens * len(choices))
    row.completion_tokens, row.token_source, row.text_tokens = tokens.total, tokens.source, tokens.in_text
    row.summarized, row.usage_mismatch = tokens.summarized, tokens.mismatch
    row.cumulative = any(choice.cumulative for choice in choices)
    row.repetition = repetition(choices[0]) if choices else None
    row.filtered = any(ending_of(choice.finish_reason or "") == "filtered" for choice in choices)
    row.n_ignored = 0 < len(choices) < request.choices
    row.buffered = _buffered(record, request, gaps, tokens, row.latency)
    if row.buffered:
        row.mean_itl = row.max_itl = None
    elif record.streamed:
        row.tpot = _tpot(choices, times, tokens, count)
    is_capped = len(choices) == 1 and used_its_cap(tokens.total, row.reasoning_tokens, request.max_tokens)
    if is_capped and row.finish_reason and not row.filtered:
        row.finish_reason = "length"
    return row
