"""`Results`: a database as pandas frames, comparisons and charts."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from ..analysis.causes import CAUSES
from ..analysis.comparison import Comparison
from ..analysis.comparison.shifts import History
from ..analysis.explanation.waits import by_request
from ..commands import load
from ..commands.base import calling
from ..commands.history.result import HistoryResult
from ..config.output import database_path
from ..errors import EvalkitError, need
from ..redact import Redactor
from ..report.presentation import Curve
from ..report.terminal import Terminal
from ..results import export
from ..results.runs import Runs
from ..results.selection import Finder, Which
from ..results.summaries import data_of, summaries_of
from ..store.rows import RunRow
from ..store.store import Store

_CAUSE_COLUMNS = ["run_id", "seq", "wait", "slow", "count", "seconds", *CAUSES]


def running(command: str, options: Mapping[str, Any], data_file: Path | None = None) -> Runs:
    """Run a command with keywords, write the outputs that they ask for, and return its result."""
    terminal = Terminal(Redactor())
    given = {name: value for name, value in options.items() if not (name == "resume" and value is False)}
    given |= {"dataset_path": data_file} if data_file else {}
    try:
        with calling(load(command), lambda: given, given, terminal) as call:
            result = call.command.run(call)
            call.deliver(result, prints=call.outputs.markdown or call.outputs.all_percentiles)
    except EvalkitError as error:
        error.args = (terminal.redactor.text(str(error)),)
        raise
    return result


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
        slo: str | Sequence[str] = (),
        gpus: int | None = None,
        gpu_hour_cost: float | None = None,
        expected_rate: float | None = None,
    ) -> Runs:
        """Return the result of stored runs. `slo` judges them anew, and any other keyword gives it a `sizing`."""
        sizing = {"gpus": gpus, "gpu_hour_cost": gpu_hour_cost, "expected_rate": expected_rate}
        return self._run("show", run=run, slo=slo, **sizing)

    def compare(
        self,
        baseline: Which,
        candidate: Which,
        *,
        threshold: float | str | None = None,
        metric: str | Sequence[str] = (),
        strict: bool = True,
        max_drop: float | str | None = None,
    ) -> Comparison:
        """Compare two sets of runs. The keywords are the flags of `evalkit compare`."""
        criteria = {"threshold": threshold, "metric": metric, "strict": strict, "max_drop": max_drop}
        return cast(Comparison, self._run("compare", baseline=baseline, candidate=candidate, **criteria).judgement)

    def history(
        self, name: Which, *, threshold: float | str | None = None, metric: str | Sequence[str] = ()
    ) -> History:
        """Return a repeated benchmark over time. The keywords are the flags of `evalkit history`."""
        return cast(HistoryResult, self._run("history", name=name, threshold=threshold, metric=metric)).history

    def explain(self, *runs: Which, slo: str | Sequence[str] = ()) -> Runs:
        """Return stored runs, each with its `explanation`. `judgement.message` says why the slow requests were slow."""
        words = [os.fspath(which) if isinstance(which, os.PathLike) else str(which) for which in runs]
        return self._run("explain", runs=words, slo=slo)

    def _run(self, command: str, **options: Any) -> Runs:
        return running(command, options | {"db": self._finder.location})

    # Frames. Without `run`, they cover every run.

    def runs(self, run: Which | None = None) -> Any:
        """Return a row for each run, with columns such as `ttft.p50`."""
        rows = list(map(export.run_row, summaries_of(*self._chosen(run))))
        frame = _pandas().DataFrame(rows)
        return frame.assign(started_at=_pandas().to_datetime(frame.started_at, unit="s")) if rows else frame

    def requests(self, run: Which | None = None) -> Any:
        """Return a row for each request, the warm-up and failures included."""
        names = [name for name in export.REQUEST_TYPES if name != "inter_token_latencies"]
        rows = export.request_rows(*self._ids(run))
        frame = _pandas().DataFrame(([row[name] for name in names] for row in rows), columns=names)
        return frame.astype({name: float for name, kind in export.REQUEST_TYPES.items() if kind is float})

    def scores(self, run: Which | None = None) -> Any:
        """Return a row for each sample that an eval scored, with its prompt and reply."""
        rows = export.score_rows(*self._ids(run))
        return _pandas().DataFrame(rows, columns=export.SCORE_COLUMNS)

    def windows(self, run: Which | None = None) -> Any:
        """Return a row for each window of a run's time: its load, waits and errors, and the server's metrics."""
        store, ids = self._ids(run)
        rows = export.window_rows((store, run_id) for run_id in ids)
        return _pandas().DataFrame(rows, dtype=float).astype({"run_id": int} if rows else {})

    def gaps(self, run: Which | None = None) -> Any:
        """Return a row for each gap that the statistics cover: `run_id`, `seq`, `position` in the reply, `itl`."""
        pandas, frames = _pandas(), []
        store, ids = self._ids(run)
        for run_id in ids:
            ok = data_of(store, run_id).rows.ok
            sizes = ok.gap_counts()
            position = np.arange(sizes.sum()) - np.repeat(sizes.cumsum() - sizes, sizes)
            columns = {"run_id": run_id, "seq": np.repeat(ok["seq"].astype(int), sizes), "position": position}
            frames.append(pandas.DataFrame(columns | {"itl": ok.values("itl").array()}))
        empty = pandas.DataFrame(columns=["run_id", "seq", "position", "itl"])
        return pandas.concat(frames or [empty], ignore_index=True)

    def causes(self, run: Which | None = None) -> Any:
        """Return the seconds of each request's waits by cause: a row for its TTFT, its slow gaps and its other gaps."""
        pandas, (store, ids) = _pandas(), self._ids(run)
        parts = [pandas.DataFrame(part) for run_id in ids for part in by_request(data_of(store, run_id).subject)]
        frame = pandas.concat(parts or [pandas.DataFrame()]).reindex(columns=_CAUSE_COLUMNS).astype({"slow": bool})
        return frame.sort_values(["run_id", "seq"], kind="stable", ignore_index=True)

    def _chosen(self, run: Which | None) -> tuple[Store, Sequence[RunRow]]:
        if run is None:
            return self._finder.store, self._finder.store.runs()
        selection = self._finder.select_all(run)
        return selection.store, selection.rows

    def _ids(self, run: Which | None) -> tuple[Store, list[int]]:
        store, rows = self._chosen(run)
        return store, [row.id for row in rows]

    # The report's charts. Where one run is drawn and `run` names several, it is the last.

    def plot_sweep(self, *runs: Which) -> Any:
        """Draw latency against throughput, with a line for each set of runs."""
        return _charts().sweep(self._curves(runs))

    def plot_ranking(self, *runs: Which) -> Any:
        """Draw the Pareto front of a tuning, or of several sets of runs."""
        from ..commands.report.page import Part, ranked

        parts = [Part.of(self._finder.select(which)) for which in runs or ["latest"]]
        return _charts().pareto(parts[0].shown.charts[0].subject if parts[0].result.tune else ranked(parts)[1])

    def _curves(self, runs: Sequence[Which]) -> list[Curve]:
        curves = []
        for chosen in map(self._finder.select, runs or ["latest"]):
            by_lengths = [Curve(one.lengths, one.its_runs(chosen.runs), one) for one in chosen.searches if one.runs]
            curves += by_lengths or [Curve(chosen.label, chosen.runs, chosen.search)]
        return curves

    def plot_accuracy(self, *runs: Which) -> Any:
        """Draw each eval's score against its speed."""
        return _charts().accuracy(self._curves(runs))

    def plot_distributions(self, *runs: Which) -> Any:
        """Draw the distributions of TTFT, ITL and latency."""
        return _charts().distributions([s for which in runs or ["latest"] for s in self._finder.select(which).data])

    def plot_requests(self, run: Which = "latest") -> Any:
        """Draw a bar for each request, with each wait in the colour of its cause."""
        selection = self._finder.select(run)
        return _charts().requests(data_of(selection.store, selection.ids[-1]))

    def plot_over_time(self, run: Which = "latest") -> Any:
        """Draw a run's waits, its load and its server's metrics on one time axis."""
        selection = self._finder.select(run)
        return _charts().over_time(data_of(selection.store, selection.ids[-1]))

    def plot_comparison(self, baseline: Which, candidate: Which) -> Any:
        """Draw each metric's change with its interval."""
        return _charts().changes(self.compare(baseline, candidate))

    def plot_history(self, name: Which) -> Any:
        """Draw the history of the load that has the most commands."""
        return _charts().history(max(self.history(name).series, key=lambda series: len(series.points)))


def _pandas() -> Any:
    return need("pandas", "notebooks")


def _charts() -> Any:
    from ..report import charts

    return charts
