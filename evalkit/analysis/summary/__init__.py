"""From a run's stored rows to its summary."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from ...store.rows import MetricRow, RunRow, ServerSampleRow, StallRow
from .. import intervals, warnings
from ..accuracy import Scores, accuracy
from ..attainment import SloGroup, all_of, classes_of, goodput, judge
from ..backlog import has_conversations
from ..explanation import Subject, explain
from ..load_names import rate_unit
from ..perplexity import perplexity
from ..rows import Rows
from ..run import PrefixCache, Resume, Run, ToolCalls
from ..slo_result import SloResult
from ..staging import Staging
from ..warnings.evidence import Evidence
from . import server_metrics, throughput, totals
from .stages import stage_results

_MOST_TALLIED = 100
_EXPLAINED = ("perf", "eval", "imported", "profile")
_FROM_ROW = (
    *("id", "invocation_id", "step", "repeat", "name", "kind", "status", "stop_reason", "started_at", "api", "url"),
    *("model", "dataset", "workload_hash", "concurrency", "rate", "input_tokens", "output_tokens", "clock"),
)


def _tool_calls(ok: Rows) -> ToolCalls | None:
    if not len(calls := ok.known("tool_call_count")):
        return None
    return ToolCalls(int((calls > 0).sum()), int(calls.sum()), int(ok.known("valid_tool_calls").sum()))


def _sending_rate(rows: Rows, resumed: bool, staging: Staging | None) -> float | None:
    starts = rows.known("start_time")
    if staging and staging.completed == len(staging.stages):  # their ends may be pauses
        return len(starts) / sum(stage.seconds for stage in staging.stages)
    return float((len(starts) - 1) / np.ptp(starts)) if not resumed and len(starts) > 1 and np.ptp(starts) else None


def _tally(values: np.ndarray) -> dict[str, int]:
    return dict(Counter(filter(None, values)).most_common(_MOST_TALLIED))


def _tokens_per_chunk(ok: Rows) -> float | None:
    counted = ok.where((ok["output_events"] > 0) & (ok["token_source"] != "events")).having("completion_tokens")
    return float(counted["completion_tokens"].sum() / counted["output_events"].sum()) if len(counted) else None


def _judged(run: RunRow, rows: Rows, classes: dict[str, SloGroup]) -> dict[str, SloGroup]:
    """Return what the SLOs are about: each class of traffic, or else all requests under an empty name.

    If any class has an SLO, all are judged. A class without one must still succeed, with no growing queue.
    """
    if any(group.slos for group in classes.values()):
        return {name: group for name, group in classes.items() if group.slos or len(group.rows.measured)}
    return {"": whole} if (whole := SloGroup(rows, run.config or {})).slos else {}


def summarize(
    run: RunRow,
    rows: Rows,
    stalls: Sequence[StallRow] = (),
    samples: Sequence[ServerSampleRow] = (),
    scores: Scores = (),
) -> Run:
    """Return a run's summary. A live run, a killed run and an old one all come through here."""
    measured, ok, config = rows.measured, rows.ok, run.config or {}
    talks = bool(config.get("multi_turn")) or has_conversations(rows)
    staging = Staging.of(run, rows)
    rates, is_steady = (throughput.of_stages(rows, staging), False) if staging else throughput.of_run(run, rows, talks)
    achieved_rate, request_rate = (_sending_rate(sent, rows.resumed, staging) for sent in (measured.arrivals, measured))
    if (unsent := max(0, (run.scheduled or 0) - len(measured.arrivals))) and not staging:
        seconds = config.get("duration") or (run.scheduled or 0) / (run.rate or 1)
        achieved_rate = len(measured.arrivals.known("start_time")) / seconds
    series = server_metrics.series_of(samples)
    sampled = server_metrics.summarize_samples(series, measured)

    cache = totals.prefix_cache(ok, server_metrics.cache_hit_fraction(sampled))
    evidence = Evidence(run, rows, stalls, scores, totals.failure_groups(measured), cache, staging)
    if cache and warnings.prompts.has_false_cache_count(evidence):
        evidence.cache = PrefixCache(cache.allowed, cached=None, claimed=cache.cached)
    blockers, classes = warnings.blockers(evidence), classes_of(run, rows)
    judged, slos = _judged(run, rows, classes), dict[str, SloResult]()
    for name, group in judged.items():
        queue = None if run.rate is None else evidence.backlog_of(group.rows) if name else evidence.backlog
        slos[name] = judge(group, queue, unsent, blockers)
    by_class = {
        name: totals.of_class(name, group.rows, slos.get(name), throughput.part_of(rates, group.rows.ok, ok))
        for name, group in classes.items()
    }
    evidence.slo = all_of(slos) if slos and "" not in slos else slos.get("")
    goodputs = [part.goodput for part in by_class.values() if part.slo] or [goodput(rows, evidence.slo, rates.requests)]

    models, repetitions, sent = _tally(measured["reply_model"]), ok.known("repetition"), rows.having("start_time")
    plain: dict[str, Any] = {name: getattr(run, name) for name in _FROM_ROW}
    plain |= {name: getattr(run, name) or {} for name in ("tags", "adapted", "versions", "machine")}
    summary = Run(
        **plain,
        **totals.statistics_for(Run, ok),
        duration=measured.span,
        requests=totals.counts(measured),
        warmup_requests=len(rows) - len(measured) - len(rows.cooldown),
        cooldown_requests=len(rows.cooldown),
        blockers=blockers,
        replicas=config.get("replicas") or len((run.url or "-").split()),
        unsent_requests=unsent,
        achieved_rate=achieved_rate,
        peak_in_flight=intervals.most_at_once(sent["start_time"], sent["end_time"]),
        throughput=rates,
        steady_throughput=rates if is_steady else None,
        goodput=None if None in goodputs else sum(filter(None, goodputs), 0.0),
        slo=evidence.slo,
        accuracy=accuracy(scores, run.samples or 0, rows) if evidence.is_eval else None,
        perplexity=perplexity(scores),
        prefix_cache=evidence.cache,
        tool_calls=_tool_calls(ok),
        by_turn=totals.by_column(measured, "turn", "1", rates),
        by_model=totals.by_column(measured, "model", run.model or "", rates),
        by_label=totals.by_column(measured, "label", "-", rates),
        peak_gpu_memory=run.peak_gpu_memory,
        tokens_per_chunk=_tokens_per_chunk(ok),
        server_metrics=sampled,
        failures=evidence.failures,
        warnings=warnings.find(evidence),
        rate_unit=rate_unit(talks),
        request_rate=request_rate,
        conversations=totals.conversations(rows) if talks else None,
        resumes=[Resume(**resume) for resume in run.resumes or ()],
        by_class=by_class,
        speed=config["speed"] if isinstance(config.get("speed"), int | float) else None,
        isolation=totals.isolation(rows),
        gpu=server_metrics.gpu(series, sampled, measured, rates.output_tokens),
        speculation=server_metrics.speculation(sampled, ok),
        reply_models=models,
        by_reply_model=totals.by_column(measured, "reply_model", "-", rates) if len(models) > 1 else [],
        finish_reasons=_tally(measured["finish_reason"]),
        repetition=float(np.median(repetitions)) if len(repetitions) else None,
        stages=stage_results(rows, judged, staging, bool(run.scheduled), evidence.slo) if staging else [],
    )
    if run.kind in _EXPLAINED:
        summary = replace(summary, explanation=explain(Subject(summary, rows, config, stalls)))
    if isinstance(requested := config.get("precision"), float):
        return replace(summary, precision=intervals.precision_of(summary, ok, requested))
    return summary


def flatten(run: Run) -> Iterator[MetricRow]:
    """Yield the rows of `run_metrics`, which are the JSON's numbers under the JSON's names."""
    server = {f"server_metrics.{name}": stats for name, stats in run.server_metrics.items()}
    document = run.to_dict()
    nested = {
        f"by_class.{name}.{key}": value for name, part in document["by_class"].items() for key, value in part.items()
    }
    for place, stage in enumerate(document["stages"]):
        nested |= {f"stages.{place}.{key}": value for key, value in stage.items()}
    nested["conversations.duration"] = (document["conversations"] or {}).get("duration")
    nested |= {f"explanation.{key}": (document["explanation"] or {}).get(key) for key in ("ttft", "itl", "limit")}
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
