"""One request's metrics, from what its worker saw. docs/metrics.md gives the definitions."""

import operator
import sys
from array import array
from typing import Any

from ..plugin import Request
from ..record import Choice, Record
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
    """Some servers count reasoning against the cap, and some beside it."""
    return bool(tokens and cap and (tokens in (cap, cap + 1) or tokens - (reasoning or 0) == cap))


def _buffered(record: Record, request: Request, gaps: list[float], tokens: Tokens, latency: float) -> bool:
    if not record.streamed:
        return request.framing != "whole"
    if gaps or not record.choices:
        return bursts.is_buffered(gaps, latency)
    shown = (tokens.total or 0) - (tokens.unseen or 0) if tokens.source != "events" else sys.maxsize
    in_text = estimate("".join(record.choices[0].pieces)[:1000])
    return bursts.is_one_lump(min(shown, in_text), latency)


def measure(record: Record, request: Request, count: Count) -> dict[str, Any]:
    """The columns that follow from the request and its reply alone."""
    choices, failure, streamed = record.choices, record.failure, record.streamed
    times = [array("d", choice.times) for choice in choices]
    gaps = [gap for t in times for gap in map(operator.sub, t[1:], t)] if streamed else []
    events = sum(map(len, times))
    row: dict[str, Any] = {
        "status": "ok" if failure is None else "cancelled" if failure.kind == "cancelled" else "failed",
        "error_kind": failure.kind if failure and failure.kind != "cancelled" else None,
        "ttft": min((t[0] for t in times if t), default=None) if streamed else None,
        "time_to_answer": min((c.answer_at for c in choices if c.answer_at is not None), default=None)
        if streamed
        else None,
        "inter_token_latencies": _little_endian(array("f", gaps)),
        "mean_itl": sum(gaps) / len(gaps) if gaps else None,
        "max_itl": max(gaps, default=None),
        "output_events": events if streamed else None,
        "tokens_per_event": _tokens_per_event(choices, times) if streamed else None,
        "finish_reason": choices[0].finish_reason if choices else None,
        "output_words": sum(len(choice.text.split()) for choice in choices),
        "output_characters": sum(len(choice.text) for choice in choices),
        "latency": None,
        "tpot": None,
        **dict.fromkeys(["buffered", "cumulative", "summarized", "usage_mismatch", "text_tokens", "n_ignored"]),
        "completion_tokens": record.usage.get("completion"),
        "token_source": "usage" if "completion" in record.usage else None,
    }
    for name in ("cached", "reasoning", "image", "video", "audio"):
        row[f"{name}_tokens"] = record.usage.get(name)
    if failure is not None:
        return row
    assert record.written is not None
    ends = [end for c, t in zip(choices, times, strict=True) if (end := end_of(c, t)) is not None]
    latency = max(ends) if ends and streamed else record.ended - record.written
    tokens = completion_tokens(record, events, count, request.min_tokens and request.min_tokens * len(choices))
    row.update(
        latency=latency,
        completion_tokens=tokens.total,
        token_source=tokens.source,
        buffered=_buffered(record, request, gaps, tokens, latency),
        cumulative=any(choice.cumulative for choice in choices),
        summarized=tokens.summarized,
        usage_mismatch=tokens.mismatch,
        text_tokens=tokens.in_text,
        n_ignored=0 < len(choices) < request.choices,
    )
    if row["buffered"]:
        row.update(mean_itl=None, max_itl=None)
    elif streamed:
        row["tpot"] = tpot(choices, times, tokens, count)
    capped = len(choices) == 1 and used_its_cap(tokens.total, row["reasoning_tokens"], request.max_tokens)
    if capped and row["finish_reason"]:
        row["finish_reason"] = "length"
    return row
