"""From a run's stored rows to its metrics."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..store.rows import MetricRow, RunRow, ServerSampleRow, StallRow
from . import warnings
from .accuracy import Scores, accuracy
from .attainment import judge
from .conversations import conversations, has_conversations
from .metrics import METRICS
from .rows import Rows
from .run import (
    PERCENTILES,
    SUMMARIZED,
    Counts,
    FailureGroup,
    Group,
    PrefixCache,
    Resume,
    Run,
    Statistics,
    Throughput,
    ToolCalls,
    rate_unit,
)
from .server_metrics import cache_hit_fraction, server_metrics
from .slo import Slo
from .steady import steady_weights
from .values import Floats, Values

_FROM_ROW = (
    *("id", "invocation_id", "step", "repeat", "name", "kind", "status", "stop_reason", "started_at", "api", "url"),
    *("model", "dataset", "workload_hash", "concurrency", "rate", "input_tokens", "output_tokens"),
)
_BY_GROUP = [name for name in METRICS if name in Group.__struct_fields__]
_MOST_GROUPS = 1000


def statistics(values: Values) -> Statistics | None:
    if not len(values):
        return None
    low, *percentiles, high = values.percentiles((0, *PERCENTILES, 100)).tolist()
    return Statistics(len(values), values.mean(), low, high, *percentiles)


def _throughput(ok: Rows, weights: Floats, seconds: float | None) -> Throughput:
    def per_second(amounts: Floats) -> float | None:
        # A sum over only the requests whose count is known would be too low.
        return None if not seconds or np.isnan(amounts).any() else float((amounts * weights).sum() / seconds)

    usual = (per_second(amounts) for amounts in (np.ones(len(ok)), ok["prompt_tokens"], ok["completion_tokens"]))
    special = (per_second(ok[name]) if len(ok) else None for name in ("inputs", "audio_seconds"))
    return Throughput(*usual, *special)


def _counts(rows: Rows) -> Counts:
    statuses = Counter(rows["status"])
    return Counts(len(rows), statuses["ok"], statuses["failed"], statuses["cancelled"])


def _groups(measured: Rows, column: str, usual: Any) -> list[Group]:
    """The metrics for each value of a column; none if every request has the `usual` one. Turns count from 1."""
    keys = np.nan_to_num(measured[column]) + 1 if column == "turn" else measured[column]
    if column != "turn":
        keys[keys == None] = usual  # noqa: E711
    found, distinct = [], list(dict.fromkeys(keys.tolist()))
    for key in [] if distinct == [usual] else distinct[:_MOST_GROUPS]:
        rows = measured.where(keys == key)
        throughput = _throughput(rows.ok, np.ones(len(rows.ok)), measured.span)
        metrics = {name: statistics(rows.ok.values(name)) for name in _BY_GROUP}
        found.append(Group(f"{key:g}" if column == "turn" else key, _counts(rows), throughput, **metrics))
    return sorted(found, key=lambda group: group.name) if column == "model" else found


def _prefix_cache(ok: Rows, by_server_metrics: float | None) -> PrefixCache | None:
    ok = ok.where(ok["prompt_tokens"] > 0)
    told, total = ok.known("cached_tokens"), ok["prompt_tokens"].sum()
    if not (total and (len(told) or np.nansum(ok["shared_tokens"]) or by_server_metrics is not None)):
        return None
    allowed = float(np.minimum(np.nan_to_num(ok["shared_tokens"]), ok["prompt_tokens"]).sum() / total)
    if (ok["cached_tokens"] > ok["prompt_tokens"]).any():
        return PrefixCache(allowed, by_server_metrics)
    # Some servers report cached tokens only where there were any.
    return PrefixCache(allowed, float(told.sum() / total) if len(told) else by_server_metrics)


def _tool_calls(ok: Rows) -> ToolCalls | None:
    if not len(calls := ok.known("tool_call_count")):
        return None
    return ToolCalls(int((calls > 0).sum()), int(calls.sum()), int(ok.known("valid_tool_calls").sum()))


def _steady_throughput(rows: Rows, open_loop: bool) -> Throughput | None:
    found = steady_weights(rows, open_loop)
    return found and _throughput(rows.ok, *found)


def _rate(starts: Floats) -> float | None:
    return float((len(starts) - 1) / np.ptp(starts)) if len(starts) > 1 and np.ptp(starts) else None


def peak_in_flight(rows: Rows) -> int:
    sent = rows.where(~np.isnan(rows["start_time"]))
    starts, ends = np.sort(sent["start_time"]), np.sort(sent["end_time"])
    return int((np.arange(1, len(starts) + 1) - np.searchsorted(ends, starts, side="right")).max(initial=0))


def _failures(measured: Rows) -> list[FailureGroup]:
    failed = measured.where(measured["status"] == "failed")
    groups = []
    for kind, count in Counter(failed["error_kind"]).most_common():
        commonest = Counter(failed["error"][failed["error_kind"] == kind]).most_common(1)[0][0]
        groups.append(FailureGroup(kind or "unknown", count, commonest or ""))
    return groups


def _tokens_per_chunk(ok: Rows) -> float | None:
    counted = ok.where((ok["output_events"] > 0) & (ok["token_source"] != "events"))
    return float(counted["completion_tokens"].sum() / counted["output_events"].sum()) if len(counted) else None


def summarize(
    run: RunRow,
    rows: Rows,
    stalls: Sequence[StallRow] = (),
    samples: Sequence[ServerSampleRow] = (),
    scores: Scores = (),
) -> Run:
    measured, ok, config = rows.measured, rows.ok, run.config or {}
    starts, duration = measured.arrivals.known("start_time"), measured.span
    unsent = max(0, (run.scheduled or 0) - len(measured.arrivals))
    achieved = None if rows.resumed else _rate(starts)
    talks = bool(config.get("multi_turn")) or has_conversations(rows)
    sampled = server_metrics(samples, measured)
    cache = _prefix_cache(ok, cache_hit_fraction(sampled))
    slos = [Slo.parse(text) for text in config.get("slo", [])]
    slo = judge(rows, slos, config.get("slo_attainment", 0.99), run.rate is not None, unsent) if slos else None
    plain: dict[str, Any] = {name: getattr(run, name) for name in _FROM_ROW}
    plain |= {metric.name: statistics(ok.values(metric.name)) for metric in SUMMARIZED}
    return Run(
        **plain,
        tags=run.tags or {},
        duration=duration,
        requests=_counts(measured),
        warmup_requests=len(rows) - len(measured),
        unsent_requests=unsent,
        achieved_rate=len(starts) / config["duration"] if unsent else achieved,
        peak_in_flight=peak_in_flight(rows),
        throughput=_throughput(ok, np.ones(len(ok)), duration),
        steady_throughput=_steady_throughput(rows, run.rate is not None),
        goodput=slo.met / duration if slo and duration and not (slo.error or slo.unmeasured) else None,
        slo=slo,
        accuracy=accuracy(scores, run.samples or 0) if run.kind == "eval" else None,
        prefix_cache=cache,
        tool_calls=_tool_calls(ok),
        by_turn=_groups(measured, "turn", 1),
        by_model=_groups(measured, "model", run.model or ""),
        by_label=_groups(measured, "label", "-"),
        peak_gpu_memory=run.peak_gpu_memory,
        tokens_per_chunk=_tokens_per_chunk(ok),
        server_metrics=sampled,
        failures=_failures(measured),
        warnings=warnings.find(run, rows, stalls, scores, cache),
        rate_unit=rate_unit(talks),
        request_rate=None if rows.resumed else _rate(measured.known("start_time")),
        conversations=conversations(rows) if talks else None,
        adapted=run.adapted or {},
        resumes=[Resume(**resume) for resume in run.resumes or ()],
    )


def flatten(run: Run) -> Iterator[MetricRow]:
    """The rows of `run_metrics`: the JSON's numbers, under the JSON's names."""
    server = {f"server_metrics.{name}": stats for name, stats in run.server_metrics.items()}
    for metric, value in (run.to_dict() | server).items():
        if metric not in _FROM_ROW:
            for stat, number in value.items() if isinstance(value, dict) else [("value", value)]:
                if isinstance(number, int | float):
                    yield MetricRow(run_id=run.id, metric=metric, stat=stat, value=float(number))
