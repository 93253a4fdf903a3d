"""From a run's stored rows to its figures."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..slo import Slo
from . import targets, warnings
from .figures import PERCENTILES, Counts, FailureGroup, Run, Statistics, Throughput
from .rows import Floats, Rows

_COPIED = (
    *("id", "invocation_id", "step", "repeat", "name", "kind", "status", "stop_reason", "started_at", "api", "url"),
    *("model", "dataset", "workload_hash", "concurrency", "rate", "input_tokens", "output_tokens"),
)
_PER_REQUEST = (
    *("ttft", "time_to_answer", "tpot", "latency", "send_delay"),
    *("prompt_tokens", "completion_tokens", "cached_tokens", "reasoning_tokens"),
)


def statistics(values: Floats) -> Statistics | None:
    if not len(values):
        return None
    low, *percentiles, high = np.percentile(values, (0, *PERCENTILES, 100)).tolist()
    return Statistics(len(values), float(values.mean()), low, high, *percentiles)


def _throughput(ok: Rows, weights: Floats, seconds: float | None) -> Throughput:
    def per_second(amounts: Floats) -> float | None:
        # A sum over only the requests whose count is known would be too low.
        return None if not seconds or np.isnan(amounts).any() else float((amounts * weights).sum() / seconds)

    return Throughput(
        per_second(np.ones(len(ok))), per_second(ok["prompt_tokens"]), per_second(ok["completion_tokens"])
    )


def steady_throughput(rows: Rows) -> Throughput | None:
    """From when the first measured request and all warm-up had ended, to when the last was written.

    A request counts by the share of its life that lies in that stretch.
    """
    ok = rows.ok
    if not len(ok):
        return None
    start, end = ok["start_time"], ok["end_time"]
    first = max(end.min(), rows["end_time"][rows["warmup"] == 1].max(initial=0))
    last = start.max()
    if last - first < max(np.median(end - start), 1e-6):
        return None
    inside = np.clip(np.minimum(end, last) - np.maximum(start, first), 0, None)
    return _throughput(ok, inside / np.maximum(end - start, 1e-9), float(last - first))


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


def _server_metrics(samples: Sequence[tuple[str, str, float, float]]) -> dict[str, dict[str, float]]:
    series: dict[tuple[str, str], list[float]] = {}
    for metric, kind, _, value in samples:
        series.setdefault((metric, kind), []).append(value)
    return {
        metric: {"increase": values[-1]}
        if kind == "counter"
        else {"mean": sum(values) / len(values), "max": max(values)}
        for (metric, kind), values in series.items()
    }


def summarize(
    run: Mapping[str, Any],
    rows: Rows,
    stalls: Sequence[tuple[int, float, float]],
    samples: Sequence[tuple[str, str, float, float]] = (),
) -> Run:
    measured, ok, config = rows.measured, rows.ok, run["config"] or {}
    statuses, starts, duration = Counter(measured["status"]), measured.known("start_time"), measured.span
    unsent = max(0, (run["scheduled"] or 0) - len(measured))
    achieved = float((len(starts) - 1) / np.ptp(starts)) if len(starts) > 1 and np.ptp(starts) else None
    slos = [Slo.parse(text) for text in config.get("slo", [])]
    slo = (
        targets.judge(rows, slos, config.get("slo_attainment", 0.99), run["rate"] is not None, unsent) if slos else None
    )
    plain: dict[str, Any] = {name: run[name] for name in _COPIED}
    plain |= {name: statistics(ok.known(name)) for name in _PER_REQUEST}
    return Run(
        **plain,
        tags=run["tags"] or {},
        duration=duration,
        requests=Counts(len(measured), statuses["ok"], statuses["failed"], statuses["cancelled"]),
        warmup_requests=len(rows) - len(measured),
        unsent_requests=unsent,
        achieved_rate=len(starts) / config["duration"] if unsent else achieved,
        peak_in_flight=peak_in_flight(rows),
        throughput=_throughput(ok, np.ones(len(ok)), duration),
        steady_throughput=steady_throughput(rows),
        goodput=slo.met / duration if slo and duration and not slo.error else None,
        slo=slo,
        itl=statistics(ok.gaps),
        peak_gpu_memory=run["peak_gpu_memory"],
        tokens_per_chunk=_tokens_per_chunk(ok),
        server_metrics=_server_metrics(samples),
        failures=_failures(measured),
        warnings=warnings.find(run, rows, stalls),
    )


def flatten(run: Run) -> Iterator[tuple[str, str, float]]:
    """The rows of `run_metrics`: the JSON's numbers, under the JSON's names."""
    server = {f"server_metrics.{name}": stats for name, stats in run.server_metrics.items()}
    for metric, value in (run.to_dict() | server).items():
        if metric not in _COPIED:
            for stat, number in value.items() if isinstance(value, dict) else [("value", value)]:
                if isinstance(number, int | float):
                    yield metric, stat, float(number)
