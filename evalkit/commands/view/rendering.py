"""Turns the viewer's pages, and their errors, into responses."""

import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
from aiohttp import web
from markupsafe import Markup

from ...errors import EvalkitError
from ...report import cells
from ...report.page import drawings, templates
from ...report.presentation import Chart
from ...report.terminal import harmless
from .pages.base import Asked, Page
from .site import Site


class Renderer:
    """Renders pages. A result's charts take longer than all the rest, so a page is first sent without them."""

    def __init__(self, site: Site) -> None:
        self._site, redactor = site, site.terminal.redactor
        self._templates = templates(Path(__file__).with_name("templates"), clean=lambda t: harmless(redactor.text(t)))
        self._templates.globals |= {"site": site, "url": site.url}
        self._templates.filters |= {name: getattr(cells, name) for name in ("clip", "number", "percent", "plural")}
        self._templates.filters |= {"when": cells.date_and_time, "as_typed": _as_typed, "as_json": _as_json}
        self._undrawn: tuple[str, str, Page] | None = None  # the last page that lacked charts, by address and version

    def response(self, make: Callable[[Asked], Page], asked: Asked) -> web.Response:
        """Return the response with a page, or with why it cannot be made."""
        try:
            version, kept, self._undrawn = self._site.version(), self._undrawn, None
            page = kept[2] if kept and kept[:2] == (asked.here(), version) else make(asked)
            if page.template is None:
                return web.Response(text=_as_json(page.values), content_type="application/json")
            return self._html(page, asked, version)
        except EvalkitError as error:
            return self._html(Page("error.html", "Not shown", {"message": str(error)}), asked, status=404)
        except Exception as error:
            self._site.terminal.message(self._site.terminal.redactor.error(traceback.format_exc()))
            message = f"Unexpected {type(error).__name__}: {error}. The terminal of `evalkit view` shows where."
            return self._html(Page("error.html", "Not shown", {"message": message}), asked, status=500)

    def loading(self, asked: Asked) -> web.Response:
        """Return the page that stands in for one that is still being made."""
        return self._html(Page("loading.html", "Reading", {}), asked)

    def _html(self, page: Page, asked: Asked, version: str = "", status: int = 200) -> web.Response:
        undrawn: list[Chart] = []

        def draw(chart: Chart) -> dict[str, Markup]:
            if asked.is_patient:
                return drawings(chart)
            undrawn.append(chart)
            return {"undrawn": Markup("Drawing the chart…")}

        assert page.template
        context = {"page": page, "asked": asked, "link": page.link, "drawings": draw, "undrawn": undrawn}
        html = self._templates.get_template(page.template).render(page.values | context, version=version)
        if undrawn:
            self._undrawn = (asked.here(), version, page)
        return web.Response(text=html, status=status, content_type="text/html")


def _as_typed(text: str) -> str:
    """Return a prompt or a reply with its tabs and line ends as a reader expects them."""
    return text.replace("\r\n", "\n").expandtabs(4)


def _as_json(value: Any) -> str:
    return msgspec.json.encode(value, enc_hook=lambda numbers: numbers.tolist()).decode()
