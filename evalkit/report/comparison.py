"""A comparison in words and cells, for the console, Markdown and the HTML page alike."""

import json
import re

from ..analysis.comparison.changes import Change, Comparison, LevelChanges
from ..analysis.comparison.gate import DRIFT, SCORE
from ..analysis.comparison.judgement import change_text, checks, signed_percent
from ..analysis.metrics import metric_of
from . import scores
from .cells import clip, grid, number, plural
from .terminal import wrap

HEAD = ["Metric", "Baseline", "Candidate", "Change", "Interval", "Verdict"]
_STAR = "* is gated. "
_DRIFT = (
    f"Runs at different times can differ by {DRIFT - 1:.0%} through drift or a restart, so only a larger change fails. "
    "`evalkit ab` can tell a smaller one."
)
_PAIRED = "Intervals come from the change in each pair of blocks, so drift between blocks cancels."


def title(level: LevelChanges) -> str:
    runs = (", ".join(map(str, ids)) for ids in (level.baseline_runs, level.candidate_runs))
    lengths = f", {level.input_tokens} tokens in and {level.output_tokens} out" if level.input_tokens else ""
    return f"{level.name}{lengths}: run {next(runs)} against {next(runs)}"


def _cells(name: str, change: Change, gated: bool, passes: bool) -> list[str]:
    metric = metric_of(name)
    label = f"{name} {metric.shown_unit}".strip()
    interval = "-"
    if change.low is not None and change.high is not None:
        interval = f"{signed_percent(change.low)}..{signed_percent(change.high)}"
    return [
        f"{label}*" if gated else label,
        number(change.baseline, metric.scale),
        number(change.candidate, metric.scale),
        "-" if change.change is None else change_text(name, change.change),
        interval,
        # It may be the same or better, or it is a tail, and the gate does not need to know more.
        "passes" if passes and change.verdict == "inconclusive" else change.verdict or "-",
    ]


def rows(comparison: Comparison, level: LevelChanges, gated: bool | None = None) -> list[list[str]]:
    """Of all metrics, or of those that are `gated` or not."""
    chosen = {name: own for name, own in level.metrics.items() if gated in (None, name in comparison.gated)}
    passing = {check.name for check in checks(comparison) if check.level is level and check.verdict == "pass"}
    return [_cells(name, change, name in comparison.gated, name in passing) for name, change in chosen.items()]


def level_notes(level: LevelChanges) -> list[str]:
    """Without what would settle each metric, since the verdict says what would settle the gate."""
    by_note: dict[str, list[str]] = {}
    for name, change in level.metrics.items():
        if change.note and change.verdict != "inconclusive":
            by_note.setdefault(change.note, []).append(name)
    paired = [f"{SCORE}: {scores.flips(level.accuracy)}."] if level.accuracy else []
    return [*paired, *(f"{', '.join(names)}: {note}." for note, names in by_note.items())]


def notes(comparison: Comparison) -> list[str]:
    confidence = f"{comparison.confidence * 100:.4g}%"
    why = "" if confidence == "95%" else ", so that the gated ones hold together at 95%"
    method = f"{_STAR}The threshold is {comparison.threshold * 100:g}%. Intervals are at {confidence}{why}."
    settings = [
        f"{name} differs: {' against '.join(clip(json.dumps(v, ensure_ascii=False), 100) for v in sides.values())}."
        for name, sides in comparison.settings.items()
    ]
    drift = dict.fromkeys(
        _PAIRED if level.basis == "paired" else _DRIFT
        for level in comparison.levels
        if level.basis == "paired" or not level.covers_drift
    )
    if comparison.tails:
        method += " A tail (p90, p99) passes unless it is shown to be worse, or is far higher."
    if SCORE in comparison.gated:
        method += " For the score, any drop that the paired test confirms is worse."
    if SCORE in comparison.gated and comparison.strict:
        method += f" The gate allows a drop of {comparison.max_drop * 100:g} points."
    if comparison.gated == [SCORE]:
        method += " To gate speed too, give --metric."
    blockers = comparison.blockers if comparison.verdict == "fail" else []  # any other verdict has them in its message
    return [*blockers, method, *drift, *settings, *(f"Warning: {warning}" for warning in comparison.warnings)]


def as_text(comparison: Comparison) -> str:
    lines = [wrap(comparison.message), "", wrap(f"{comparison.baseline} against {comparison.candidate}")]
    for level in comparison.levels:
        lines += [wrap(title(level)), *grid([HEAD, *rows(comparison, level)], left=(0, 5))]
        lines += [*(wrap(note, "  ", "") for note in level_notes(level)), ""]
        for heading, texts in scores.shown_flips(level.accuracy):
            lines += [heading, *(wrap(text, " " * 13, f"  {label:11}") for label, text in texts.items()), ""]
    return "\n".join([*lines, *(wrap(note, "  ", "") for note in notes(comparison))])


def _plain(text: str) -> str:
    """Users' text must not become markup, links or mentions."""
    escaped = re.sub(r"[\\`*\[\]|~#$!]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;").replace("@", "@&#8203;")


def _markdown_table(comparison: Comparison, level: LevelChanges, gated: bool) -> list[str]:
    head = [HEAD[0], _plain(clip(comparison.baseline, 40)), _plain(clip(comparison.candidate, 40)), *HEAD[3:]]
    lines = [_plain(title(level)), "", f"| {' | '.join(head)} |", "|---|--:|--:|--:|--:|---|"]
    for name, *cells, verdict in rows(comparison, level, gated):
        shown = " | ".join(map(_plain, [name.removesuffix("*"), *cells]))
        lines.append(f"| {shown} | {'**worse**' if verdict == 'worse' else verdict} |")
    return [*lines, ""]


def as_markdown(comparison: Comparison) -> str:
    """The verdict and the gated metrics, with the rest folded away."""
    lines, folded = [f"**{_plain(comparison.message)}**", ""], []
    for level in comparison.levels:
        lines += _markdown_table(comparison, level, gated=True)
        folded += _markdown_table(comparison, level, gated=False)
        folded += [f"- {_plain(note)}" for note in level_notes(level)]
        for heading, texts in scores.shown_flips(level.accuracy):
            folded += [f"- {heading}", *(f"  - {label}: {_plain(text)}" for label, text in texts.items())]
        folded.append("")
    folded += [f"{_plain(note.removeprefix(_STAR))}\n" for note in notes(comparison)]
    warned = f", and {plural(len(comparison.warnings), 'warning')}" if comparison.warnings else ""
    return "\n".join([*lines, f"<details><summary>Other metrics{warned}</summary>", "", *folded, "</details>"])
