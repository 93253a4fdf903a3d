"""What a result shows, and its rendering as console text and as Markdown. page.py renders the same as HTML."""

import re
import textwrap
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Self

from ..analysis.run import Run
from ..analysis.slo_result import Search
from ..analysis.verdict import Verdict
from .cells import aligned, plural
from .terminal import harmless, one_line, wrap

ALARMS = ("worse", "FAIL")  # cells that stand out


class Linked(str):
    """A cell that the viewer links to a run, to one of its requests, or to those behind one of its statistics."""

    run: int
    statistic: str | None  # such as ttft.p99
    request: int | None

    def __new__(cls, text: str, run: int, statistic: str | None = None, request: int | None = None) -> Self:
        cell = super().__new__(cls, text)
        cell.run, cell.statistic, cell.request = run, statistic, request
        return cell


class Prose(NamedTuple):
    """A paragraph. A note is less prominent, and verbatim text keeps its lines."""

    text: str
    style: Literal["plain", "note", "verbatim"] = "plain"


class Facts(NamedTuple):
    """Texts, each after its label."""

    pairs: Sequence[tuple[str, str]]


class Grid(NamedTuple):
    """A table. Its columns are numbers, except those in `text_columns`."""

    rows: Sequence[Sequence[str]]
    heading_rows: int = 2
    text_columns: Sequence[int] = (0,)
    best_rows: Sequence[int] = ()


class Chart(NamedTuple):
    """A chart, which only the report and the trackers draw. `name` is that of a function in charts/."""

    name: str
    subject: Any
    caption: str


class Section(NamedTuple):
    """Blocks that belong together. The report and Markdown fold an aside away."""

    title: str
    blocks: Sequence["Block"]
    is_aside: bool = False


Block = Prose | Facts | Grid | Chart | Section


class Curve(NamedTuple):
    """The runs that make one line of a chart of loads."""

    name: str
    runs: Sequence[Run]
    search: Search | None = None
    gpus: int = 1
    rejected: bool = False
    answer: int | None = None  # the run to mark as the best of all
    rounds: Sequence[int] = ()  # the runs of a rematch, whose loads are drawn at their mean


class Presentation(NamedTuple):
    """All that a result shows. Every output opens with the verdict's message."""

    verdict: Verdict
    sections: Sequence[Section]
    warnings: Sequence[str] = ()
    summary: str = ""  # the report's opening, if there is no verdict
    numbers: Sequence[tuple[str, str]] = ()  # the report's key numbers, each with what it is
    deciding_runs: Sequence[int] = ()  # those that the answer rests on
    marked_runs: Sequence[int] = ()  # those that a reader will look at first

    @property
    def charts(self) -> list[Chart]:
        """The charts in its sections."""
        return [block for section in self.sections for block in section.blocks if isinstance(block, Chart)]


def as_text(shown: Presentation) -> str:
    """Render it for a console, 80 columns wide."""
    warnings = "\n".join(wrap(warning, "  ", "Warning: ") for warning in shown.warnings)
    return "\n\n".join(filter(None, [wrap(shown.verdict.message), *map(_text, shown.sections), warnings]))


def _text(block: Block) -> str:
    match block:
        case Prose(text, "verbatim"):
            return textwrap.indent(harmless(text), "  ")
        case Prose(text, _):
            return wrap(text, "  ", "")
        case Facts(pairs) if pairs:
            width = max(len(label) for label, _ in pairs) + 2
            return "\n".join(wrap(text, " " * width, label.ljust(width)) for label, text in pairs)
        case Grid():
            return "\n".join(aligned(block.rows, block.text_columns))
        case Section(title, blocks, _) if lines := list(filter(None, map(_text, blocks))):
            return "\n".join([wrap(title, "  ", ""), *lines] if title else lines)
    return ""


def as_markdown(shown: Presentation) -> str:
    """Render it for a pull request, with the asides and the warnings folded away."""
    parts = [f"**{_escaped(shown.verdict.message)}**"] if shown.verdict.message else []
    parts += [_markdown(section) for section in shown.sections if not section.is_aside]
    folded = [_markdown(section) for section in shown.sections if section.is_aside]
    folded += [f"Warning: {_escaped(warning)}" for warning in shown.warnings]
    if any(folded):
        warned = f", and {plural(len(shown.warnings), 'warning')}" if shown.warnings else ""
        parts += [f"<details><summary>Details{warned}</summary>", *folded, "</details>"]
    return "\n\n".join(filter(None, parts))


def _markdown(block: Block) -> str:
    match block:
        case Prose(text, "verbatim"):
            return textwrap.indent(harmless(text), "    ", lambda _: True)
        case Prose(text, _):
            return _escaped(text)
        case Facts(pairs):
            return "\n".join(f"- {_escaped(label)}: {_escaped(text)}" for label, text in pairs)
        case Grid(rows, heads, text_columns, _):
            heading = [_escaped(" ".join(column)) for column in zip(*rows[:heads], strict=True)] or [""] * len(rows[0])
            rule = ["---" if index in text_columns else "--:" for index in range(len(heading))]
            body = [[f"**{cell}**" if cell in ALARMS else _escaped(cell) for cell in row] for row in rows[heads:]]
            return "\n".join(f"| {' | '.join(row)} |" for row in (heading, rule, *body))
        case Section(title, blocks, _) if parts := list(filter(None, map(_markdown, blocks))):
            return "\n\n".join([_escaped(title), *parts] if title else parts)
    return ""


def _escaped(text: str) -> str:
    """Return text that cannot become markup, links or mentions."""
    escaped = re.sub(r"[\\`*\[\]|~#$!]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", one_line(text))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;").replace("@", "@&#8203;")
