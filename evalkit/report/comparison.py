"""A comparison in words and cells, for the console, Markdown and the HTML page alike."""

import json
import re

from ..analysis.changes import Change, Comparison, LevelChanges
from ..analysis.gate import FAILURES, SCORE
from ..analysis.metrics import metric_of
from ..analysis.run import load_name
from . import scores
from .cells import clip, grid, number, plural
from .terminal import wrap

HEAD = ["Metric", "Baseline", "Candidate", "Change", "Interval", "Verdict"]
_DRIFT = "From single runs, an interval does not cover drift between runs. For that, use --repeat 3 on both sides."


def title(level: LevelChanges) -> str:
    runs = (", ".join(map(str, ids)) for ids in (level.baseline_runs, level.candidate_runs))
    lengths = f", {level.input_tokens} tokens in and {level.output_tokens} out" if level.input_tokens else ""
    return f"{load_name(level)}{lengths}: run {next(runs)} against {next(runs)}"


def _percent(fraction: float) -> str:
    return f"{min(fraction, 99.99) * 100:+.{1 if abs(fraction) < 0.9995 else 0}f}"


def _cells(name: str, change: Change, gated: bool) -> list[str]:
    in_points = name in (FAILURES, SCORE)
    scale, unit = (100.0, "%") if in_points else (metric_of(name).scale, metric_of(name).shown_unit)
    label = f"{name} {unit}".strip()
    return [
        f"{label}*" if gated else label,
        number(change.baseline, scale),
        number(change.candidate, scale),
        "-" if change.change is None else _percent(change.change) + ("pt" if in_points else "%"),
        "-" if change.low is None or change.high is None else f"{_percent(change.low)}..{_percent(change.high)}",
        change.verdict or "-",
    ]


def rows(comparison: Comparison, level: LevelChanges) -> list[list[str]]:
    return [_cells(name, change, name in comparison.gated) for name, change in level.metrics.items()]


def level_notes(level: LevelChanges) -> list[str]:
    by_note: dict[str, list[str]] = {}
    for name, change in level.metrics.items():
        if change.note:
            by_note.setdefault(change.note, []).append(name)
    paired = (
        [f"{SCORE}: {scores.flips(level.accuracy)}.", *scores.flipped_ids(level.accuracy)] if level.accuracy else []
    )
    return [*paired, *(f"{', '.join(names)}: {note}." for note, names in by_note.items())]


def conclusion(comparison: Comparison) -> str:
    if comparison.regressions:
        return f"FAIL: regression in {', '.join(_largest_change(comparison, name) for name in comparison.regressions)}."
    if comparison.blockers:
        return f"The gate cannot pass. {' '.join(comparison.blockers)}"
    verdicts = comparison.gated_verdicts()
    worse = {name: None for level in comparison.levels for name, c in level.metrics.items() if c.verdict == "worse"}
    aside = f" Worse, but not gated: {', '.join(worse)}." if worse else ""
    if undecided := sum(verdict not in ("same", "better") for verdict in verdicts):
        return f"Inconclusive: {undecided} of the {len(verdicts)} gated metrics may or may not be worse.{aside}"
    return f"Pass: no regression in {plural(len(verdicts), 'gated metric')}.{aside}"


def _largest_change(comparison: Comparison, name: str) -> str:
    changes = (level.metrics[name] for level in comparison.levels if name in level.metrics)
    largest = max((change.change or 0.0 for change in changes if change.verdict == "worse"), key=abs)
    return f"{name} ({_percent(largest)}{'pt' if name in (FAILURES, SCORE) else '%'})"


def notes(comparison: Comparison) -> list[str]:
    method = (
        f"* is gated. The threshold is {comparison.threshold * 100:g}%. Intervals are at "
        f"{comparison.confidence * 100:.4g}%, so that the gated ones hold together at 95%."
    )
    settings = [
        f"{name} differs: {' against '.join(clip(json.dumps(v, ensure_ascii=False), 100) for v in sides.values())}."
        for name, sides in comparison.settings.items()
    ]
    drift = [_DRIFT] if any(level.basis == "within_run" for level in comparison.levels) else []
    if SCORE in comparison.gated:
        method += " For the score, any drop that the paired test confirms is worse."
    if comparison.gated == [SCORE]:
        method += " To gate speed too, give --metric."
    return [method, *drift, *settings, *(f"Warning: {warning}" for warning in comparison.warnings)]


def as_text(comparison: Comparison) -> str:
    lines = []
    for level in comparison.levels:
        lines += [wrap(title(level)), *grid([HEAD, *rows(comparison, level)], left=(0, 5))]
        lines += [*(wrap(note, "  ", "") for note in level_notes(level)), ""]
    return "\n".join([*lines, *(wrap(note, "  ", "") for note in notes(comparison)), "", wrap(conclusion(comparison))])


def _plain(text: str) -> str:
    """Users' text must not become markup, links or mentions."""
    escaped = re.sub(r"[\\`*\[\]|~#$!]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;").replace("@", "@&#8203;")


def as_markdown(comparison: Comparison) -> str:
    lines = [f"**{_plain(conclusion(comparison))}**", ""]
    for level in comparison.levels:
        lines += [f"#### {_plain(title(level))}", "", f"| {' | '.join(HEAD)} |", "|---|--:|--:|--:|--:|---|"]
        for *cells, verdict in rows(comparison, level):
            lines.append(f"| {' | '.join(map(_plain, cells))} | {'**worse**' if verdict == 'worse' else verdict} |")
        lines += ["", *(f"- {_plain(note)}" for note in level_notes(level)), ""]
    return "\n".join([*lines, *(f"{_plain(note)}\n" for note in notes(comparison))]).rstrip()
