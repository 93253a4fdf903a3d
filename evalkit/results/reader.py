"""Reads a stored run a part at a time: its windows at any scale, lists of its requests, and their causes."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ..analysis.explanation import Subject
from ..analysis.explanation.stretches import GAPS_FOR_A_REQUEST, Stretch
from ..analysis.explanation.waits import Spans, Waits, spans
from ..analysis.listing import MOST_LISTED, OF_A_REQUEST, SENT, ListedRequest, Listing, Query, listing, under_way
from ..analysis.outline import Core, Outline, is_large, outline_of
from ..analysis.rows import TIMING_COLUMNS, Rows
from ..analysis.timeline import Axis, Windows, windows_at
from ..store.store import Store
from .summaries import analysis_version, data_of, summaries_of

MOST_BARS = 2000  # in a view; beyond that, only the slowest requests are drawn
_SLOWEST_BARS = 250  # by each kind of wait
_KEPT_GAPS = 2_500_000  # in the stretches that were used last; more than a small run has
_SAMPLES_BESIDE = 60  # seconds, since a counter's rate needs a sample on each side


class View(NamedTuple):
    """A part of a run, as its charts show it."""

    axis: Axis
    windows: Windows
    drawn: Rows  # the requests that get a bar
    is_whole: bool  # if not, those are only the slowest


class RunReader:
    """A stored run. A small one is held whole. Of a large one, only the rows that a question needs are read."""

    def __init__(self, store: Store, run_id: int) -> None:
        self.store, self._whole = store, None
        if packed := store.outline(run_id, analysis_version()):
            (row,) = store.runs(run_id)
            self.outline: Outline | None = Outline.unpacked(packed)
            self.run, self._config, self._stalls = summaries_of(store, [row])[0], row.config or {}, store.stalls(run_id)
        else:
            data = data_of(store, run_id)
            self.run, self._config, self._stalls = data.run, dict(data.config), list(data.stalls)
            self.outline = outline_of(data)
            self._whole = None if self.outline and is_large(data.rows) else data.rows
        self._stretches: dict[Core, Stretch] = {}
        self._listings: dict[str, Listing] = {}

    def rows(self, seqs: Sequence[int], replica: int | None = None) -> Rows:
        """Return some requests in the order of sending. With a `replica`, other replicas' may be left out."""
        if self._whole is not None:
            return self._whole.where(np.isin(self._whole["seq"], seqs))
        assert self.outline
        collect = partial(Rows.of_some, is_played_back=self.outline.is_played_back)
        return self.store.some_requests(self.run.id, sorted(seqs), replica, TIMING_COLUMNS, collect)

    def during(self, begin: float, end: float) -> Rows:
        """Return the requests that were under way, or waiting to be sent, between two Unix times."""
        rows = self.rows(self.outline.seqs(begin, end) if self.outline else [])
        return rows.where(under_way(rows, begin, end, from_due=True))

    def listing(self, query: Query) -> Listing:
        """Return the requests that fit a query."""
        if self._whole is not None:
            return listing(self._whole, query)
        assert self.outline
        if query.only == "succeeded" and not query.during and query.by != SENT:
            slowest = listing(self.rows(self.outline.slowest[query.by]), query)
            total = self.run.requests.ok if query.least is None else None
            return slowest if len(slowest.seqs) < MOST_LISTED else slowest._replace(total=total)
        if (key := repr(query)) not in self._listings:
            self._stretches.clear()  # to make room
            rows = self.during(*query.during) if query.during else data_of(self.store, self.run.id).rows
            self._listings = {key: listing(rows, query)}  # for its further pages
        return self._listings[key]

    def listed(
        self, query: Query, page: slice, chosen: Listing | None = None, *, with_causes: bool = True
    ) -> list[ListedRequest]:
        """Return some of the requests that fit a query, or that were `chosen` by it."""
        seqs, values, _ = chosen or self.listing(query)
        rows = self.rows(seqs[page])
        waits, origin = self.waits(rows) if with_causes else {}, self.outline.axis.origin if self.outline else 0.0
        names = ("seq", "start_time", "status", "error_kind", "http_status", "warmup", "replica", "traffic_class")
        columns = {name: [None if v != v else v for v in rows[name].tolist()] for name in (*names, *OF_A_REQUEST)}
        listed = []
        for seq, value in zip(seqs[page], values[page], strict=True):
            row = {name: column[columns["seq"].index(seq)] for name, column in columns.items()}
            metrics = {name: row[name] for name in OF_A_REQUEST}
            request = ListedRequest(
                run=self.run.id,
                seq=seq,
                sent=None if row["start_time"] is None else row["start_time"] - origin,
                status=str(row["status"]),
                error_kind=row["error_kind"],
                http_status=row["http_status"] and int(row["http_status"]),
                warmup=bool(row["warmup"]),
                replica=int(row["replica"] or 0) if self.run.replicas > 1 else None,
                traffic_class=row["traffic_class"],
                value=None if value != value or query.by == SENT else value,
                metrics=metrics | ({"max_itl": value} if query.during and query.by == "max_itl" else {}),
                causes=waits[seq].fractions(query.by, value, with_delay=query.counts_delay) if seq in waits else {},
            )
            listed.append(request)
        return listed

    def _stretch(self, core: Core) -> Stretch:
        """Return a stretch, and forget those that were used longest ago if they take too much room."""
        kept = self._stretches
        kept[core] = kept.pop(core) if core in kept else self._read_stretch(core)
        while (
            len(kept) > 1
            and sum(len(one.streams.gaps) + GAPS_FOR_A_REQUEST * len(one.streams) for one in kept.values()) > _KEPT_GAPS
        ):
            del kept[next(iter(kept))]
        return kept[core]

    def is_at_hand(self, rows: Rows) -> bool:
        """Return whether the causes of some requests can be told at once, without reading those around them."""
        return self._whole is not None or all(core in self._stretches for core in self._cores(rows))

    def _read_stretch(self, core: Core) -> Stretch:
        assert self.outline
        rows = self.rows(self.outline.seqs(core.begin, core.end), core.replica)
        served = (np.nan_to_num(rows["replica"]) == core.replica) & ~np.isnan(rows["start_time"])
        places = np.flatnonzero(served & (core.first <= rows["seq"]) & (rows["seq"] <= core.last))
        return Stretch(Subject(self.run, rows, self._config, self._stalls), self.outline.server, served, places)

    def _cores(self, rows: Rows) -> list[Core]:
        seq, replicas = rows["seq"], np.nan_to_num(rows["replica"])
        cores = self.outline.cores if self.outline and self.run.explanation else []
        return [c for c in cores if ((c.first <= seq) & (seq <= c.last) & (replicas == c.replica)).any()]

    def waits(self, rows: Rows) -> dict[int, Waits]:
        """Return the waits of some requests by `seq`. They are divided as in the run's explanation."""
        waits: dict[int, Waits] = {}
        for stretch in map(self._stretch, self._cores(rows)):
            seqs = np.intersect1d(stretch.streams.rows["seq"][stretch.core], rows["seq"]).astype(int).tolist()
            waits |= {seq: of_one for seq in seqs if (of_one := Waits.of(stretch, seq))}
        return waits

    def spans(self, rows: Rows) -> Spans | None:
        """Return the parts of some requests with their causes, or None if the run has no explanation."""
        return spans(map(self._stretch, self._cores(rows.ok)), rows.ok["seq"]) if self.run.explanation else None

    def view(self, begin: float, end: float) -> View:
        """Return what the charts show between two moments, in seconds into the run."""
        assert self.outline
        outline, origin = self.outline, self.outline.axis.origin
        ranked_by = [wait for wait in ("ttft", "max_itl") if getattr(self.run, wait)] or ["latency"]
        axis = outline.axis.zoomed(end - begin)
        edges = origin + axis.edges(places := axis.between(begin, end))
        if is_readable := self._whole is not None or outline.is_readable(edges[0], edges[-1]):
            rows = self.during(edges[0], edges[-1])
            samples = self.store.samples(self.run.id, edges[0] - _SAMPLES_BESIDE, edges[-1] + _SAMPLES_BESIDE)
            windows = windows_at(rows, samples, axis, places)
        else:
            axis, windows = outline.windows(begin, end)
            rows = self.rows(list({seq for wait in ranked_by for seq in outline.slowest[wait]}))
        rows = rows.where(under_way(rows, origin + begin, origin + end, from_due=True)).having("start_time")
        if not (is_whole := is_readable and len(rows) <= MOST_BARS):
            slowest = [listing(rows, Query(wait, "measured")).seqs[:_SLOWEST_BARS] for wait in ranked_by]
            rows = rows.where(np.isin(rows["seq"], np.concatenate(slowest)))
        return View(axis, windows, rows, is_whole)
