"""One request's metrics, from what its worker saw. docs/metrics.md gives the definitions."""

import operator
import sys
from array import array
from collections.abc import Callable
from typing import Any

from ..record import Choice, Record


def _little_endian(values: "array[Any]") -> bytes:
    if sys.byteorder == "big":
        values.byteswap()
    return values.tobytes()


def _completion_tokens(
    record: Record, events: int, count: Callable[[str], int | None]
) -> tuple[int | None, str | None]:
    reported, choices = record.usage.get("completion"), record.choices
    if reported or (reported == 0 and not events):  # some servers fill usage with zeros
        return reported, "usage"
    if ids := sum(len(choice.token_ids) for choice in choices):
        return ids, "token_ids"
    texts = [
        text for c in choices for text in (c.reasoning, c.text, *(t for call in c.tool_calls for t in call.values()))
    ]
    counts = [count(text) for text in texts if text]
    if counts and None not in counts:
        return sum(filter(None, counts)), "tokenizer"
    return (events, "events") if record.streamed or not events else (None, None)


def _end(choice: Choice, times: "array[float]") -> float | None:
    return max((at for at in (times[-1] if times else None, choice.finished_at) if at is not None), default=None)


def _tpot(record: Record, times: list["array[float]"], tokens: int | None) -> float | None:
    choices = record.choices
    if len(choices) == 1 and tokens is not None:
        unseen = 0 if choices[0].reasoning else record.usage.get("reasoning", 0)
        later = [tokens - max(choices[0].counts.get(0, 1), unseen + 1)]
    elif choices and all(choice.token_ids for choice in choices):
        later = [len(choice.token_ids) - choice.counts.get(0, 1) for choice in choices]
    else:
        return None
    spans = [
        ((_end(c, t) or t[0]) - t[0], n) for c, t, n in zip(choices, times, later, strict=True) if len(t) > 1 and n > 0
    ]
    return sum(span for span, _ in spans) / sum(n for _, n in spans) if spans else None


def _tokens_per_event(choices: list[Choice], times: list["array[float]"]) -> bytes | None:
    if not choices or any(len(choice.counts) != len(t) or not t for choice, t in zip(choices, times, strict=True)):
        return None
    steps = [c.counts[i] - c.counts.get(i - 1, 0) for c in choices for i in range(len(c.counts))]
    return _little_endian(array("I", steps)) if min(steps) >= 0 and max(steps) < 2**32 else None


def measure(record: Record, count: Callable[[str], int | None]) -> dict[str, Any]:
    """The columns that follow from the reply alone. `count` gives a text's tokens, if it can."""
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
        "completion_tokens": record.usage.get("completion"),
        "token_source": "usage" if "completion" in record.usage else None,
    }
    for name in ("cached", "reasoning", "image", "video", "audio"):
        row[f"{name}_tokens"] = record.usage.get(name)
    if failure is None:
        assert record.written is not None
        ends = [end for c, t in zip(choices, times, strict=True) if (end := _end(c, t)) is not None]
        row["latency"] = max(ends) if ends and streamed else record.ended - record.written
        row["completion_tokens"], row["token_source"] = _completion_tokens(record, events, count)
        row["tpot"] = _tpot(record, times, row["completion_tokens"]) if streamed else None
    return row
