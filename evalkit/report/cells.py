"""Numbers and users' text as cells, and cells as aligned columns."""

import math
import time
from collections.abc import Mapping, Sequence

from rich.cells import cell_len, set_cell_size

from ..analysis.run import Run, Statistics
from . import terminal

Cells = dict[tuple[str, str], str]  # a row of a table, by the two lines of each column's heading


def number(value: float | None, scale: float = 1.0) -> str:
    """Return a value with at least three significant digits, or a dash for what was not measured."""
    if value is None:
        return "-"
    value *= scale
    decimals = next(d for d, least in ((0, 999.5), (1, 9.995), (2, 0.1), (3, 0)) if abs(value) >= least)
    return f"{value:,.{decimals if value else 0}f}"


def milliseconds(values: Statistics | None, stat: str = "p50") -> str:
    """Return one statistic of a time, in milliseconds."""
    return number(getattr(values, stat, None), 1e3)


def count(value: float | None) -> str:
    """Return a value without decimals if it is whole."""
    return f"{value:,.0f}" if value is not None and value % 1 == 0 else number(value)


def percent(fraction: float | None) -> str:
    """Return a fraction in percent, without the sign. Only all rounds to 100, and only none to 0."""
    if fraction is None:
        return "-"
    return f"{min(max(fraction, 0.001), 0.999) * 100 if 1e-9 < fraction < 1 - 1e-9 else fraction * 100:.1f}"


def clock(seconds: float) -> str:
    """Return a length of time, such as 0:07 or 1:02:03."""
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes >= 60 else f"{minutes}:{rest:02}"


def date_and_time(moment: float) -> str:
    """Return a Unix time as the local date and time, to the minute."""
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(moment))


def clip(text: str | None, width: int) -> str:
    """Return a user's text on one line of at most `width` columns."""
    text = terminal.one_line(text or "-")
    return text if cell_len(text) <= width else set_cell_size(text, width - 2).rstrip() + ".."


def keep_end(text: str, width: int) -> str:
    """Return a user's text as `clip` does, but keep its end, where paths and adapters differ."""
    return clip(text if len(text) <= width else f"..{text[2 - width :]}", width)


def aligned(rows: Sequence[Sequence[str]], left: Sequence[int] = (0,)) -> list[str]:
    """Return rows as lines: the columns in `left` to the left, and the rest, which are numbers, to the right."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    gap = "  " if sum(widths) + 2 * (len(widths) - 1) <= 80 else " "

    def pad(index: int, cell: str) -> str:
        space = " " * (widths[index] - cell_len(cell))
        return cell + space if index in left else space + cell

    return [gap.join(pad(index, cell) for index, cell in enumerate(row)).rstrip() for row in rows]


def table_of(rows: Sequence[Mapping[tuple[str, str], str]]) -> list[list[str]]:
    """Return a table of rows with their headings, and without the columns in which nothing was measured."""
    lines = [*zip(*rows[0], strict=True), *(row.values() for row in rows)]
    columns = [column for column in zip(*lines, strict=True) if set(column[2:]) != {"-"}]
    return [list(line) for line in zip(*columns, strict=True)]


def load_cell(concurrency: int | None, rate: float | None, unit: str = "", *, is_staged: bool = False) -> str:
    """Return a load in a few characters."""
    if rate is None:
        return str(concurrency or "-")
    text = "stages" if is_staged else f"{rate:g}{unit}"
    return f"{text}<={concurrency}" if concurrency else text


def short_unit(run: Run) -> str:
    """Return the unit of a run's request rate, in a few characters."""
    return "conv/s" if run.rate_unit == "conversations" else "req/s"


def shown_throughput(run: Run) -> float:
    """Return the throughput that tables and charts show of a run, in its `throughput_unit`."""
    return run.throughput.inputs or run.throughput.output_tokens or 0.0


def throughput_unit(run: Run) -> str:
    """Return the unit of a run's throughput."""
    return "output tokens/s" if run.generates else "inputs/s"


def about(seconds: float) -> str:
    """Return a time that is only an estimate, in round numbers."""
    return f"{math.ceil(seconds)} s" if seconds < 120 else f"{round(seconds / 60)} minutes"


def plural(amount: int, noun: str) -> str:
    """Return an amount with its noun."""
    return f"1 {noun}" if amount == 1 else f"{amount:,} {noun}s"


def listed(parts: Sequence[str]) -> str:
    """Return some words as in `a, b and c`."""
    return f"{', '.join(parts[:-1])} and {parts[-1]}" if len(parts) > 1 else parts[0]


def kl_text(kl: float) -> str:
    """Return a KL divergence with two digits. Anything under 0.0001 is only rounding."""
    return f"{kl:.2g}" if kl >= 1e-4 or not kl else "<0.0001"


def tags_text(tags: dict[str, str]) -> str:
    """Return tags as `--tag` takes them."""
    return " ".join(f"{key}={value}" for key, value in tags.items())
