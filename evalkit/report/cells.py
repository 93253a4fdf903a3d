"""Numbers and users' text as cells, and cells as aligned columns."""

import math
import unicodedata
from collections.abc import Mapping, Sequence

from ..analysis.run import Run, Statistics
from . import terminal


def number(value: float | None, scale: float = 1.0) -> str:
    """At least three significant figures, and a dash for what was not measured."""
    if value is None:
        return "-"
    value *= scale
    decimals = next(d for d, least in ((0, 999.5), (1, 9.995), (2, 0.1), (3, 0)) if abs(value) >= least)
    return f"{value:,.{decimals if value else 0}f}"


def milliseconds(values: Statistics | None, stat: str = "p50") -> str:
    return number(getattr(values, stat, None), 1e3)


def count(value: float | None) -> str:
    return f"{value:,.0f}" if value is not None and value % 1 == 0 else number(value)


def percent(fraction: float | None) -> str:
    """A fraction in percent, without the % sign. It rounds to 100 only if it is all, and to 0 only if it is none."""
    if fraction is None:
        return "-"
    return f"{min(max(fraction, 0.001), 0.999) * 100 if 1e-9 < fraction < 1 - 1e-9 else fraction * 100:.1f}"


def clock(seconds: float) -> str:
    """A length of time, such as 0:07 or 1:02:03."""
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes >= 60 else f"{minutes}:{rest:02}"


def _width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in text)


def clip(text: str | None, width: int) -> str:
    text = terminal.one_line(text or "-")
    if _width(text) <= width:
        return text
    text = text[:width]
    while _width(text) > width - 2:
        text = text[:-1]
    return text + ".."


def grid(rows: Sequence[Sequence[str]], left: Sequence[int] = (0,)) -> list[str]:
    """Aligned columns: those in `left` to the left, and the rest, which are numbers, to the right."""
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    gap = "  " if sum(widths) + 2 * (len(widths) - 1) <= 80 else " "

    def pad(index: int, cell: str) -> str:
        space = " " * (widths[index] - _width(cell))
        return cell + space if index in left else space + cell

    return [gap.join(pad(index, cell) for index, cell in enumerate(row)).rstrip() for row in rows]


def without_blanks(rows: list[list[str]]) -> list[list[str]]:
    """A table with two rows of heading, without the columns in which nothing was measured."""
    columns = [column for column in zip(*rows, strict=True) if set(column[2:]) != {"-"}]
    return [list(row) for row in zip(*columns, strict=True)]


def table_of(rows: Sequence[Mapping[tuple[str, str], str]]) -> list[list[str]]:
    """From rows whose keys are the two lines of each column's heading."""
    return without_blanks([*map(list, zip(*rows[0], strict=True)), *(list(row.values()) for row in rows)])


def load_cell(concurrency: int | None, rate: float | None, unit: str = "") -> str:
    if rate is None:
        return str(concurrency or "-")
    return f"{rate:g}{unit}<={concurrency}" if concurrency else f"{rate:g}{unit}"


def work(run: Run) -> float:
    return run.throughput.inputs or run.throughput.output_tokens or 0.0


def work_unit(run: Run) -> str:
    return "output tokens/s" if run.generates else "inputs/s"


def about(seconds: float) -> str:
    """Return a time that is only an estimate, in round figures."""
    return f"{math.ceil(seconds)} s" if seconds < 120 else f"{round(seconds / 60)} minutes"


def plural(amount: int, noun: str) -> str:
    return f"1 {noun}" if amount == 1 else f"{amount:,} {noun}s"


def tags_text(tags: dict[str, str]) -> str:
    return " ".join(f"{key}={value}" for key, value in tags.items())
