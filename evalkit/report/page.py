"""Renders a presentation as HTML: one file, with no script and nothing to fetch. The viewer shares its templates."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import jinja2
from markupsafe import Markup

from .presentation import ALARMS, Chart, Presentation
from .terminal import harmless

_FITTED = ("accuracy", "over_time", "pareto", "sweep")  # the charts that can also be drawn for a phone


def templates(*folders: Path, clean: Callable[[str], str] = harmless) -> jinja2.Environment:
    """Return the report's templates and those in some `folders`. They `clean` and escape every text."""
    jinja = jinja2.Environment(
        loader=jinja2.FileSystemLoader([*folders, Path(__file__).parent]),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: clean(value) if isinstance(value, str) and not isinstance(value, Markup) else value,
    )
    jinja.globals |= {"kind": lambda block: type(block).__name__, "alarms": ALARMS}
    return jinja


def as_page(title: str, subtitles: Sequence[str], shown: Presentation, remarks: Sequence[str] = ()) -> str:
    """Return the page of a presentation. `remarks` are sentences to list below its key numbers."""
    page, helpers = templates().get_template("page.html"), {"drawings": drawings, "link": lambda _: None}
    return page.render(helpers, title=title, subtitles=subtitles, shown=shown, remarks=remarks)


def drawings(chart: Chart) -> dict[str, Markup]:
    """Return a chart's SVG for each width of screen, by its CSS class."""
    from . import charts

    draw = partial(getattr(charts, chart.name), chart.subject)
    figures = {"broad": draw(), "narrow": draw(narrow=True)} if chart.name in _FITTED else {"wide": draw()}
    return {width: Markup(charts.as_svg(figure)) for width, figure in figures.items()}
