"""From a run's stored rows to its summary."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from ...store.rows import MetricRow, RunRow, ServerSampleRow, StallRow
from .. import intervals, warnings
from ..accuracy import Scores, accuracy
from ..attainment import all_of, goodput, judge
from ..backlog import has_conversations
from ..intervals import precision_of
from ..rows import Rows
from ..run import (
    SUMMARIZED,
    ClassResult,
    PrefixCache,
    Resume,
    Run,
    SloResult,
    ToolCalls,
    rate_unit,
)
from ..slo import Slo
from ..values import Floats
from ..warnings.evidence import Evidence
from . import totals
from .server_metrics import cache_hit_fraction, gpu, speculation, summarize_samples
from .throughput import overall_throughput, steady_throughput, without_luck

_MOST_TALLIED = 100
_FROM_ROW = (
    *("id", "invocation_id", "step", "repeat", "name", "kind", "status", "stop_reason", "started_at", "api", "url"),
    *("model", "dataset", "workload_hash", "concurrency", "rate", "input_tokens", "output_tokens"),
)


def _verdict(
    run: RunRow,
    rows: Rows,
    classes: Mapping[str, ClassResult],
    unsent: int,
    rate: float | None,
    blockers: Sequence[str],
) -> tuple[SloResult | None, float | None]:
    """The SLO's result, and the goodput."""
    config = run.config or {}
    if results := {name: own.slo for name, own in classes.items() if own.slo}:
        goodputs = [classes[name].goodput for name in results]
        return all_of(results), None if None in goodputs else sum(filter(None, goodputs))
    if not (slos := [Slo.parse(text) for text in config.get("slo", [])]):
        return None, None
    slo = judge(rows, slos, config.get("slo_attainment", 0.99), run.rate is not None, unsent, blockers)
    return slo, goodput(rows, slos, slo, rate)


def _ended_in_pauses(run: RunRow, rows: Rows) -> bool:
    """Whether its time ran out on conversations that were pausing. Those pauses are part of the load."""
    if not (run.config or {}).get("duration") or run.status != "complete" or run.stop_reason:
        return False
    return bool(len(rows.known("think_time")) > ((rows["turn"] > 0) | (rows["attempt"] > 0)).sum())


def _tool_calls(ok: Rows) -> ToolCalls | None:
    if not len(calls := ok.known("tool_call_count")):
        return None
    return ToolCalls(int((calls > 0).sum()), int(calls.sum()), int(ok.known("valid_tool_calls").sum()))


def _rate(starts: Floats) -> float | None:
    return float((len(starts) - 1) / np.ptp(starts)) if len(starts) > 1 and np.ptp(starts) else None


def peak_in_flight(rows: Rows) -> int:
    sent = rows.where(~np.isnan(rows["start_time"]))
    return intervals.most_at_once(sent["start_time"], sent["end_time"])


def _tally(values: np.ndarray) -> dict[str, int]:
    return dict(Counter(filter(None, values)).most_common(_MOST_TALLIED))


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
    sampled = summarize_samples(samples, measured)
    cache = totals.prefix_cache(ok, cache_hit_fraction(sampled))
    steady, seconds = steady_throughput(rows, run.rate is not None), duration
    if duration and talks and _ended_in_pauses(run, rows):
        seconds = max(duration, config["duration"])
    if steady and run.concurrency == 1 and not (run.rate or talks):
        steady = overall_throughput(rows)  # one request at a time neither fills nor drains a server
    elif steady and run.rate:
        steady = without_luck(steady, rows, run.rate)
    throughput = steady or overall_throughput(rows, seconds)
    failures = totals.failure_groups(measured)
    if cache and warnings.prompts.has_false_cache_count(Evidence(run, rows, stalls, scores, failures, cache, None)):
        cache = PrefixCache(cache.allowed, None, cache.cached)
    models, repetitions = _tally(measured["reply_model"]), ok.known("repetition")
    blockers = warnings.blockers(Evidence(run, rows, stalls, scores, failures, cache, None))
    classes = totals.by_class(run, rows, unsent, throughput, blockers)
    slo, within_slo = _verdict(run, rows, classes, unsent, throughput.requests, blockers)
    plain: dict[str, Any] = {name: getattr(run, name) for name in _FROM_ROW}
    plain |= {metric.name: totals.statistics(ok.values(metric.name)) for metric in SUMMARIZED}
    summary = Run(
        **plain,
        tags=run.tags or {},
        duration=duration,
        requests=totals.counts(measured),
        warmup_requests=len(rows) - len(measured) - len(rows.cooldown),
        cooldown_requests=len(rows.cooldown),
        blockers=blockers,
        unsent_requests=unsent,
        achieved_rate=len(starts) / (config.get("duration") or (run.scheduled or 0) / (run.rate or 1))
        if unsent
        else achieved,
        peak_in_flight=peak_in_flight(rows),
        throughput=throughput,
        steady_throughput=steady,
        goodput=within_slo,
        slo=slo,
        accuracy=accuracy(scores, run.samples or 0, rows) if run.kind == "eval" else None,
        prefix_cache=cache,
        tool_calls=_tool_calls(ok),
        by_turn=totals.by_column(measured, "turn", 1, throughput),
        by_model=totals.by_column(measured, "model", run.model or "", throughput),
        by_label=totals.by_column(measured, "label", "-", throughput),
        peak_gpu_memory=run.peak_gpu_memory,
        tokens_per_chunk=_tokens_per_chunk(ok),
        server_metrics=sampled,
        failures=failures,
        warnings=warnings.find(Evidence(run, rows, stalls, scores, failures, cache, slo)),
        rate_unit=rate_unit(talks),
        request_rate=None if rows.resumed else _rate(measured.known("start_time")),
        conversations=totals.of_conversations(rows) if talks else None,
        adapted=run.adapted or {},
        resumes=[Resume(**resume) for resume in run.resumes or ()],
        by_class=classes,
        speed=config["speed"] if isinstance(config.get("speed"), int | float) else None,
        isolation=totals.isolation(rows),
        gpu=gpu(samples, sampled, measured, throughput.output_tokens),
        speculation=speculation(sampled, ok),
        versions=run.versions or {},
        machine=run.machine or {},
        reply_models=models,
        by_reply_model=totals.by_column(measured, "reply_model", "-", throughput) if len(models) > 1 else [],
        finish_reasons=_tally(measured["finish_reason"]),
        repetition=float(np.median(repetitions)) if len(repetitions) else None,
    )
    if isinstance(requested := config.get("precision"), float):
        return msgspec.structs.replace(summary, precision=precision_of(summary, ok, requested))
    return summary


def flatten(run: Run) -> Iterator[MetricRow]:
    """The rows of `run_metrics`: the JSON's numbers, under the JSON's names."""
    server = {f"server_metrics.{name}": stats for name, stats in run.server_metrics.items()}
    document = run.to_dict()
    nested = {
        f"by_class.{name}.{key}": value for name, own in document["by_class"].items() for key, value in own.items()
    }
    nested["conversations.duration"] = (document["conversations"] or {}).get("duration")
    accuracy = document["accuracy"] or {}
    sampling = accuracy.get("sampling") or {}
    nested |= {f"accuracy.other_scores.{name}": mean for name, mean in accuracy.get("other_scores", {}).items()}
    nested |= {f"accuracy.sampling.pass_at.{k}": mean for k, mean in sampling.get("pass_at", {}).items()}
    nested["accuracy.sampling.majority"] = sampling.get("majority")
    for metric, value in (document | server | nested).items():
        if metric not in (*_FROM_ROW, "machine"):
            for stat, number in value.items() if isinstance(value, dict) else [("value", value)]:
                if isinstance(number, int | float):
                    yield MetricRow(run_id=run.id, metric=metric, stat=stat, value=float(number))
