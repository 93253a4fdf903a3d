"""A run in stretches, each of one server's requests and small enough to hold, with their waits divided by cause."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ...store.rows import StallRow
from ..rows import Mask, Rows
from ..run import Run
from ..values import Floats
from .first_tokens import FirstTokens
from .gaps import CLIENT, UNEXPLAINED, Engine, Server
from .streams import Indices, Streams, first_token_delays

_SIZE = 500_000  # gaps in a stretch
GAPS_FOR_A_REQUEST = 20  # that take as much memory as it does
_MOST_STRETCHES = 24  # a longer run is explained from a sample of them
_LEAST_SECONDS = 10  # different whole ones, which show that start times were rounded
_MORE_THAN_OURS = 1.5  # times the run's work, from which a server's metrics show other traffic


class Subject(NamedTuple):
    """A run that is to be explained."""

    run: Run
    rows: Rows
    config: Mapping[str, Any]
    stalls: Sequence[StallRow]

    def _sampled(self, metric: str, stat: str) -> float | None:
        return self.run.server_metrics.get(metric, {}).get(stat)

    @property
    def choices(self) -> int:
        """How many replies each request asked for."""
        return int(self.config.get("n_choices") or 1)

    @property
    def has_other_traffic(self) -> bool:
        """Whether the server's metrics show more work than the run gave it."""
        running, made = self._sampled("requests_running", "max"), self._sampled("tokens_out", "increase")
        ours = self.rows["completion_tokens"].sum()  # NaN if a request's is unknown
        is_fuller = (running or 0) > _MORE_THAN_OURS * self.run.peak_in_flight * self.choices + 1
        return is_fuller or bool((made or 0) > _MORE_THAN_OURS * ours + 100)

    @property
    def is_rounded(self) -> bool:
        """Whether the start times were cut to whole seconds, as a log's often are."""
        starts = self.rows.known("start_time")
        return not (starts % 1).any() and _LEAST_SECONDS <= len(np.unique(starts)) < len(starts)

    @property
    def server(self) -> Server:
        return Server(
            self._sampled("preemptions", "increase"),
            self._sampled("cache_usage", "max"),
            self.run.mean_server_time("queue"),
            self.has_other_traffic or self.choices > 1,
            self.run.kind == "imported",
            self.is_rounded,
            float(np.nan_to_num(np.fmin.reduce(first_token_delays(self.rows)))),
        )


class Stretch:
    """Some requests of one server, its `core`, and all the others that were in flight beside them.

    `places` are their indices in the run. `weight` is how many stretches it stands for.
    """

    def __init__(self, subject: Subject, server: Server, served: Mask, core: Indices, weight: float = 1.0) -> None:
        starts = subject.rows["start_time"]
        ends = np.fmax(subject.rows["end_time"], starts)
        members = served & (starts <= ends[core].max()) & (ends >= starts[core].min())
        self.places, self.weight = np.flatnonzero(members), weight
        self.core, self.streams = np.isin(self.places, core), Streams(subject.rows.where(members))
        self.engine = Engine(self.streams, subject.stalls, server)

    @cached_property
    def first_tokens(self) -> FirstTokens:
        return FirstTokens(self.engine)

    def ttft_causes(self, from_due: Mask) -> Floats:
        """Return the seconds of each TTFT by cause. Where `from_due` is set, the delay before sending is included."""
        causes, rows = self.first_tokens.causes.copy(), self.streams.rows
        delay = rows.send_delays() * from_due
        connecting = np.minimum(np.nan_to_num(rows["connect_time"]), delay)
        causes[CLIENT] += delay - connecting
        causes[UNEXPLAINED] += connecting
        return causes

    def gaps_from(self, least: Floats) -> Indices:
        """Return the gaps of its core that are at least as long as their request's `least`, which is of the run."""
        return np.flatnonzero(self.streams.gaps >= np.where(self.core, least[self.places], np.inf)[self.streams.owners])


def cores_of(subject: Subject) -> Iterator[tuple[Mask, Indices]]:
    """Yield the core of each of a run's stretches, after a mask of all the requests that its server got."""
    rows = subject.rows
    is_sent, replicas = ~np.isnan(rows["start_time"]), np.nan_to_num(rows["replica"])
    sizes = rows.gap_counts() + GAPS_FOR_A_REQUEST
    size = max(_SIZE, int(subject.run.peak_in_flight * sizes.mean()))
    for replica in np.unique(replicas[is_sent]):
        places = np.flatnonzero(served := is_sent & (replicas == replica))
        so_far = sizes[places].cumsum()
        parts = (so_far - 1) * -(-so_far[-1] // size) // so_far[-1]
        yield from ((served, core) for core in np.split(places, np.flatnonzero(np.diff(parts)) + 1))


def stretches_of(subject: Subject, wanted: Mask, importance: Floats | None = None) -> Iterator[Stretch]:
    """Yield the stretches that have any of the `wanted` requests in their cores.

    With each request's `importance`, a long run gives only a sample, drawn in proportion to that.
    """
    cores = [(served, core) for served, core in cores_of(subject) if wanted[core].any()]
    weights = np.ones(len(cores))
    if importance is not None and len(cores) > _MOST_STRETCHES:
        chances = np.array([importance[core].sum() for _, core in cores]) * _MOST_STRETCHES / importance.sum()
        draws = np.diff(np.floor(np.append(0, chances.cumsum()) + 0.5))
        weights = draws / np.maximum(chances, 1e-12)
    server = subject.server
    for (served, core), weight in zip(cores, weights.tolist(), strict=True):
        if weight:
            yield Stretch(subject, server, served, core, weight)
