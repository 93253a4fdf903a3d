"""Renders a presentation as HTML: one file, with no script and nothing to fetch."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import jinja2
from markupsafe import Markup

from . import charts
from .presentation import ALARMS, Chart, Presentation
from .terminal import harmless

_FITTED = ("accuracy", "over_time", "pareto", "sweep")  # the charts that can also be drawn for a phone


def as_page(title: str, subtitles: Sequence[str], shown: Presentation, remarks: Sequence[str] = ()) -> str:
    """Return the page of a presentation. `remarks` are sentences to list below its key numbers."""
    jinja = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: harmless(value) if type(value) is str else value,
    )
    helpers = {"kind": lambda block: type(block).__name__, "drawings": _drawings, "alarms": ALARMS}
    return jinja.get_template("page.html").render(
        helpers, title=title, subtitles=subtitles, shown=shown, remarks=remarks
    )


def _drawings(chart: Chart) -> dict[str, Markup]:
    """Return a chart's SVG for each width of screen, by its CSS class."""
    draw = partial(getattr(charts, chart.name), chart.subject)
    figures = {"broad": draw(), "narrow": draw(narrow=True)} if chart.name in _FITTED else {"wide": draw()}
    return {width: Markup(charts.as_svg(figure)) for width, figure in figures.items()}
