"""The counts, rates and statistics of any set of requests."""

from collections import Counter

import msgspec
import numpy as np

from ..load.endings import LOOP
from . import conversations
from .rows import Mask, Rows
from .run import (
    PERCENTILES,
    Conversations,
    Counts,
    Isolation,
    PrefixCache,
    Statistics,
    Throughput,
)
from .values import Floats, Values


def statistics(values: Values) -> Statistics | None:
    if not len(values):
        return None
    low, *percentiles, high = values.percentiles((0, *PERCENTILES, 100)).tolist()
    return Statistics(len(values), values.mean(), low, high, *percentiles)


def throughput(ok: Rows, weights: Floats, seconds: float | None) -> Throughput:
    def per_second(amounts: Floats) -> float | None:
        # A sum over only the requests whose count is known would be too low.
        return None if not seconds or np.isnan(amounts).any() else float((amounts * weights).sum() / seconds)

    usual = (per_second(amounts) for amounts in (np.ones(len(ok)), ok["prompt_tokens"], ok["completion_tokens"]))
    special = (per_second(ok[name]) if len(ok) else None for name in ("inputs", "audio_seconds"))
    return Throughput(*usual, *special)


def overall_throughput(rows: Rows, seconds: float | None = None) -> Throughput:
    """Return the rates of the measured requests from first to last, with the server's filling and draining."""
    return throughput(rows.ok, np.ones(len(rows.ok)), seconds or rows.measured.span)


def part_of(whole: Throughput, ok: Rows, of: Rows) -> Throughput:
    """Return the part of a run's throughput that is due to some of its successful requests."""
    own, every = (msgspec.structs.astuple(throughput(rows, np.ones(len(rows)), 1.0)) for rows in (ok, of))
    return Throughput(
        *(
            None if rate is None or part is None or total is None else rate * part / total if total else 0.0
            for rate, part, total in zip(msgspec.structs.astuple(whole), own, every, strict=True)
        )
    )


def is_empty(rows: Rows) -> Mask:
    """Return which requests succeeded with a reply that held nothing: no text, reasoning or tool call."""
    is_whole = np.isnan(rows["output_events"])  # its reasoning, if it had any, shows only in its count
    streamed_nothing = (rows["output_events"] == 0) | (is_whole & ~(rows["completion_tokens"] > 1))
    is_blank = streamed_nothing & (rows["output_characters"] == 0) & ~(rows["tool_call_count"] > 0)
    empty: Mask = (rows["status"] == "ok") & is_blank
    return empty


def is_looping(rows: Rows) -> Mask:
    """Return which replies end in one token or phrase, repeated."""
    return rows["repetition"] >= LOOP


def counts(rows: Rows) -> Counts:
    statuses = Counter(rows["status"])
    ok, failed, cancelled, abandoned = (statuses[status] for status in ("ok", "failed", "cancelled", "abandoned"))
    return Counts(
        len(rows),
        ok,
        failed,
        cancelled,
        abandoned,
        int(is_empty(rows).sum()),
        statuses["replayed"],
        int(np.nansum(rows["filtered"])),
        int((is_looping(rows) & (rows["status"] == "ok")).sum()),
    )


def prefix_cache(ok: Rows, by_server_metrics: float | None) -> PrefixCache | None:
    ok = ok.where(ok["prompt_tokens"] > 0)
    told, total = ok.known("cached_tokens"), ok["prompt_tokens"].sum()
    if not (total and (len(told) or np.nansum(ok["shared_tokens"]) or by_server_metrics is not None)):
        return None
    allowed = float(np.minimum(np.nan_to_num(ok["shared_tokens"]), ok["prompt_tokens"]).sum() / total)
    if (ok["cached_tokens"] > ok["prompt_tokens"]).any():
        return PrefixCache(allowed, by_server_metrics)
    # Some servers report cached tokens only where there were any.
    return PrefixCache(allowed, float(told.sum() / total) if len(told) else by_server_metrics)


def of_conversations(rows: Rows) -> Conversations:
    started, duration = len(rows.measured.arrivals), statistics(Values.of(conversations.durations(rows)))
    ended = (duration.count if duration else 0) if len(rows.known("ends_conversation")) else None
    return Conversations(started, conversations.mean_turns(rows), conversations.build_up(rows), duration, ended)


def isolation(rows: Rows) -> Isolation | None:
    marked = rows.where(~np.isnan(rows["foreign_marker"]))
    if not len(marked):
        return None
    own, foreign = int(marked["own_marker"].sum()), marked["seq"][marked["foreign_marker"] == 1]
    result = "fail" if len(foreign) else "pass" if own else "skipped"
    return Isolation(result, len(marked), own, len(foreign), int(foreign[0]) if len(foreign) else None)
