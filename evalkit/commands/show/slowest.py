"""The result of `show --slowest`, and how it is shown."""

from typing import Any

from ...analysis.listing import ListedRequest, Query
from ...analysis.metrics import METRICS
from ...analysis.verdict import Verdict
from ...report.cells import listed
from ...report.presentation import Presentation, Prose, Section
from ...report.requests import requests_table
from ...results.reader import RunReader
from ...results.runs import Runs
from ...results.selection import Selection

_WAITS = ("ttft", "max_itl", "latency")


class Slowest(Runs):
    """The slowest requests of some runs by each wait. With `slos`, they are chosen among those that miss those."""

    def __init__(self, selection: Selection, count: int, slos: bool) -> None:
        super().__init__(selection.runs)
        self._slos = list(dict.fromkeys(name for run in self if slos and run.slo for name in run.slo.targets))
        self.by_wait: dict[str, list[ListedRequest]] = {wait: [] for wait in _WAITS}
        for run in self:
            reader, outcomes = RunReader(selection.store, run.id), run.slo.by_slo if slos and run.slo else ()
            for wait, requests in self.by_wait.items():
                query = Query(wait, "missed" if outcomes else "succeeded", least=0, slos=outcomes)
                requests += reader.listed(query, slice(count))
                requests.sort(key=lambda request: -(request.metrics[query.by] or 0))
                del requests[count:]
        if not any(self.by_wait.values()):
            which = f"with a reply missed {listed(self._slos)}" if self._slos else "succeeded"
            self.judgement = Verdict(message=f"No request {which}.")

    def evidence(self) -> dict[str, Any]:
        slowest = {wait: [request.to_dict() for request in requests] for wait, requests in self.by_wait.items()}
        return super().evidence() | {"slowest": slowest}

    def presentation(self, *, all_percentiles: bool = False) -> Presentation:
        among = f", of those that miss {listed(self._slos)}" if self._slos else ""
        sections = [
            Section(f"The slowest by {METRICS[wait].label}{among}", [requests_table(requests, wait)])
            for wait, requests in self.by_wait.items()
            if requests
        ]
        note = Prose("`evalkit view` shows each request with its prompt, its gaps, and what ran beside it.", "note")
        return Presentation(self.judgement, [*sections, Section("", [note] if sections else [])])
