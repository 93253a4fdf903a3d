"""The result of `show --slowest`, and how it is shown."""

from typing import Any

from ...analysis.listing import ListedRequest, Query
from ...analysis.metrics import METRICS
from ...report.cells import listed, plural
from ...report.presentation import Presentation, Prose, Section
from ...report.requests import requests_table
from ...results.reader import RunReader
from ...results.runs import Runs
from ...results.selection import Selection
from ..base import result_of

_WAITS = ("ttft", "max_itl", "latency")


class Slowest(Runs):
    """The slowest requests of some runs by each wait. With `by_slo`, they are chosen among those that miss it."""

    def __init__(self, selection: Selection, count: int, *, by_slo: bool) -> None:
        super().__init__(selection.runs, result_of(selection).judgement if by_slo else None)
        self._slos = list(dict.fromkeys(name for run in self if by_slo and run.slo for name in run.slo.targets))
        self._queries: dict[str, Query] = {}
        self.by_wait: dict[str, list[ListedRequest]] = {wait: [] for wait in _WAITS}
        for run in self:
            reader, slos = RunReader(selection.store, run.id), run.slo.by_slo if by_slo and run.slo else ()
            for wait, requests in self.by_wait.items():
                self._queries[wait] = Query(wait, "missed" if slos else "succeeded", least=0, slos=slos)
                requests += reader.listed(self._queries[wait], slice(count))
                requests.sort(key=lambda request: -(request.value or 0))
                del requests[count:]

    def evidence(self) -> dict[str, Any]:
        slowest = {wait: [request.to_dict() for request in requests] for wait, requests in self.by_wait.items()}
        return super().evidence() | {"slowest": slowest}

    def presentation(self, *, all_percentiles: bool = False) -> Presentation:
        among = f" beyond {listed(self._slos)}" if self._slos else ""
        whose = f"Run {self[0].id}'s" if len(self) == 1 else "The"
        sections = [
            Section(
                f"{whose} slowest{among}, by {METRICS[wait].label}",
                [requests_table(requests, self._queries[wait], has_runs=len(self) > 1)],
            )
            for wait, requests in self.by_wait.items()
            if requests
        ]
        note = "`evalkit view` shows each with its prompt, its gaps, and what ran beside it."
        notes = [note if sections else f"No reply was measured{among}."]
        if failed := sum(run.requests.failed for run in self):
            notes.append(f"{plural(failed, 'request')} failed; `evalkit show` says why.")
        return Presentation(self.judgement, [*sections, Section("", [Prose(text, "note") for text in notes])])
