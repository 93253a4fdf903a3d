"""A run's summary together with what it was computed from, for comparisons and charts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import msgspec

from ..store.rows import ServerSampleRow, StallRow
from .accuracy import Scores
from .explanation import Subject
from .explanation.waits import ExplainedSpike, explain_spikes
from .rows import Rows
from .run import SUMMARIZED, Run, Throughput
from .summary.totals import statistics
from .timeline import Spike, Windows, spikes, windows

_NO_THROUGHPUT = Throughput(None, None, None, None, None)


@dataclass(frozen=True)
class RunData:
    """A run's summary with its requests, its options and all else that is stored of it."""

    run: Run
    rows: Rows
    config: Mapping[str, Any]
    scores: Scores = ()
    stalls: Sequence[StallRow] = ()
    samples: Sequence[ServerSampleRow] = ()

    @cached_property
    def windows(self) -> Windows | None:
        return windows(self.rows, self.samples)

    @cached_property
    def spikes(self) -> list[Spike]:
        return spikes(self.windows) if self.windows else []

    @cached_property
    def explained_spikes(self) -> list[ExplainedSpike]:
        return explain_spikes(self.subject, self.windows) if self.windows else []

    @property
    def subject(self) -> Subject:
        """It, for dividing its waits among their causes."""
        return Subject(self.run, self.rows, self.config, self.stalls)

    @property
    def interleaved(self) -> str | None:
        """An id that it shares with any run that was sent the same requests, in blocks that alternated with its own."""
        return self.config.get("interleaved")

    def of_class(self, name: str) -> "RunData":
        """Return it as a run of one class alone. That has no throughput, which would only follow the run's."""
        part, rows = self.run.by_class[name], self.rows.where(self.rows["traffic_class"] == name)
        # A class's summary has only the main metrics, and a gate may name any.
        metrics = {m.name: getattr(part, m.name, None) or statistics(rows.ok.values(m.name)) for m in SUMMARIZED}
        run = msgspec.structs.replace(self.run, requests=part.requests, throughput=_NO_THROUGHPUT, **metrics)
        return replace(self, run=run, rows=rows)

    def same_workload(self, other: "RunData") -> bool:
        return self.run.workload_hash == other.run.workload_hash
