"""`Store`: the way to the database. Each method is one transaction."""

import time
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, Generic, NamedTuple, Self, TypeVar
from urllib.parse import urlsplit

import msgspec
from sqlalchemy import Select, func, select

from ..postgres_url import is_postgres
from . import queries
from .postgres import Postgres
from .queries import BATCH, R
from .rows import (
    ImageRow,
    InvocationRow,
    Json,
    MetricRow,
    RequestRow,
    RunRow,
    ScoreRow,
    ServerSampleRow,
    StallRow,
    StoredScore,
)
from .schema import images, invocations, requests, run_metrics, runs, scores, server_samples
from .sqlite import SQLite, Writer
from .transfer import Transfer, Transferred, with_new_ids

T = TypeVar("T")
Collect = Callable[[int, Iterable[Sequence[Any]]], T]
_MOST_RUNS = 100  # of a server, in which its latest replies are looked for
_INSERTED_AT_ONCE = 500  # rows, with their texts


class Recorded(NamedTuple, Generic[T]):
    """All that is stored of a run, from one snapshot."""

    run: RunRow
    requests: T
    stalls: list[StallRow]
    samples: list[ServerSampleRow]
    scores: list[StoredScore]


class RunState(NamedTuple):
    """What changes whenever a run does."""

    updated_at: float
    summary_version: str | None
    is_running: bool


class CommandState(NamedTuple):
    """What changes whenever a command, or one of its runs, does."""

    has_ended: bool
    runs: dict[int, RunState]


class ImportedRun(NamedTuple):
    """A run that another tool made, with its requests."""

    run: RunRow
    requests: Iterable[RequestRow]  # read once, and only if the run is new
    command: object  # runs with the same one share an invocation


class Store:
    """The only way to the database. Each method is one transaction."""

    def __init__(self, location: str, *, create: bool = False, note: Callable[[str], None] = lambda _: None) -> None:
        """`location` is a file, or a PostgreSQL URL."""
        self.path = None if is_postgres(location) else Path(location)
        self._database = SQLite(location, create=create, note=note) if self.path else Postgres(location, create=create)
        self.name, self._note = self._database.name, note
        self._revised: set[int] = set()  # the runs that have been made or changed through this store

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if isinstance(self._database, SQLite):  # no connection to PostgreSQL outlasts its transaction
            self._database.close()

    def checkpoint(self) -> None:
        """Make a copy of the database's main file hold everything that is stored so far."""
        if isinstance(self._database, SQLite):
            self._database.checkpoint()

    # Reading.

    def _rows(self, row: type[R], *conditions: Any) -> list[R]:
        with self._database.reading() as connection:
            return queries.select_rows(connection, row, *conditions)

    def _values(self, query: Select[Any]) -> Sequence[Any]:
        with self._database.reading() as connection:
            return connection.execute(query).all()

    def runs(self, which: str | int | None = None, *, every: bool = False) -> list[RunRow]:
        """Return the runs that a word stands for, in the latest command that it fits or in `every` one; or all."""
        with self._database.reading() as connection:
            if which is None:
                return queries.select_runs(connection)
            return queries.find_runs(connection, str(which), every)

    def has_name(self, name: str) -> bool:
        return any(run.name == name for run in self._values(select(runs.c.name).distinct()))

    def runs_of(self, invocation_id: int) -> list[RunRow]:
        """Return a command's runs in the order in which they were made, which a copy's ids need not show."""
        return [run for _, its_runs in self.commands([invocation_id]) for run in its_runs]

    def runs_without_summary(self, version: str) -> list[RunRow]:
        """Return the finished runs that have no summary by this version of the analysis."""
        stale = runs.c.summary_version.is_distinct_from(version)
        with self._database.reading() as connection:
            return queries.select_runs(connection, stale, runs.c.status != "running")

    def summaries(self, run_ids: Sequence[int], version: str) -> dict[int, str]:
        """Return the JSON of those runs' summaries that this version of the analysis stored."""
        query, stored = select(runs.c.id, runs.c.summary).where(runs.c.summary_version == version), dict[int, str]()
        with self._database.reading() as connection:
            for some in queries.in_chunks(run_ids):
                stored |= {row.id: row.summary for row in connection.execute(query.where(runs.c.id.in_(some)))}
        return stored

    def outline(self, run_id: int, version: str) -> bytes | None:
        """Return the outline of a large run, if this version of the analysis stored one."""
        query = select(runs.c.outline).where(runs.c.id == run_id, runs.c.summary_version == version)
        with self._database.reading() as connection:
            return connection.execute(query).scalar()

    def states(self, run_id: int | None = None) -> dict[int, CommandState]:
        """Return the state of every command that has runs; or with a `run_id`, of its command and that run alone."""
        names = ("invocation_id", "id", "status", "process", "updated_at", "summary_version")
        has_ended = invocations.c.verdict.is_not(None).label("has_ended")
        query = select(*runs.c[names], has_ended).join_from(runs, invocations)
        states: dict[int, CommandState] = {}
        for run in self._values(query.order_by(runs.c.id) if run_id is None else query.where(runs.c.id == run_id)):
            is_running = run.status == "running" and queries.is_alive(run.process, run.updated_at)
            state = states.setdefault(run.invocation_id, CommandState(bool(run.has_ended), {}))
            state.runs[run.id] = RunState(run.updated_at, run.summary_version, is_running)
        return states

    def commands(self, ids: Sequence[int]) -> list[tuple[InvocationRow, list[RunRow]]]:
        """Return some commands, each with its runs in the order in which they were made."""
        commands: dict[int, tuple[InvocationRow, list[RunRow]]] = {}
        with self._database.reading() as connection:
            for some in queries.in_chunks(ids):
                rows = queries.select_rows(connection, InvocationRow, invocations.c.id.in_(some))
                commands |= {row.id: (row, []) for row in rows}
                for run in queries.select_runs(connection, runs.c.invocation_id.in_(some)):
                    commands[run.invocation_id][1].append(run)
        return [(row, sorted(its_runs, key=lambda run: run.started_at)) for row, its_runs in commands.values()]

    def invocation(self, invocation_id: int) -> InvocationRow:
        return self._rows(InvocationRow, invocations.c.id == invocation_id)[0]

    def invocations_with(self, finding: str) -> list[InvocationRow]:
        """Return the commands with this key in their `findings`, the latest first. They may have no runs."""
        commands = self._rows(InvocationRow, invocations.c.findings.is_not(None))
        return [command for command in reversed(commands) if finding in (command.findings or {})]

    def prompt_sources(self, urls: str) -> set[str]:
        """Return the hashes of the files and prompts that have been sent to any of these servers, by any path."""

        def hosts(listed: str | None) -> set[str]:
            return {urlsplit(url).netloc.replace("localhost", "127.0.0.1") for url in (listed or "").split()}

        sent = self._values(select(runs.c.url, runs.c.prompt_sources).where(runs.c.prompt_sources.is_not(None)))
        return {source for url, sources in sent if hosts(url) & hosts(urls) for source in sources}

    def latest_replies(self, urls: str, most: int) -> list[RequestRow]:
        """Return the ids, lengths and times of the latest successful replies of a server, the latest first."""
        names = ("status", "response_id", "output_characters", "start_time", "ttft", "latency")
        latest = select(runs.c.id).where(runs.c.url == urls).order_by(runs.c.id.desc()).limit(_MOST_RUNS)
        query = select(*requests.c[names]).where(requests.c.run_id.in_(latest), requests.c.status == "ok")
        query = query.order_by(requests.c.run_id.desc(), requests.c.seq.desc()).limit(most)
        with self._database.reading() as connection:
            return list(queries.typed(connection, RequestRow, query))

    def later_invocation(self, invocation_id: int, fits: Callable[[Json], bool]) -> InvocationRow | None:
        """Return the latest command after this one that made no run, and whose options satisfy `fits`."""
        began = select(invocations.c.started_at).where(invocations.c.id == invocation_id).scalar_subquery()
        later = (invocations.c.id > invocation_id) & (invocations.c.started_at >= began)
        attempts = self._rows(InvocationRow, later, invocations.c.id.not_in(select(runs.c.invocation_id)))
        return next((row for row in reversed(attempts) if fits(row.config or {})), None)

    def recorded(self, run_id: int, columns: Sequence[str], collect: Collect[T]) -> Recorded[T]:
        """Read a run whole. `collect` gets the number of requests, and their `columns` as batches of tuples."""
        of_run = requests.c.run_id == run_id
        with self._database.reading() as connection:
            run = queries.select_run(connection, run_id)
            count = connection.scalar(select(func.count()).where(of_run)) or 0
            query = select(*requests.c[tuple(columns)]).where(of_run).order_by(requests.c.seq)
            collected = collect(count, self._database.batches(connection, query))
            stalled, samples = queries.select_stalls(connection, run_id), queries.select_samples(connection, run_id)
            return Recorded(run, collected, stalled, samples, queries.select_scores(connection, run_id))

    def stalls(self, run_id: int) -> list[StallRow]:
        with self._database.reading() as connection:
            return queries.select_stalls(connection, run_id)

    def samples(self, run_id: int, begin: float, end: float) -> list[ServerSampleRow]:
        """Return the samples of a run's server that were taken between two Unix times."""
        with self._database.reading() as connection:
            return queries.select_samples(connection, run_id, server_samples.c.time.between(begin, end))

    def some_requests(
        self, run_id: int, seqs: Sequence[int], replica: int | None, columns: Sequence[str], collect: Collect[T]
    ) -> T:
        """Read some requests as `recorded` reads all, and only those of any `replica`. `seqs` are sorted."""
        conditions = [requests.c.run_id == run_id]
        conditions += [] if replica is None else [func.coalesce(requests.c.replica, 0) == replica]
        chunks = [
            requests.c.seq.between(some[0], some[-1]) if some[-1] - some[0] < len(some) else requests.c.seq.in_(some)
            for some in queries.in_chunks(seqs)
        ]
        query = select(*requests.c[tuple(columns)]).where(*conditions).order_by(requests.c.seq)
        with self._database.reading() as connection:
            count = sum(connection.scalar(select(func.count()).where(*conditions, chunk)) or 0 for chunk in chunks)
            batches = (self._database.batches(connection, query.where(chunk)) for chunk in chunks)
            return collect(count, chain.from_iterable(batches))

    def requests_with(self, run_id: int, column: str, values: Sequence[Any]) -> list[RequestRow]:
        """Return those of a run's requests that have one of a few values in a column, such as `seq`."""
        return self._rows(RequestRow, requests.c.run_id == run_id, requests.c[column].in_(values))

    def requests(self, run_ids: Iterable[int]) -> Iterator[RequestRow]:
        with self._database.reading() as connection:
            for run_id in run_ids:
                query = requests.select().where(requests.c.run_id == run_id).order_by(requests.c.seq)
                yield from queries.typed(connection, RequestRow, query.execution_options(yield_per=BATCH))

    def scores(self, run_id: int) -> list[StoredScore]:
        with self._database.reading() as connection:
            return queries.select_scores(connection, run_id)

    def scored_requests(self, run_id: int) -> list[tuple[StoredScore, RequestRow]]:
        """Return each of a run's scores with the request that it is of."""
        query = select(requests).join_from(scores, requests, queries.SCORED_REQUEST).where(scores.c.run_id == run_id)
        with self._database.reading() as connection:
            by_seq = {row.seq: row for row in queries.typed(connection, RequestRow, query)}
            return [(score, by_seq[score.seq]) for score in queries.select_scores(connection, run_id)]

    def stored_images(self, run_id: int, hashes: Sequence[str]) -> set[str]:
        """Return those of a few hashes whose images a run has stored."""
        query = select(images.c.sha256).where(images.c.run_id == run_id, images.c.sha256.in_(hashes))
        return {image.sha256 for image in self._values(query)}

    def image(self, run_id: int, sha256: str) -> ImageRow | None:
        return next(iter(self._rows(ImageRow, images.c.run_id == run_id, images.c.sha256 == sha256)), None)

    # Writing.

    def add_invocation(self, config: Mapping[str, Any], **columns: Any) -> int:
        """Store the start of a command, with any other `columns` of its row, and return its id."""
        with self._database.writing() as connection:
            return queries.add_invocation(connection, config, **columns)

    def update_invocation(self, invocation_id: int, **columns: Any) -> None:
        """Set columns of a command's row, such as its `findings` or its `verdict`."""
        with self._database.writing() as connection:
            connection.execute(invocations.update().where(invocations.c.id == invocation_id), columns)

    def begin_run(self, run: RunRow) -> RunRow:
        """Store a run as running in this process, and return it with its id."""
        with self._database.writing() as connection:
            begun = queries.add_run(connection, msgspec.structs.replace(run, process=queries.this_process()))
        self._revised.add(begun.id)
        return begun

    def set_role(self, run_id: int, role: str) -> None:
        with self._database.writing() as connection:
            queries.update_run(connection, run_id, role=role)

    def _revisions(self, run: RunRow) -> list[float] | None:
        """Return the `revisions` of a run that is about to change. Each command adds one, however often it writes."""
        if run.id in self._revised:
            return run.revisions
        self._revised.add(run.id)
        return [*(run.revisions or []), run.updated_at]

    def reopen_run(self, run_id: int, resume: Mapping[str, Any] | None) -> tuple[RunRow, int, int]:
        """Take a run over, and add any `resume` to its history. Return it, its next `seq` and its next segment."""
        with self._database.writing() as connection:
            run = queries.select_run(connection, run_id)
            queries.require_over([run])
            if resume is not None:
                run.resumes = [*(run.resumes or []), {**resume, "started_at": time.time()}]
            taken = {"status": "running", "stop_reason": None, "process": queries.this_process()}
            queries.update_run(connection, run_id, resumes=run.resumes, revisions=self._revisions(run), **taken)
            connection.execute(run_metrics.delete().where(run_metrics.c.run_id == run_id))
            query = select(func.max(requests.c.seq), func.max(requests.c.sitting)).where(requests.c.run_id == run_id)
            seq, segment = connection.execute(query).one()
        return (run, 0, 0) if seq is None else (run, seq + 1, (segment or 0) + 1)

    def writer(self, run_id: int) -> Writer:
        assert isinstance(self._database, SQLite)  # see `local_database`
        return Writer(self._database, run_id, self._note)

    def end_run(self, run: RunRow) -> None:
        """Store how a run ended."""
        ending = ("status", "stop_reason", "workers", "scheduled", "output_tokens", "peak_gpu_memory", "clock")
        with self._database.writing() as connection:
            queries.update_run(connection, run.id, **{name: getattr(run, name) for name in ending})

    def set_summary(
        self, run: RunRow, version: str, summary: str, metrics: Iterable[MetricRow], outline: bytes | None = None
    ) -> None:
        """Store a run's summary, metrics and outline, unless the run has changed since `run` was read."""
        unchanged = (runs.c.id == run.id) & (runs.c.updated_at == run.updated_at) & (runs.c.status != "running")
        stale = runs.c.summary_version.is_distinct_from(version)
        with self._database.writing() as connection:
            values = {"summary": summary, "summary_version": version, "outline": outline}
            if connection.execute(runs.update().where(unchanged, stale), values).rowcount:
                connection.execute(run_metrics.delete().where(run_metrics.c.run_id == run.id))
                queries.insert(connection, run_metrics, metrics)

    def replace_scores(
        self,
        run_ids: Iterable[int],
        rows: Sequence[ScoreRow],
        reconfigure: Callable[[Json, RunRow | None], Json] | None = None,
    ) -> None:
        """Store new scores. `reconfigure` makes new options of those stored with a run, or with their invocation."""
        with self._database.writing() as connection:
            scored_runs = [queries.select_run(connection, run_id) for run_id in run_ids]
            queries.require_over(scored_runs)
            queries.replace_scores(connection, rows)
            for run in scored_runs:
                config = reconfigure(run.config or {}, run) if reconfigure else run.config
                queries.update_run(connection, run.id, config=config, status=run.status, revisions=self._revisions(run))
            if reconfigure:
                is_command = invocations.c.id == scored_runs[0].invocation_id
                config = reconfigure(connection.scalar(select(invocations.c.config).where(is_command)) or {}, None)
                connection.execute(invocations.update().where(is_command), {"config": config})

    def import_runs(self, imported: Iterable[ImportedRun]) -> list[int]:
        """Store another tool's runs, and return the ids of those that were not there already."""
        added: dict[object, list[RunRow]] = {}
        with self._database.writing() as connection:
            known = set(connection.scalars(select(runs.c.source_hash)))
            for run, rows, command in imported:
                if run.source_hash in known:
                    continue
                known.add(run.source_hash)
                steps = added.setdefault(command, [])
                if steps:
                    invocation = steps[0].invocation_id
                else:
                    invocation = queries.add_invocation(connection, run.config or {}, command="import", verdict={})
                placed = msgspec.structs.replace(run, invocation_id=invocation, step=len(steps))
                steps.append(queries.add_run(connection, placed))
                placed_rows = (msgspec.structs.replace(row, run_id=steps[-1].id) for row in rows)
                while batch := list(islice(placed_rows, _INSERTED_AT_ONCE)):
                    self._database.insert(connection, requests, batch)
        return sorted(run.id for steps in added.values() for run in steps)

    def take_runs(self, source: "Store", run_ids: Sequence[int], attempts: Container[int] = ()) -> Transferred:
        """Copy all of these runs from another database, or none. One that is here already is not added again.

        The commands with the ids in `attempts` are copied even if they made no run, so that a gate knows of them.
        """
        with self._database.writing() as destination, source._database.reading() as connection:
            return Transfer(connection, destination, self._database).copy(run_ids, attempts)

    def delete_runs(self, chosen: Iterable[RunRow]) -> None:
        """Delete runs with their rows, and with any command, verdict or search that would be left without them."""
        with self._database.writing() as connection:
            for run in chosen:
                is_command = invocations.c.id == run.invocation_id
                search = connection.scalar(select(invocations.c.search).where(is_command))
                connection.execute(runs.delete().where(runs.c.id == run.id))
                kept = None if search and search.get("best_run") == run.id else search
                if search and "searches" in search:  # the others stay, and the id may later be another run's
                    left = connection.scalars(select(runs.c.id).where(runs.c.invocation_id == run.invocation_id))
                    kept = with_new_ids(search, {run_id: run_id for run_id in left})
                connection.execute(invocations.update().where(is_command), {"search": kept, "verdict": None})
                emptied = invocations.c.id.not_in(select(runs.c.invocation_id))
                connection.execute(invocations.delete().where(is_command, emptied))
