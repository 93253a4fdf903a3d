"""The tables of one run: its percentiles, and its metrics by subset, class, turn, model and label."""

from collections.abc import Sequence

from ..analysis.metrics import Metric
from ..analysis.run import PERCENTILES, SUMMARIZED, Breakdown, Run
from . import scores, slo_verdict
from .cells import clip, count, milliseconds, number, without_blanks

_MOST_GROUPS = 30
_USUAL_STATS = ("mean", "p50", "p90", "p99", "max")
FEW_REQUESTS_NOTE = "* too few requests to tell this percentile from the maximum"


def percentile_rows(run: Run, every: bool = True) -> list[list[str]]:
    columns = [(metric, getattr(run, metric.name)) for metric in SUMMARIZED if metric.heading]
    # Without reasoning, the time to answer would only repeat TTFT.
    columns = [(m, values) for m, values in columns if values and (m.name != "time_to_answer" or values != run.ttft)]
    if not columns:
        return []
    rows = [["", *(metric.heading or "" for metric, _ in columns)], ["", *(metric.shown_unit for metric, _ in columns)]]
    for stat in ("mean", "min", *(f"p{p}" for p in PERCENTILES), "max") if every else _USUAL_STATS:
        # A percentile means little unless at least one request lies beyond it.
        doubtful = stat[0] == "p" and int(stat[1:]) > 50 and run.requests.ok * (100 - int(stat[1:])) < 100
        cells = [_cell(metric, getattr(values, stat)) for metric, values in columns]
        rows.append([f"{stat}*" if doubtful else stat, *cells])
    return rows


def _cell(metric: Metric, value: float) -> str:
    return count(value) if metric.unit == "tokens" else number(value, metric.scale)


def group_tables(run: Run) -> list[list[list[str]]]:
    """A table each for subsets, classes, turns, models and labels, with two rows of heading."""
    tables = scores.tables(run.accuracy) if run.accuracy else []
    kinds: dict[str, Sequence[Breakdown]] = {"Class": list(run.by_class.values())}
    kinds |= {"Turn": [] if run.by_class else run.by_turn, "Model": run.by_model, "Label": run.by_label}
    kinds["Answered by"] = [] if run.by_model and not run.warns("other_model") else run.by_reply_model
    for title, groups in kinds.items():
        rows = [[title, "OK", "Failed", "TTFT", "TTFT", "TPOT", "Latency", "In", "Cached", "Out"]]
        rows += [["", "", "", "p50 ms", "p99 ms", "p50 ms", "p50 ms", "mean", "mean", "mean"]]
        for group in groups[:_MOST_GROUPS]:
            times = [
                milliseconds(group.ttft),
                milliseconds(group.ttft, "p99"),
                milliseconds(group.tpot),
                milliseconds(group.latency),
            ]
            sizes = [group.prompt_tokens, group.cached_tokens, group.completion_tokens]
            counts = [f"{group.requests.ok:,}", f"{group.requests.failed:,}"]
            name = group.name if len(group.name) <= 20 else f"..{group.name[-18:]}"  # adapters differ at the end
            rows.append([clip(name, 20), *counts, *times, *(f"{s.mean:,.0f}" if s else "-" for s in sizes)])
        if len(groups) > _MOST_GROUPS:
            rows.append([f"{len(groups) - _MOST_GROUPS} more in --json", *["-"] * 9])
        if groups:
            tables.append(without_blanks(rows))
    return tables


def class_rows(run: Run) -> list[list[str]]:
    """How each class of traffic fared against its SLO."""
    rows = [
        ["Class", "OK", "Failed", "TTFT", "TPOT", "Goodput", "Met", "SLO"],
        ["", "", "", "p99 ms", "p50 ms", "req/s", "%", ""],
    ]
    for name, own in run.by_class.items():
        counts, slo = [f"{own.requests.ok:,}", f"{own.requests.failed:,}"], own.slo
        met = slo_verdict.attainment(slo.attainment) if slo and slo.attainment is not None else "-"
        verdict = "-" if not slo else "pass" if slo.passed else "FAIL"
        rows.append(
            [
                clip(name, 40),
                *counts,
                milliseconds(own.ttft, "p99"),
                milliseconds(own.tpot),
                number(own.goodput),
                met,
                verdict,
            ]
        )
    return without_blanks(rows)
