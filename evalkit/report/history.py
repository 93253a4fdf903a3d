"""A history as text: its lasting changes first, and then a table and a small chart for each load."""

import time

from ..analysis.comparison.gate import FAILURES, SCORE
from ..analysis.comparison.judgement import change_text
from ..analysis.comparison.shifts import LASTING, History, Series, Shift
from ..analysis.metrics import metric_of
from .cells import clip, grid, number, plural, tags_text
from .terminal import wrap

_MOST_ROWS, _CHART_WIDTH = 30, 50
_BARS = "▁▂▃▄▅▆▇█"
_LEAST_RANGE = 0.2  # of a chart, as a fraction of its highest value; or noise would look like change


def unit_of(metric: str) -> tuple[float, str]:
    """The factor to the value that is shown, and its unit."""
    return metric_of(metric).scale, metric_of(metric).shown_unit or "/s"


def _when(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(moment))


def _amount(shift: Shift) -> str:
    scale, unit = unit_of(shift.metric)
    change = change_text(shift.metric, shift.change)
    levels = f"{number(shift.before, scale)} to {number(shift.after, scale)} {unit}"
    return f"{shift.metric} {change} ({levels}, {shift.verdict})"


def findings(history: History) -> list[str]:
    found = []
    for series in history.series:
        for run in dict.fromkeys(shift.run for shift in series.changes):
            shifts = [shift for shift in series.changes if shift.run == run]
            about = ", ".join(filter(None, [_when(shifts[0].started_at), tags_text(shifts[0].tags)]))
            amounts = ", ".join(map(_amount, shifts))
            found.append(
                f"A lasting change began with run {run} ({about}), at {series.load}: {amounts}. {shifts[0].note or ''}"
            )
    longest = max(len(series.points) for series in history.series)
    if longest < 2 * LASTING:
        found.append(f"A lasting change takes {LASTING} commands on each side to show, and there are {longest} in all.")
    found = found or [f"No lasting change in {plural(longest, 'command')}. One shows once {LASTING} have had it."]
    if history.left_out:
        found.append(f"Left out, as unfinished or wholly failed: run {', '.join(map(str, history.left_out))}.")
    return [sentence.strip() for sentence in found]


def rows(series: Series, most: int | None = None) -> list[list[str]]:
    """With two rows of heading."""
    short = {FAILURES: "failed.", SCORE: "score.", "throughput.output_tokens": "output.tok"}
    names = [short.get(metric, metric).partition(".") for metric in series.metrics]
    units = [unit_of(metric) for metric in series.metrics]
    found = [["Run", "Started", *(name for name, _, _ in names), "Tags"]]
    stats = (f"{stat} {unit}".strip().replace(" /", "/") for (_, _, stat), (_, unit) in zip(names, units, strict=True))
    found.append(["", "", *stats, ""])
    began = {shift.run for shift in series.changes}
    for point in series.points[-(most or len(series.points)) :]:
        values = [number(point.values[m], scale) for m, (scale, _) in zip(series.metrics, units, strict=True)]
        run = f"{'> ' if point.runs[0] in began else ''}{point.runs[0]}"
        found.append([run, _when(point.started_at)[5:], *values, clip(tags_text(point.tags), 60)])
    return found


def _sparkline(series: Series, metric: str) -> str:
    values = [point.values[metric] for point in series.points[-_CHART_WIDTH:]]
    known = [value for value in values if value is not None]
    low, high = min(known, default=0.0), max(known, default=0.0)
    span = max(high - low, _LEAST_RANGE * high) or 1.0
    return "".join(" " if value is None else _BARS[round((value - low) / span * (len(_BARS) - 1))] for value in values)


def as_text(history: History) -> str:
    lines = [wrap(sentence, "  ", "") for sentence in findings(history)]
    for series in history.series:
        table = rows(series, _MOST_ROWS)
        lines += ["", wrap(f"{history.name}, {series.load}"), *grid(table, left=(1, len(table[0]) - 1))]
        if len(series.points) > _MOST_ROWS:
            lines.append(f"{len(series.points) - _MOST_ROWS:,} earlier ones are in --json and --output.")
        lines += ["", *grid([[metric, _sparkline(series, metric)] for metric in series.metrics], left=(0, 1))]
    return "\n".join(lines)
