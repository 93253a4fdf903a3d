"""Stored runs as figures. A live run, a killed one and an old one all come through here."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import msgspec
from sqlalchemy import Connection

from .analysis import rows, summary, targets
from .analysis.compare import Stored, compare
from .analysis.figures import Comparison, Run, Search, UnderLoad, as_html
from .analysis.under_load import under_load
from .errors import EvalkitError
from .store import queries, schema
from .store.database import Database

_REPLY_COLUMNS = ("prompt", "output", "tool_calls", "finish_reason", "error", "latency", "completion_tokens")
SCORE_COLUMNS = [*schema.scores.columns.keys(), *_REPLY_COLUMNS]


class Runs(list[Run]):
    """The runs of one invocation, with the answer of its search or the plan of its dry run."""

    search: Search | None
    plan: dict[str, Any] | None
    under_load: UnderLoad | None

    def __init__(
        self,
        runs: Iterable[Run] = (),
        *,
        search: Search | None = None,
        plan: dict[str, Any] | None = None,
        under_load: UnderLoad | None = None,
        gated: bool = False,
        min_score: float | None = None,
    ) -> None:
        super().__init__(runs)
        self.search, self.plan, self.under_load = search, plan, under_load
        self._gated, self._min_score = gated, min_score
        self.interrupted = False

    @property
    def problems(self) -> list[str]:
        """What makes the command exit with status 1."""
        found = [f"Run {run.id} was aborted: {run.stop_reason}." for run in self if run.status == "aborted"]
        if self._gated:
            cut = [run for run in self if run.warns("prompt_truncated")]
            found += [f"The server cut prompts of run {run.id}, so it cannot pass its SLO." for run in cut[:1]]
        if self.search:
            if self and not any(run.requests.ok for run in self):
                found.append("No request succeeded.")
            return found + ["No load meets the SLO."] * (self._gated and self.search.best is None)
        for run in self:
            if run.status == "complete" and not run.requests.ok:
                found.append(f"No request of run {run.id} succeeded.")
            elif self._gated and run.slo and not run.slo.passed:
                found.append(f"Run {run.id} does not meet its SLO.")
            if (least := self._min_score) is not None and (accuracy := run.accuracy):
                if accuracy.missing or accuracy.score is None:
                    found.append(f"Run {run.id} has samples that were not asked, so it cannot pass --min-score.")
                elif accuracy.score < least - 1e-12:
                    found.append(f"Run {run.id} scores {accuracy.score:.2%}, below --min-score {least:.2%}.")
        return found

    def _repr_html_(self) -> str:
        return as_html(self)

    def to_dict(self) -> dict[str, Any]:
        document: dict[str, Any] = {"runs": [run.to_dict() for run in self]}
        if len({run.step for run in self}) > 1 and not self.search:
            document["knees"] = targets.knees(self)
        if self.search:
            document["search"] = self.search.to_dict()
        if self.under_load:
            document["under_load"] = self.under_load.to_dict()
        if self.plan:
            document["plan"] = self.plan
        return document


def _stored(connection: Connection, run: Mapping[str, Any]) -> Stored:
    table = rows.Rows.of(queries.request_columns(connection, run["id"], rows.COLUMNS))
    evidence = queries.run_stalls(connection, run["id"]), queries.run_samples(connection, run["id"])
    scores = queries.run_scores(connection, run["id"], "ending")
    summarized = summary.summarize(run, table, *evidence, scores)
    return Stored(summarized, table, run["config"] or {}, scores, run["former_workload_hash"])


def summarize(connection: Connection, run: Mapping[str, Any]) -> Run:
    return _stored(connection, run).run


def store_summary(connection: Connection, run_id: int) -> None:
    run = summarize(connection, queries.find_runs(connection, run_id)[0])
    queries.set_metrics(connection, run_id, summary.flatten(run))


def finish(database: Database, run_id: int, ending: Mapping[str, Any], note: Callable[[str], None]) -> Run:
    """Mark a run as over and store its summary. If the disk is full, the figures are still returned."""
    with database.reading() as connection:
        run = summarize(connection, queries.find_runs(connection, run_id)[0] | dict(ending))
    try:
        with database.writing() as connection:
            queries.update_run(connection, run_id, **ending)
        with database.writing() as connection:
            queries.set_metrics(connection, run_id, summary.flatten(run))
    except EvalkitError as error:
        note(f"The rows written so far are kept, but the summary could not be stored. {error}")
    return run


def load(database: Database, which: str | int) -> Runs:
    with database.reading() as connection:
        runs = [summarize(connection, run) for run in queries.find_runs(connection, which)]
    return Runs(runs, search=load_search(database, which), under_load=load_effect(database, runs))


def load_effect(database: Database, runs: Sequence[Run]) -> UnderLoad | None:
    if sum(run.accuracy is not None for run in runs) < 2:
        return None
    with database.reading() as connection:
        return under_load([(run, queries.run_scores(connection, run.id)) for run in runs])


def scored_replies(database: Database, run_ids: Iterable[int]) -> list[dict[str, Any]]:
    with database.reading() as connection:
        return [row for run_id in run_ids for row in queries.run_scores(connection, run_id, *_REPLY_COLUMNS)]


def load_rows(database: Database, which: str | int) -> list[Stored]:
    with database.reading() as connection:
        return [_stored(connection, run) for run in queries.find_runs(connection, which)]


def load_search(database: Database, which: str | int) -> Search | None:
    if str(which).isdigit():
        return None
    with database.reading() as connection:
        search = queries.invocation(connection, queries.find_runs(connection, which)[0]["invocation_id"])["search"]
    return msgspec.convert(search, Search) if search else None


def superseded(database: Database, which: str | int) -> str | None:
    """A word of warning if a name, or `latest`, stands for older runs because its last command made none."""
    if str(which).isdigit():
        return None
    with database.reading() as connection:
        run = queries.find_runs(connection, which)[0]
        later = queries.fruitless_since(connection, str(which), run["invocation_id"])
    if later is None:
        return None
    when = time.strftime("%Y-%m-%d %H:%M", time.localtime(later["started_at"]))
    return f"{which} is an older run ({run['id']}): the command of {when} made none. Run it again, or give a run's id."


def _missing_repeats(database: Database, which: str | int, runs: Sequence[Stored]) -> str | None:
    """Of a command that died between two runs, each of which is complete."""
    planned = load_config(database, which).get("repeat", 1)
    if (made := sum(stored.run.step == runs[-1].run.step for stored in runs)) >= planned:
        return None
    return f"{which} stopped after {made} of its {planned} repeats. Run it again."


def comparison(
    database: Database,
    sides: Mapping[str, Sequence[Stored]],
    baseline: str,
    candidate: str,
    threshold: float = 0.05,
    gated: Sequence[str] = (),
) -> Comparison:
    """`sides` has the runs that each of the two words names."""
    blockers = [superseded(database, baseline), superseded(database, candidate)]
    blockers.append(_missing_repeats(database, candidate, sides[candidate]))
    # Two searches try different loads. What matters is that the candidate's ended, and at no lower an answer.
    before, after = load_search(database, baseline), load_search(database, candidate)
    as_good = bool(before and after and after.limit and (after.best or 0) >= (before.best or 0) * (1 - threshold))
    return compare(sides[baseline], sides[candidate], threshold, gated, list(filter(None, blockers)), not as_good)


def server_series(database: Database, run_id: int) -> dict[str, list[tuple[float, float]]]:
    series: dict[str, list[tuple[float, float]]] = {}
    with database.reading() as connection:
        for metric, _, at, value in queries.run_samples(connection, run_id):
            series.setdefault(metric, []).append((at, value))
    return series


def delete(database: Database, run_ids: Iterable[int]) -> None:
    with database.writing() as connection:
        for run_id in run_ids:
            queries.delete_run(connection, run_id)


def load_config(database: Database, which: str | int) -> dict[str, Any]:
    """The options that repeat a run or an invocation. Its key and its database are the reader's to give."""
    with database.reading() as connection:
        run = queries.find_runs(connection, which)[0]
        config = (
            run["config"] if str(which).isdigit() else queries.invocation(connection, run["invocation_id"])["config"]
        )
    return {name: value for name, value in config.items() if name not in ("api_key", "db")}


def listing(
    database: Database, which: Sequence[str], admit: Callable[[Mapping[str, Any]], bool]
) -> list[dict[str, Any]]:
    """The runs named, or all, each with its stored summary, which is worked out afresh for one that has none."""
    with database.reading() as connection:
        named = {run["id"] for word in which for run in queries.find_runs(connection, word)}
        runs = [run for run in queries.all_runs(connection) if (not which or run["id"] in named) and admit(run)]
        stored = queries.stored_metrics(connection)
        for run in runs:
            run["metrics"] = stored.get(run["id"]) or {
                f"{metric}.{stat}": value for metric, stat, value in summary.flatten(summarize(connection, run))
            }
    return runs


def require_judged(runs: Runs) -> None:
    for run in runs:
        if run.slo and run.slo.error:
            raise EvalkitError(run.slo.error)
