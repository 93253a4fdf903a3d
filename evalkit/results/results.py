"""`Results`: a database as pandas frames, comparisons and charts."""

import os
from typing import Any

import numpy as np

from ..analysis.changes import Comparison
from ..config.results import database_path
from ..errors import need
from ..store.store import Store
from . import export, selection
from .runs import Runs
from .selection import Which
from .summaries import summaries_of


class Results:
    """A store. `run` is an id, or the name of an invocation, or `latest`."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self._store = Store(database_path(path))  # a reader holds no connection between calls
        self.path = self._store.path

    def __repr__(self) -> str:
        return f"evalkit.open_results({str(self.path)!r})"

    def show(self, run: Which = "latest") -> Runs:
        return selection.load(self._store, run)

    def compare(self, baseline: Which, candidate: Which, *, threshold: float = 0.05, metric: Any = ()) -> Comparison:
        sides = {str(which): selection.load_data(self._store, which) for which in (baseline, candidate)}
        gated = [metric] if isinstance(metric, str) else metric
        return selection.compare_named(self._store, sides, str(baseline), str(candidate), threshold, gated)

    # Frames. Without `run`, they cover every run.

    def runs(self, run: Which | None = None) -> Any:
        """A row for each run, with columns such as `ttft.p50`."""
        rows = list(map(export.run_row, summaries_of(self._store, self._store.runs(run))))
        frame = need("pandas", "notebooks").DataFrame(rows)
        return (
            frame.assign(started_at=need("pandas", "notebooks").to_datetime(frame.started_at, unit="s"))
            if rows
            else frame
        )

    def requests(self, run: Which | None = None) -> Any:
        """A row for each request, the warm-up and failures included."""
        names = [name for name in export.REQUEST_TYPES if name != "inter_token_latencies"]
        rows = export.request_rows(self._store, self._ids(run))
        frame = need("pandas", "notebooks").DataFrame(([row[name] for name in names] for row in rows), columns=names)
        return frame.astype({name: float for name, kind in export.REQUEST_TYPES.items() if kind is float})

    def scores(self, run: Which | None = None) -> Any:
        """A row for each sample that an eval scored, with its prompt and reply."""
        rows = export.score_rows(self._store, self._ids(run))
        return need("pandas", "notebooks").DataFrame(rows, columns=export.SCORE_COLUMNS)

    def gaps(self, run: Which | None = None) -> Any:
        """A row for each gap that the statistics cover: `run_id`, `seq`, `position` in the reply, `itl`."""
        pandas, frames = need("pandas", "notebooks"), []
        for run_id in self._ids(run):
            ok = selection.load_data(self._store, run_id)[0].rows.ok
            sizes = ok.gap_counts()
            position = np.arange(sizes.sum()) - np.repeat(sizes.cumsum() - sizes, sizes)
            columns = {"run_id": run_id, "seq": np.repeat(ok["seq"].astype(int), sizes), "position": position}
            frames.append(pandas.DataFrame(columns | {"itl": ok.values("itl").array()}))
        return pandas.concat(
            frames or [pandas.DataFrame(columns=["run_id", "seq", "position", "itl"])], ignore_index=True
        )

    def _ids(self, run: Which | None) -> list[int]:
        return [row.id for row in self._store.runs(run)]

    # The report's charts. Where one run is drawn and `run` names several, it is the last.

    def plot_sweep(self, *runs: Which) -> Any:
        return _charts().sweep([(shown, shown.search) for shown in map(self.show, runs or ["latest"])])

    def plot_accuracy(self, *runs: Which) -> Any:
        return _charts().accuracy([run for which in runs or ["latest"] for run in self.show(which)])

    def plot_distributions(self, *runs: Which) -> Any:
        return _charts().distributions(
            [s for which in runs or ["latest"] for s in selection.load_data(self._store, which)]
        )

    def plot_requests(self, run: Which = "latest") -> Any:
        return _charts().requests(selection.load_data(self._store, self._ids(run)[-1])[0])

    def plot_over_time(self, run: Which = "latest") -> Any:
        (stored,) = selection.load_data(self._store, self._ids(run)[-1])
        return _charts().over_time(stored, selection.server_series(self._store, stored.run.id))

    def plot_comparison(self, baseline: Which, candidate: Which) -> Any:
        return _charts().changes(self.compare(baseline, candidate))


def _charts() -> Any:
    from ..report import charts

    return charts
