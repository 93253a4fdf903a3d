"""The result of a comparison, and how it is shown."""

import json
from typing import Any

from ...analysis.comparison import Comparison, LoadChanges
from ...analysis.comparison.gate import DRIFT, FAILURES, PERPLEXITY, SCORE, SCORES
from ...analysis.comparison.judgement import change_text, signed_percent
from ...analysis.load_names import id_list
from ...analysis.metrics import metric_of
from ...report import perplexity, scores
from ...report.cells import clip, number
from ...report.presentation import Block, Chart, Facts, Grid, Presentation, Prose, Section
from ...results.runs import Runs

_HEAD = ["Metric", "Baseline", "Candidate", "Change", "Interval", "Verdict"]
_MOST_NUMBERS = 5
_DRIFT = (
    f"Runs at different times can differ by {DRIFT - 1:.0%} through drift or a restart, so only a larger change fails. "
    "`evalkit ab` can tell a smaller one."
)
_PAIRED = "Intervals come from the change in each pair of blocks, so drift between blocks cancels."


class ComparisonResult(Runs):
    """A comparison, with any runs that were made for it."""

    judgement: Comparison

    def evidence(self) -> dict[str, Any]:
        return super().evidence() if self else {}

    def presentation(self, *, all_percentiles: bool = False) -> Presentation:
        comparison = self.judgement
        sections = [Section("", [Prose(f"{comparison.baseline} against {comparison.candidate}")])]
        for load in comparison.levels:
            others: list[Block] = [
                _table(comparison, load, gated=False),
                *(Prose(note, "note") for note in _load_notes(load)),
            ]
            sections.append(Section(_title(load), [_table(comparison, load, gated=True)]))
            sections.append(Section(f"Not gated, at {load.name}", others, is_aside=True))
            sections += [Section(title, [Facts(texts)], True) for title, texts in scores.shown_flips(load.accuracy)]
        chart = Chart("changes", comparison, "Each change with its interval. The band is the threshold.")
        sections.append(Section("", [chart, *(Prose(note, "note") for note in _notes(comparison))]))
        last = comparison.levels[-1]
        where = f" at {last.name}" if len(comparison.levels) > 1 else ""
        numbers = [
            (change_text(name, change.change), name + where + ", unsure" * (change.verdict == "inconclusive"))
            for name, change in last.metrics.items()
            if name in comparison.gated and name not in comparison.tails
            if change.change is not None and (change.change or name != FAILURES)
        ]
        ids = [run.id for run in self]
        return Presentation(comparison, sections, comparison.warnings, "", numbers[:_MOST_NUMBERS], ids)


def _title(load: LoadChanges) -> str:
    runs = map(id_list, (load.baseline_runs, load.candidate_runs))
    lengths = f", {load.input_tokens} tokens in and {load.output_tokens} out" if load.input_tokens else ""
    return f"{load.name}{lengths}: run {next(runs)} against {next(runs)}"


def _table(comparison: Comparison, load: LoadChanges, *, gated: bool) -> Grid:
    by_the_gate = {reason.name: reason.verdict for reason in comparison.reasons if reason.where == load.place}
    rows = [_HEAD]
    for name, change in load.metrics.items():
        if (name in comparison.gated) != gated:
            continue
        metric, low, high = metric_of(name), change.low, change.high
        values = [number(value, metric.scale) for value in (change.baseline, change.candidate)]
        if name == PERPLEXITY:
            values = [perplexity.text(value) for value in (change.baseline, change.candidate)]
        amount = "-" if change.change is None else change_text(name, change.change)
        interval = "-" if low is None or high is None else f"{signed_percent(low)}..{signed_percent(high)}"
        verdict: str = change.verdict or "-"
        if (verdict, by_the_gate.get(name)) == ("inconclusive", "pass") and not comparison.blockers:
            verdict = "passes"  # it may be the same or better, or it is a tail, and the gate need not know more
        elif (verdict, by_the_gate.get(name)) == ("same", "inconclusive"):
            verdict = "inconclusive"  # nothing changed, but in too few samples for the gate
        rows.append([f"{name} {metric.shown_unit}".strip(), *values, amount, interval, verdict])
    return Grid(rows, 1, (0, 5))


def _load_notes(load: LoadChanges) -> list[str]:
    """Return the notes on a load's metrics, except what would settle each: the verdict says that for the gate."""
    by_note: dict[str, list[str]] = {}
    for name, change in load.metrics.items():
        if change.note and change.verdict != "inconclusive":
            by_note.setdefault(change.note, []).append(name)
    paired = [f"{name}: {scores.flips(load.accuracy)}." for name in SCORES if load.accuracy and name in load.metrics]
    return [*paired, *(f"{', '.join(names)}: {note}." for note, names in by_note.items())]


def _notes(comparison: Comparison) -> list[str]:
    confidence = f"{comparison.confidence * 100:.4g}%"
    why = "" if confidence == "95%" else ", so that the gated ones hold together at 95%"
    method = f"The threshold is {comparison.threshold * 100:g}%. Intervals are at {confidence}{why}."
    settings = [
        f"{name} differs: {' against '.join(clip(json.dumps(v, ensure_ascii=False), 100) for v in sides.values())}."
        for name, sides in comparison.settings.items()
    ]
    drift = dict.fromkeys(
        _PAIRED if load.basis == "paired" else _DRIFT
        for load in comparison.levels
        if load.basis == "paired" or not load.covers_drift
    )
    if comparison.tails:
        method += " A tail (p90, p99) passes unless it is shown to be worse, or is far higher."
    if SCORE in comparison.gated:
        method += " For the score, any drop that the paired test confirms is worse."
    if SCORE in comparison.gated and comparison.strict:
        method += f" The gate allows a drop of {comparison.max_drop * 100:g} points."
    if PERPLEXITY in comparison.gated and comparison.strict:
        method += f" The gate allows perplexity to rise by {comparison.max_drop * 100:g}%."
    if set(comparison.gated) <= set(SCORES):
        method += " To gate speed too, give --metric."
    blockers = [text for text in comparison.blockers if text not in comparison.message]
    return [*blockers, method, *drift, *settings]
