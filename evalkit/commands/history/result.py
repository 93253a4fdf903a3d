"""The result of `history`: its lasting changes first, and then a table and a small chart for each load."""

from typing import Any

from ...analysis.comparison.gate import FAILURES, PERPLEXITY, SCORE
from ...analysis.comparison.judgement import change_text
from ...analysis.comparison.shifts import LASTING, History, Series, Shift
from ...analysis.grouping import grouped
from ...analysis.load_names import id_list
from ...analysis.metrics import metric_of
from ...report import perplexity
from ...report.cells import clip, date_and_time, number, plural, tags_text
from ...report.presentation import Chart, Grid, Linked, Presentation, Prose, Section
from ...results.runs import Runs

_MOST_ROWS, _CHART_WIDTH = 30, 50
_BARS = "▁▂▃▄▅▆▇█"
_LEAST_RANGE = 0.2  # of a chart, as a fraction of its highest value; or noise would look like change


class HistoryResult(Runs):
    """A history. It gives no verdict."""

    def __init__(self, history: History) -> None:
        super().__init__()
        self.history = history

    def to_dict(self) -> dict[str, Any]:
        return self.history.to_dict()

    def presentation(self, *, all_percentiles: bool = False) -> Presentation:
        return Presentation(self.judgement, history_sections(self.history, _MOST_ROWS))


def history_sections(history: History, most_rows: int | None = None) -> list[Section]:
    """Return the findings, and each load's chart and table. With `most_rows`, the charts are also drawn in text."""
    sections = [Section("", list(map(Prose, findings(history))))]
    for series in history.series:
        chart = Chart("history", series, "A point is one command. A dashed line is where a lasting change began.")
        rows, earlier = _rows(series, most_rows), len(series.points) - (most_rows or len(series.points))
        note = [Prose(f"{earlier:,} earlier ones are in --json and --output.")] if earlier > 0 else []
        sections.append(Section(f"{history.name}, {series.load}", [chart, Grid(rows, 2, (1, len(rows[0]) - 1)), *note]))
        if most_rows and series.metrics:
            sparklines = [[name, _sparkline(series, name)] for name in series.metrics]
            sections.append(Section("", [Grid(sparklines, 0, (0, 1))]))
    return sections


def _value(metric: str, value: float | None) -> str:
    return perplexity.text(value) if metric == PERPLEXITY else number(value, metric_of(metric).scale)


def _amount(shift: Shift) -> str:
    change, unit = change_text(shift.metric, shift.change), metric_of(shift.metric).unit_alone
    values = f"{_value(shift.metric, shift.before)} to {_value(shift.metric, shift.after)} {unit}".strip()
    return f"{shift.metric} {change} ({values}, {shift.verdict})"


def findings(history: History) -> list[str]:
    """Return a sentence for each lasting change, or on why none shows."""
    sentences = []
    for series in history.series:
        for run, shifts in grouped(series.changes, lambda shift: shift.run).items():
            about = ", ".join(filter(None, [date_and_time(shifts[0].started_at), tags_text(shifts[0].tags)]))
            amounts = ", ".join(map(_amount, shifts))
            sentences.append(
                f"A lasting change began with run {run} ({about}), at {series.load}: {amounts}. {shifts[0].note or ''}"
            )
    longest = max(len(series.points) for series in history.series)
    if longest < 2 * LASTING:
        sentences.append(
            f"A lasting change takes {LASTING} commands on each side to show, and there are {longest} in all."
        )
    elif not sentences:
        sentences.append(f"No lasting change in {plural(longest, 'command')}. One shows once {LASTING} have had it.")
    if history.left_out:
        sentences.append(f"Left out, as unfinished or wholly failed: run {id_list(history.left_out)}.")
    return [sentence.strip() for sentence in sentences]


def _rows(series: Series, most: int | None) -> list[list[str]]:
    short = {FAILURES: "failed.", SCORE: "score.", PERPLEXITY: "perplexity.", "throughput.output_tokens": "output.tok"}
    names = [short.get(metric, metric).partition(".") for metric in series.metrics]
    units = [metric_of(metric).unit_alone for metric in series.metrics]
    rows = [["Run", "Started", *(name for name, _, _ in names), "Tags"]]
    stats = (f"{stat} {unit}".strip().replace(" /", "/") for (_, _, stat), unit in zip(names, units, strict=True))
    rows.append(["", "", *stats, ""])
    began = {shift.run for shift in series.changes}
    for point in series.points[-(most or len(series.points)) :]:
        values = [_value(metric, point.values[metric]) for metric in series.metrics]
        run = Linked(f"{'> ' if point.runs[0] in began else ''}{point.runs[0]}", point.runs[0])
        rows.append([run, date_and_time(point.started_at)[5:], *values, clip(tags_text(point.tags), 60)])
    return rows


def _sparkline(series: Series, metric: str) -> str:
    values = [point.values[metric] for point in series.points[-_CHART_WIDTH:]]
    known = [value for value in values if value is not None]
    low, high = min(known, default=0.0), max(known, default=0.0)
    span = max(high - low, _LEAST_RANGE * high) or 1.0
    return "".join(" " if value is None else _BARS[round((value - low) / span * (len(_BARS) - 1))] for value in values)
