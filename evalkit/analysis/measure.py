"""One request's metrics, from what its worker saw. docs/metrics.md gives the definitions."""

import operator
import sys
from array import array
from itertools import chain
from typing import Any

from ..load.endings import ending_of, repetition
from ..load.record import Choice, Record
from ..plugin import Request
from ..store.rows import CUT_SHORT, RequestRow
from . import bursts
from .token_counts import Count, Tokens, completion_tokens, estimate
from .tpot import end_of, tpot


def _little_endian(values: "array[Any]") -> bytes:
    if sys.byteorder == "big":
        values.byteswap()
    return values.tobytes()


def _tokens_per_event(choices: list[Choice], times: list["array[float]"]) -> bytes | None:
    if not choices or any(len(choice.counts) != len(t) or not t for choice, t in zip(choices, times, strict=True)):
        return None
    steps = [c.counts[i] - c.counts.get(i - 1, 0) for c in choices for i in range(len(c.counts))]
    return _little_endian(array("I", steps)) if min(steps) >= 0 and max(steps) < 2**32 else None


def used_its_cap(tokens: int | None, reasoning: int | None, cap: int | None) -> bool:
    """Whether a reply reached its cap. Some servers count reasoning against the cap, and some beside it."""
    return bool(tokens and cap and (tokens in (cap, cap + 1) or tokens - (reasoning or 0) == cap))


def _buffered(record: Record, request: Request, gaps: list[float], tokens: Tokens, latency: float) -> bool:
    if not record.streamed:
        return request.framing != "whole"
    if gaps or not record.choices:
        return bursts.is_buffered(gaps, latency, record.usage.get("accepted", 0))
    shown = (tokens.total or 0) - (tokens.unseen or 0) if tokens.source != "events" else sys.maxsize
    in_text = estimate("".join(record.choices[0].pieces)[:1000])
    return bursts.is_one_lump(min(shown, in_text), latency)


def measure(record: Record, request: Request, count: Count) -> RequestRow:
    """A row with the columns that follow from the request and its reply alone."""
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
    ends = [end for c, t in zip(choices, times, strict=True) if (end := end_of(c, t)) is not None]
    row.latency = max(ends) if ends and record.streamed else record.ended - record.written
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
        row.tpot = tpot(choices, times, tokens, count)
    if (
        len(choices) == 1
        and row.finish_reason
        and not row.filtered
        and used_its_cap(tokens.total, row.reasoning_tokens, request.max_tokens)
    ):
        row.finish_reason = "length"
    return row
