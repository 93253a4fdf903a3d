"""`Results`: a database as pandas frames, comparisons and charts."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..analysis.comparison.changes import Comparison
from ..analysis.comparison.shifts import History
from ..config.gate import Criteria
from ..config.results import database_path
from ..errors import need
from ..store.rows import RunRow
from ..store.store import Store
from . import export
from .comparing import compare_selected, history_of
from .runs import Runs
from .selection import Finder, Which
from .summaries import data_of, summaries_of


class Results:
    """A database. `run` is an id, a name, `latest`, or any other word that the commands take for runs."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self._finder = Finder(database_path(path))  # a reader holds no connection between calls
        self.path = self._finder.store.path or self._finder.store.name

    def __repr__(self) -> str:
        return f"evalkit.open_results({str(self.path)!r})"

    def show(
        self,
        run: Which = "latest",
        *,
        gpus: int | None = None,
        gpu_hour_cost: float | None = None,
        expected_rate: float | None = None,
    ) -> Runs:
        """Any of the keywords gives it a `sizing`."""
        return self._finder.select(run).runs(
            {"gpus": gpus, "gpu_hour_cost": gpu_hour_cost, "expected_rate": expected_rate}
        )

    def compare(
        self,
        baseline: Which,
        candidate: Which,
        *,
        threshold: float = 0.05,
        metric: Any = (),
        strict: bool = True,
        max_drop: float = 2.0,
    ) -> Comparison:
        criteria = Criteria(threshold, _names(metric), strict, max_drop / 100)
        return compare_selected(self._finder.select(baseline), self._finder.select(candidate), criteria)

    def history(self, name: Which, *, threshold: float = 0.05, metric: Any = ()) -> History:
        return history_of(self._finder.select(name, every=True), Criteria(threshold, _names(metric)))

    # Frames. Without `run`, they cover every run.

    def runs(self, run: Which | None = None) -> Any:
        """A row for each run, with columns such as `ttft.p50`."""
        rows = list(map(export.run_row, summaries_of(*self._chosen(run))))
        frame = need("pandas", "notebooks").DataFrame(rows)
        return (
            frame.assign(started_at=need("pandas", "notebooks").to_datetime(frame.started_at, unit="s"))
            if rows
            else frame
        )

    def requests(self, run: Which | None = None) -> Any:
        """A row for each request, the warm-up and failures included."""
        names = [name for name in export.REQUEST_TYPES if name != "inter_token_latencies"]
        rows = export.request_rows(*self._ids(run))
        frame = need("pandas", "notebooks").DataFrame(([row[name] for name in names] for row in rows), columns=names)
        return frame.astype({name: float for name, kind in export.REQUEST_TYPES.items() if kind is float})

    def scores(self, run: Which | None = None) -> Any:
        """A row for each sample that an eval scored, with its prompt and reply."""
        rows = export.score_rows(*self._ids(run))
        return need("pandas", "notebooks").DataFrame(rows, columns=export.SCORE_COLUMNS)

    def windows(self, run: Which | None = None) -> Any:
        """A row for each window of a run's time: its load, waits and errors, and the server's metrics."""
        store, ids = self._ids(run)
        rows = export.window_rows((store, run_id) for run_id in ids)
        return need("pandas", "notebooks").DataFrame(rows, dtype=float).astype({"run_id": int} if rows else {})

    def gaps(self, run: Which | None = None) -> Any:
        """A row for each gap that the statistics cover: `run_id`, `seq`, `position` in the reply, `itl`."""
        pandas, frames = need("pandas", "notebooks"), []
        store, ids = self._ids(run)
        for run_id in ids:
            ok = data_of(store, run_id).rows.ok
            sizes = ok.gap_counts()
            position = np.arange(sizes.sum()) - np.repeat(sizes.cumsum() - sizes, sizes)
            columns = {"run_id": run_id, "seq": np.repeat(ok["seq"].astype(int), sizes), "position": position}
            frames.append(pandas.DataFrame(columns | {"itl": ok.values("itl").array()}))
        return pandas.concat(
            frames or [pandas.DataFrame(columns=["run_id", "seq", "position", "itl"])], ignore_index=True
        )

    def _chosen(self, run: Which | None) -> tuple[Store, Sequence[RunRow]]:
        if run is None:
            return self._finder.store, self._finder.store.runs()
        chosen = self._finder.select_all(run)
        return chosen.store, chosen.rows

    def _ids(self, run: Which | None) -> tuple[Store, list[int]]:
        store, rows = self._chosen(run)
        return store, [row.id for row in rows]

    # The report's charts. Where one run is drawn and `run` names several, it is the last.

    def plot_sweep(self, *runs: Which) -> Any:
        return _charts().sweep(self._curves(runs))

    def plot_ranking(self, *runs: Which) -> Any:
        """Of a tuning, or of several sets of runs."""
        from ..report import contest
        from .reporting import group_of

        groups = [group_of(self._finder.select(which), {}) for which in runs or ["latest"]]
        return _charts().pareto(contest.curves_of(groups[0]) if groups[0].tune else contest.of_groups(groups)[1])

    def _curves(self, runs: Sequence[Which]) -> list[Any]:
        chosen = map(self._finder.select, runs or ["latest"])
        return [_charts().Curve(own.label, summaries_of(own.store, own.rows), own.search()) for own in chosen]

    def plot_accuracy(self, *runs: Which) -> Any:
        return _charts().accuracy(self._curves(runs))

    def plot_distributions(self, *runs: Which) -> Any:
        return _charts().distributions([s for which in runs or ["latest"] for s in self._finder.select(which).data])

    def plot_requests(self, run: Which = "latest") -> Any:
        chosen = self._finder.select(run)
        return _charts().requests(data_of(chosen.store, chosen.ids[-1]))

    def plot_over_time(self, run: Which = "latest") -> Any:
        chosen = self._finder.select(run)
        return _charts().over_time(data_of(chosen.store, chosen.ids[-1]))

    def plot_comparison(self, baseline: Which, candidate: Which) -> Any:
        return _charts().changes(self.compare(baseline, candidate))

    def plot_history(self, name: Which) -> Any:
        """Of the load that has the most commands."""
        return _charts().history(max(self.history(name).series, key=lambda series: len(series.points)))


def _names(metric: Any) -> Sequence[str]:
    return [metric] if isinstance(metric, str) else list(metric)


def _charts() -> Any:
    from ..report import charts

    return charts
