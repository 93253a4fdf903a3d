"""Stored results as pandas frames and figures."""

import os
from typing import Any

import numpy as np

from . import results
from .analysis.figures import Comparison
from .errors import need
from .results import Runs
from .settings import database_path
from .store import queries, schema
from .store.database import Database
from .transfer import export

Which = str | int


class Results:
    """A database. `run` is an id, or the name of an invocation, or `latest`."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self._database = Database(database_path(path))  # a reader holds no connection between calls
        self.path = self._database.path

    def __repr__(self) -> str:
        return f"evalkit.open_results({str(self.path)!r})"

    def show(self, run: Which = "latest") -> Runs:
        return results.load(self._database, run)

    def compare(self, baseline: Which, candidate: Which, *, threshold: float = 0.05, metric: Any = ()) -> Comparison:
        sides = {str(which): results.load_rows(self._database, which) for which in (baseline, candidate)}
        gated = [metric] if isinstance(metric, str) else metric
        return results.comparison(self._database, sides, str(baseline), str(candidate), threshold, gated)

    # Frames. Without `run`, they cover every run.

    def runs(self, run: Which | None = None) -> Any:
        """A row for each run, with columns such as `ttft.p50`."""
        rows = [export.run_row(self.show(run_id)[0]) for run_id in self._ids(run)]
        frame = need("pandas", "notebooks").DataFrame(rows)
        return (
            frame.assign(started_at=need("pandas", "notebooks").to_datetime(frame.started_at, unit="s"))
            if rows
            else frame
        )

    def requests(self, run: Which | None = None) -> Any:
        """A row for each request, the warm-up and failures included."""
        names = [column.name for column in schema.requests.columns if column.name != "inter_token_latencies"]
        rows = export.request_rows(self._database, self._ids(run))
        frame = need("pandas", "notebooks").DataFrame(([row[name] for name in names] for row in rows), columns=names)
        return frame.astype({c.name: float for c in schema.requests.columns if str(c.type) == "FLOAT"})

    def scores(self, run: Which | None = None) -> Any:
        """A row for each sample that an eval scored, with its prompt and reply."""
        rows = results.scored_replies(self._database, self._ids(run))
        return need("pandas", "notebooks").DataFrame(rows, columns=results.SCORE_COLUMNS)

    def gaps(self, run: Which | None = None) -> Any:
        """A row for each gap that the statistics cover: `run_id`, `seq`, `position` in the reply, `itl`."""
        pandas, frames = need("pandas", "notebooks"), []
        for run_id in self._ids(run):
            ok = results.load_rows(self._database, run_id)[0].rows.ok
            sizes = ok.gap_counts
            position = np.arange(sizes.sum()) - np.repeat(sizes.cumsum() - sizes, sizes)
            columns = {"run_id": run_id, "seq": np.repeat(ok["seq"].astype(int), sizes), "position": position}
            frames.append(pandas.DataFrame(columns | {"itl": ok.gaps}))
        return pandas.concat(
            frames or [pandas.DataFrame(columns=["run_id", "seq", "position", "itl"])], ignore_index=True
        )

    def _ids(self, run: Which | None) -> list[int]:
        with self._database.reading() as connection:
            found = queries.all_runs(connection) if run is None else queries.find_runs(connection, run)
        return [row["id"] for row in found]

    # The report's figures. Where one run is drawn and `run` names several, it is the last.

    def plot_sweep(self, *runs: Which) -> Any:
        return _plots().sweep([(shown, shown.search) for shown in map(self.show, runs or ["latest"])])

    def plot_accuracy(self, *runs: Which) -> Any:
        return _plots().accuracy([run for which in runs or ["latest"] for run in self.show(which)])

    def plot_distributions(self, *runs: Which) -> Any:
        return _plots().distributions(
            [s for which in runs or ["latest"] for s in results.load_rows(self._database, which)]
        )

    def plot_requests(self, run: Which = "latest") -> Any:
        return _plots().requests(results.load_rows(self._database, self._ids(run)[-1])[0])

    def plot_over_time(self, run: Which = "latest") -> Any:
        (stored,) = results.load_rows(self._database, self._ids(run)[-1])
        return _plots().over_time(stored, results.server_series(self._database, stored.run.id))

    def plot_comparison(self, baseline: Which, candidate: Which) -> Any:
        return _plots().changes(self.compare(baseline, candidate))


def _plots() -> Any:
    from .report import plots

    return plots
