"""What every page shares: reading its address, turning pages, and the heading of a run."""

import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from multidict import MultiMapping

from ....analysis.run import Run
from ....errors import EvalkitError
from ....report.overview import load_or_purpose
from ....report.presentation import Linked
from ....results.selection import Selection
from ....store.rows import FIDELITY
from ..site import Database, Site


class Page(NamedTuple):
    """A template with its values; or without a template, the values as JSON."""

    template: str | None
    title: str
    values: dict[str, Any]
    link: Callable[[str], str | None] = lambda _: None  # gives the address that a table's cell leads to
    is_live: bool = False  # it may change while it is open
    is_partial: bool = False  # asking again, patiently, gives more


class Pager(NamedTuple):
    """One page of a long list."""

    number: int
    pages: int
    size: int

    @property
    def places(self) -> slice:
        return slice((self.number - 1) * self.size, self.number * self.size)


@dataclass(frozen=True)
class Asked:
    """What a browser asked for."""

    site: Site
    parts: Mapping[str, str]
    query: MultiMapping[str]
    path: str
    is_patient: bool  # the page is open already, so its slow parts may take their time

    def here(self, **changes: object) -> str:
        """Return this page's address with some changes. Any change leads back to a list's first page."""
        query = {name: self.query.getall(name) for name in self.query if not (changes and name == "page")}
        return self.site.url(self.path.split("/", 2)[2], **query | changes)

    def text(self, name: str) -> str:
        return self.query.get(name, "").strip()

    def choice(self, name: str, choices: Collection[str], default: str = "") -> str:
        if (text := self.text(name)) and text not in choices:
            raise EvalkitError(f"In this address, {name} must be one of {', '.join(filter(None, choices))}.")
        return text or default

    def number(self, name: str) -> float | None:
        if (text := self.text(name)) and not re.fullmatch(r"-?[0-9]{1,12}(\.[0-9]*)?", text):
            raise EvalkitError(f"In this address, {name} must be a number.")
        return float(text) if text else None

    def seconds(self, span: float) -> tuple[float, float] | None:
        """Return the part of a run that the address names, within its `span`."""
        begin, end = self.number("from"), self.number("to")
        if begin is None and end is None:
            return None
        begin, end = max(0.0, begin or 0.0), span if end is None else min(end, span)
        if begin >= end:
            raise EvalkitError(f"The run has no such stretch of time. It lasts from 0 to {span:.6g} s.")
        return begin, end

    def pager(self, count: int, size: int) -> Pager:
        pages = max(1, math.ceil(count / size))
        return Pager(min(max(1, int(self.number("page") or 1)), pages), pages, size)

    @property
    def slos(self) -> list[str]:
        """The limits that were typed, with any spaces, commas or quotes."""
        text = re.sub(r"\s*(<=?|≤)\s*", "<=", re.sub(r"[\"',;]|--slo", " ", self.text("slo")))
        return re.sub(r"(?<=[0-9])\s+(?=m?s\b)", "", text).split()


class Heading(NamedTuple):
    """The top of a page about some runs. One run has tabs."""

    name: str
    details: str
    above: list[tuple[str, str]]  # the pages that lead to it, each with its address
    tabs: list[tuple[str, str]] = []
    is_running: bool = False


@dataclass(frozen=True)
class Opened:
    """The runs that an address names, under any SLO that it has."""

    asked: Asked
    database: Database
    selection: Selection

    @classmethod
    def of(cls, asked: Asked, reference: str | None = None, *, is_one: bool = True) -> "Opened":
        """Return the runs in the address's path, or those of another `reference`."""
        database, selection = asked.site.select(reference or asked.parts["run"])
        if is_one and len(selection.rows) > 1:
            raise EvalkitError(f"{selection.label} has several runs. Choose one from its page.")
        return cls(asked, database, selection)

    def judged(self) -> "Opened":
        """Return it under the address's SLO, with its summaries."""
        return replace(self, selection=self.database.summarized(self.selection.judged_by(self.asked.slos)))

    @property
    def run_id(self) -> int:
        return self.selection.ids[0]

    @property
    def is_live(self) -> bool:
        return self.selection.invocation.verdict is None or any(row.status == "running" for row in self.selection.rows)

    def url(self, tab: str = "", run_id: int | None = None, **query: object) -> str:
        """Return the address of one of its run's pages, or of another run's, under the same SLO."""
        path = f"runs/{self.database.reference(run_id or self.run_id)}/{tab}".rstrip("/")
        return self.asked.site.url(path, **{"slo": self.asked.text("slo")} | query)

    def image_urls(self, hashes: Sequence[str]) -> list[str]:
        """Return the address of each of these images that its run has stored."""
        stored = self.database.store.stored_images(self.run_id, hashes) if hashes else ()
        return [self.url(f"images/{digest}") for digest in hashes if digest in stored]

    def link(self, cell: str) -> str | None:
        """Return the address that a table's cell leads to."""
        if not (isinstance(cell, Linked) and cell.run):
            return None
        if cell.request is not None:
            return self.url(f"requests/{cell.request}", cell.run)
        return self.url("requests", cell.run, at=cell.statistic) if cell.statistic else self.url("", cell.run)

    def heading(self, run: Run | None, details: str = "") -> Heading:
        """Return the top of its pages. `run` is its summary, if it is one run."""
        site, selection, first = self.asked.site, self.selection, self.selection.rows[0]
        above = [("Runs", site.url("", db=self.database.place or None))]
        is_running = any(row.status == "running" for row in selection.rows)
        if run is None:
            return Heading(selection.label, details, above, [], is_running)
        if not selection.is_whole:
            slo = self.asked.text("slo") if selection.invocation.command in ("perf", "eval", "import") else None
            command = site.url(f"runs/{self.database.reference(first.id, of_command=True)}", slo=slo)
            above.append((first.name or "Its command", command))
        tabs = {"Result": "", "Over time": "time", "Requests": "requests"}
        tabs |= {"Samples": "samples"} if run.kind in ("eval", FIDELITY) else {}
        name = f"{run.name}, run {run.id}" if run.name else f"Run {run.id}"
        details = ", ".join(filter(None, [run.model, run.dataset, load_or_purpose(run)]))
        return Heading(name, details, above, [(title, self.url(tab)) for title, tab in tabs.items()], is_running)

    def page(self, template: str, tab: str, run: Run, **values: Any) -> Page:
        """Return one of its run's pages."""
        heading = self.heading(run)
        values |= {"heading": heading, "tab": tab, "run": run, "opened": self}
        return Page(template, f"{tab}: {heading.name}", values, self.link, heading.is_running)
