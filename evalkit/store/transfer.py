"""Copies whole runs from one database to another, within the caller's two transactions."""

import shlex
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import Connection, func, select

from ..errors import EvalkitError
from . import queries
from .database import Database
from .rows import STILL_TO_SCORE, InvocationRow, RunRow
from .schema import images, invocations, requests, runs, scores, server_samples, stalls

_BATCH = 500  # rows, with their texts
_RUN_KEYS = ("run", "runs", "rounds", "best_run", "reference_run", "candidate_run")
_CONCLUSIONS = ("search", "findings", "verdict")  # of a command; they need all of its runs
_OF_A_RUN = (requests, scores, images, stalls, server_samples)
_OF_A_SCORE = ("sample_id", "seq", "score", "scorer", "reference", "judge", "explanation")
# These tell a run from any other, in every format and in whichever database it lies.
_IDENTITY = ("started_at", "step", "repeat", "kind", "url", "model", "text_seed", "source_hash")


class Transferred(NamedTuple):
    """The runs that were copied, by their ids in the destination."""

    added: list[int]
    updated: list[int]  # they were there, but have been resumed or scored again since
    known: list[int]


def _identity(run: RunRow) -> tuple[Any, ...]:
    return (run.source_hash,) if run.source_hash else tuple(getattr(run, name) for name in _IDENTITY)


def _contents(connection: Connection, run_id: int) -> set[tuple[Any, ...]]:
    """Return what resuming, scoring or judging has put into a run: its requests, and the scores of its replies."""
    sent = select(requests.c.seq, requests.c.end_time).where(requests.c.run_id == run_id)
    is_done = func.coalesce(scores.c.unscored, "").not_in(STILL_TO_SCORE)
    is_scored = (scores.c.run_id == run_id) & scores.c.answered & is_done
    scored = select(*scores.c[_OF_A_SCORE]).where(is_scored)
    return {tuple(row) for query in (sent, scored) for row in connection.execute(query)}


class Transfer:
    """One copying of runs from a source to a destination."""

    def __init__(self, source: Connection, destination: Connection, database: Database) -> None:
        self._source, self._destination, self._database = source, destination, database
        self._there = {_identity(run): run for run in queries.select_runs(destination)}
        self._ids: dict[int, int] = {}  # each of the source's runs that the destination has, and its id there

    def copy(self, chosen: Sequence[int], attempts: Container[int]) -> Transferred:
        """Copy the chosen runs. Ids are kept where they can be, since people know a run by its number."""
        result, runs_by_command, wanted = Transferred([], [], []), dict[int, list[RunRow]](), set(chosen)
        for run in queries.select_runs(self._source):
            runs_by_command.setdefault(run.invocation_id, []).append(run)
            if copy := self._there.get(_identity(run)):
                self._ids[run.id] = copy.id
        begun = set(self._destination.scalars(select(invocations.c.started_at)))
        for command in queries.select_rows(self._source, InvocationRow):
            its_runs = runs_by_command.get(command.id, [])
            if any(run.id in wanted for run in its_runs):
                self._copy_command(command, its_runs, wanted, result)
            elif command.id in attempts and not its_runs and command.started_at not in begun:
                self._add_command(command)
        return result

    def _copy_command(
        self, command: InvocationRow, its_runs: Sequence[RunRow], wanted: set[int], result: Transferred
    ) -> None:
        there, ids = {run.id: self._there[key] for run in its_runs if (key := _identity(run)) in self._there}, self._ids
        command_id = next((run.invocation_id for run in there.values()), None) or self._add_command(command)
        has_changed = False
        for run in (run for run in its_runs if run.id in wanted):
            if run.id not in there:
                ids[run.id] = self._database.claim_id(self._destination, runs, run.id)
                result.added.append(ids[run.id])
            elif self._is_ahead(run, there[run.id]):
                self._destination.execute(runs.delete().where(runs.c.id == ids[run.id]))
                result.updated.append(ids[run.id])
            else:
                result.known.append(ids[run.id])
                continue
            self._copy_run(run, ids[run.id], command_id)
            has_changed = True
        if has_changed and all(run.id in ids for run in its_runs):
            if "tune" in (command.findings or {}):
                self._require_no_others(command_id, its_runs)
            values = {name: with_new_ids(getattr(command, name), ids) for name in _CONCLUSIONS}
            values |= {"config": command.config, "criteria": command.criteria}
            self._destination.execute(invocations.update().where(invocations.c.id == command_id), values)

    def _is_ahead(self, run: RunRow, copy: RunRow) -> bool:
        """Return whether a run is a later state of its copy in the destination. Refuse if each has changes."""
        if run.source_hash or run.updated_at in (copy.updated_at, *(copy.revisions or ())):
            return False
        if copy.status == "running":
            raise EvalkitError(
                f"Run {copy.id} of {self._database.name} is running, so nothing was copied. Wait for it."
            )
        if copy.updated_at in (run.revisions or ()):
            return True
        # Formats 1 and 2 kept no revisions, and a copy may have been made while a judge was at work.
        ours, theirs = _contents(self._source, run.id), _contents(self._destination, copy.id)
        if not (ours <= theirs or theirs <= ours):
            raise self._conflict(f"Run {run.id}", str(copy.id))
        return ours > theirs or (ours == theirs and run.updated_at > copy.updated_at)

    def _require_no_others(self, command_id: int, its_runs: Sequence[RunRow]) -> None:
        """Refuse to replace the ranking of a tuning that was also resumed in the destination."""
        copies = {self._ids[run.id] for run in its_runs}
        ids_there = [run.id for run in self._there.values() if run.invocation_id == command_id]
        if not copies.issuperset(ids_there):
            raise self._conflict(f"The tuning of run {its_runs[0].id}", " ".join(map(str, ids_there)))

    def _conflict(self, subject: str, ids_there: str) -> EvalkitError:
        return EvalkitError(
            f"{subject} has changed on both sides: its copy in {self._database.name} has results that this one lacks. "
            "Nothing was copied. To keep both, copy it to another database. To replace that copy, first delete it "
            f"with `evalkit runs {ids_there} --delete --db {shlex.quote(self._database.name)}`."
        )

    def _add_command(self, command: InvocationRow) -> int:
        """Add a command without its conclusions."""
        new_id = self._database.claim_id(self._destination, invocations, command.id)
        bare = msgspec.structs.replace(command, id=new_id, **dict.fromkeys(_CONCLUSIONS))
        queries.insert(self._destination, invocations, [bare])
        return new_id

    def _copy_run(self, run: RunRow, run_id: int, command_id: int) -> None:
        queries.insert(self._destination, runs, [msgspec.structs.replace(run, id=run_id, invocation_id=command_id)])
        for table in _OF_A_RUN:
            query = table.select().where(table.c.run_id == run.id).execution_options(yield_per=_BATCH)
            for batch in self._source.execute(query).mappings().partitions():
                self._destination.execute(table.insert(), [{**row, "run_id": run_id} for row in batch])


def with_new_ids(stored: Any, ids: dict[int, int], key: str = "") -> Any:
    """Renumber the runs named under the keys of `_RUN_KEYS`. A tuning's `setting` and `best` are the user's own."""
    if isinstance(stored, dict) and key not in ("setting", "best"):
        return {name: with_new_ids(value, ids, name) for name, value in stored.items()}
    if isinstance(stored, list):
        return [with_new_ids(value, ids, key) for value in stored]
    return ids.get(stored, 0) if key in _RUN_KEYS and isinstance(stored, int) else stored
