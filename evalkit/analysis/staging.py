"""Where a stored run's stages lie in time."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..load.stages import Stage, edges_of, parse_stages
from ..store.rows import RunRow
from .rows import Rows
from .values import Floats

_ROUNDING = 2e-6  # seconds; Unix times are stored to a quarter of a microsecond


@dataclass(frozen=True)
class Staging:
    """A run's stages, on the clock of its rows."""

    stages: tuple[Stage, ...]
    origin: float  # when the first began
    whole_until: float  # no request that was due earlier is lost or cancelled; infinite if the run was not cut short

    @classmethod
    def of(cls, run: RunRow, rows: Rows) -> "Staging | None":
        """Return the stages of a run, if it has any. The first measured request is due just as they begin."""
        if not (stages := parse_stages((run.config or {}).get("stages", ()))):
            return None
        if not len(dues := rows.measured.arrivals.known("due_time")):
            return cls(stages, float(rows.known("end_time").max(initial=0)), -math.inf)
        if run.status == "complete" and not run.stop_reason:
            return cls(stages, float(dues.min()), math.inf)
        # A killed run has no rows for what was in flight, so the longest request tells how far back those may go.
        longest = np.nanmax(rows["end_time"] - rows["due_time"])
        return cls(stages, float(dues.min()), float(rows.known("end_time").max() - longest))

    @cached_property
    def edges(self) -> Floats:
        """The time at which each stage begins, and at which the last one ends."""
        return np.array([self.origin + edge for edge in edges_of(self.stages)])

    @property
    def completed(self) -> int:
        """How many stages were over before the run was cut short."""
        return int((self.edges[1:] <= self.whole_until).sum())

    def due_in(self, rows: Rows, first: int, end: int | None = None) -> Rows:
        """Select the measured requests that fell due in stage `first`, or from then until stage `end` began."""
        due, end = rows.measured["due_time"] + _ROUNDING, end or first + 1
        is_early = due < (self.edges[end] if end < len(self.stages) else math.inf)
        return rows.measured.where((due >= self.edges[first]) & is_early)
