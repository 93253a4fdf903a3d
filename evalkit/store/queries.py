"""The statements that several transactions share, and how they find runs and tell which are alive.

None of them begins or ends a transaction.
"""

import os
import re
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any, TypeVar

import msgspec
from sqlalchemy import Connection, Select, Table, bindparam, case, func, select

from .. import postgres_url
from ..errors import EvalkitError, NoSuchRunError, suggest
from ..system import system
from .rows import RunRow, ScoreRow, ServerSampleRow, StallRow, StoredScore
from .schema import TABLES, invocations, requests, runs, scores, server_samples, stalls

R = TypeVar("R", bound=msgspec.Struct)
BATCH = 5000  # rows that are read at a time
_MOST_VALUES = 900  # in one statement; an old SQLite takes 999
_ENDING = 160  # characters that are read of a reply that held no answer
_EARLIER = re.compile(r"(.+)~(\d{1,9})(?:\.\.(\d{1,9}))?")
_TAG = re.compile(r"tag:([^=]+)=(.*)", re.DOTALL)
_UNEXTRACTED = (
    case((~scores.c.extracted, requests.c.output)).label("ending"),
    case((~scores.c.extracted, requests.c.reasoning)).label("reasoning_ending"),
)
SCORED_REQUEST = (requests.c.run_id == scores.c.run_id) & (requests.c.seq == scores.c.seq)
_SILENT_FOR = 60.0  # a writer touches its run every few seconds
_abandoned: list[float] = []  # when this process left a run without being able to mark it


def typed(connection: Connection, row: type[R], query: Select[Any]) -> Iterator[R]:
    """Return a query's rows as instances of `row`."""
    result = connection.execute(query)
    names = list(map(sys.intern, map(str, result.keys())))  # keywords are then matched by identity, which is quicker
    return (row(**dict(zip(names, values, strict=True))) for values in result)


def select_rows(connection: Connection, row: type[R], *conditions: Any) -> list[R]:
    """Return the rows of a type's table that meet the conditions, in the order of its key."""
    table = TABLES[row]
    query = select(*table.c[row.__struct_fields__]).where(*conditions).order_by(*table.primary_key)
    return list(typed(connection, row, query))


def in_chunks(values: Sequence[int]) -> Iterator[Sequence[int]]:
    """Yield some values a few at a time, since a statement takes only so many."""
    return (values[at : at + _MOST_VALUES] for at in range(0, len(values), _MOST_VALUES))


def insert(connection: Connection, table: Table, rows: Iterable[msgspec.Struct]) -> None:
    """Insert typed rows, if there are any."""
    if values := list(map(msgspec.structs.asdict, rows)):
        connection.execute(table.insert(), values)


def add_invocation(connection: Connection, config: Mapping[str, Any], **columns: Any) -> int:
    """Store a new command, and return its id. Runs whose process has died are marked as interrupted."""
    for run in select_runs(connection, runs.c.status == "running"):
        if run.status != "running":  # so that plain SQL sees it too
            update_run(connection, run.id, status=run.status, updated_at=run.updated_at)
    # A new command is the latest, whatever the clock of an imported one said.
    last = connection.scalar(select(func.max(invocations.c.started_at))) or 0.0
    values = {"started_at": max(time.time(), last), "config": config, **columns}
    return int(connection.execute(invocations.insert(), values).inserted_primary_key[0])  # type: ignore[index]


def add_run(connection: Connection, run: RunRow) -> RunRow:
    """Store a new run, and return it with its id."""
    run = msgspec.structs.replace(run, started_at=run.started_at or time.time(), updated_at=time.time())
    values = {name: value for name, value in msgspec.structs.asdict(run).items() if name != "id"}
    run.id = connection.execute(runs.insert(), values).inserted_primary_key[0]  # type: ignore[index]
    return run


def update_run(connection: Connection, run_id: int, **values: Any) -> None:
    """Set columns of a run. `updated_at` is now, unless it is among them."""
    connection.execute(runs.update().where(runs.c.id == run_id), {"updated_at": time.time(), **values})


def select_runs(connection: Connection, *conditions: Any) -> list[RunRow]:
    """Return the runs that meet the conditions. One whose process has died shows as interrupted."""
    rows = select_rows(connection, RunRow, *conditions)
    for run in rows:
        if run.status == "running" and not is_alive(run.process, run.updated_at):
            run.status = "interrupted"
    return rows


def select_run(connection: Connection, run_id: int) -> RunRow:
    """Return the run of an id."""
    if rows := select_runs(connection, runs.c.id == run_id):
        return rows[0]
    raise _missing(str(run_id), connection.scalars(select(runs.c.name)))


def find_runs(connection: Connection, word: str, every: bool) -> list[RunRow]:
    """Return the run of an id, or the runs of the latest command that a word fits, or of `every` one.

    The word is a name, `tag:k=v` or `latest`, and a run's name wins over any other reading. With `~1` after it, it
    picks the command before the latest, and with `~1..5`, five of them.
    """
    if is_id(word):
        return [select_run(connection, int(word))]
    # By time and not by id, since a command of last week may have been imported today.
    query = select(runs.c.id, runs.c.invocation_id, runs.c.name, runs.c.tags).join_from(runs, invocations)
    ordered = query.order_by(invocations.c.started_at, invocations.c.id, runs.c.started_at, runs.c.id)
    listed = connection.execute(ordered).all()
    if any(run.name == word for run in listed) or not (earlier := _EARLIER.fullmatch(word)):
        commands = _commands(listed, word)[0 if every else -1 :]
    else:
        commands = _commands(listed, earlier[1])
        nearest, furthest = sorted((int(earlier[2]), int(earlier[3] or earlier[2])))
        if nearest >= len(commands):
            count = "one command" if len(commands) == 1 else f"{len(commands)} commands"
            raise NoSuchRunError(f"There is no run {word!r}, as {earlier[1]!r} has only {count}. The latest is ~0.")
        commands = commands[-furthest - 1 : len(commands) - nearest]
    ids = [run_id for command in commands for run_id in command]
    by_id = {run.id: run for run in select_runs(connection, runs.c.id.between(min(ids), max(ids)))}
    return [by_id[run_id] for run_id in ids]


def _commands(listed: Sequence[Any], word: str) -> list[list[int]]:
    """Return the ids of the runs of each command that a name, a tag or `latest` fits, in the order of `listed`."""
    if named := {run.invocation_id for run in listed if run.name == word}:
        matches = [run for run in listed if run.invocation_id in named]
    elif tag := _TAG.fullmatch(word):
        matches = [run for run in listed if (run.tags or {}).get(tag[1]) == tag[2]]
    else:
        matches = list(listed) if word == "latest" else []
    if not matches:
        raise _missing(word, (run.name for run in listed))
    return [[run.id for run in its_runs] for _, its_runs in groupby(matches, lambda run: run.invocation_id)]


def _missing(word: str, names: Iterable[str | None]) -> NoSuchRunError:
    """Return the error for a word that names no run."""
    if postgres_url.is_postgres(word):
        return NoSuchRunError("A PostgreSQL URL names no run. Give it as --db.")
    is_half_a_tag = word.startswith("tag:") and "=" not in word
    hint = " A tag is written tag:KEY=VALUE." if is_half_a_tag else suggest(word, filter(None, names))
    return NoSuchRunError(f"There is no run {word!r}.{hint} `evalkit runs` lists them.")


def select_scores(connection: Connection, run_id: int) -> list[StoredScore]:
    """Return a run's scores in the order of sending."""
    query = select(scores, *_UNEXTRACTED).join_from(scores, requests, SCORED_REQUEST).where(scores.c.run_id == run_id)
    rows = list(typed(connection, StoredScore, query.order_by(scores.c.seq)))
    for score in rows:
        score.ending = score.ending and score.ending[-_ENDING:]
        score.reasoning_ending = score.reasoning_ending and score.reasoning_ending[-_ENDING:]
    return rows


def select_stalls(connection: Connection, run_id: int) -> list[StallRow]:
    """Return a run's stalls in the order of time."""
    return sorted(select_rows(connection, StallRow, stalls.c.run_id == run_id), key=attrgetter("time", "worker"))


def select_samples(connection: Connection, run_id: int, *conditions: Any) -> list[ServerSampleRow]:
    """Return a run's samples of server metrics in the order of time."""
    samples = select_rows(connection, ServerSampleRow, server_samples.c.run_id == run_id, *conditions)
    return sorted(samples, key=attrgetter("time", "metric"))


def replace_scores(connection: Connection, rows: Sequence[ScoreRow]) -> None:
    """Store scores in place of any earlier ones, since a sample has one score in each run."""
    if rows:
        same = (scores.c.run_id == bindparam("run")) & (scores.c.sample_id == bindparam("sample"))
        connection.execute(scores.delete().where(same), [{"run": row.run_id, "sample": row.sample_id} for row in rows])
        insert(connection, scores, rows)


def is_id(word: str) -> bool:
    """Return whether a word is a run's id, and not a name."""
    return word.isascii() and word.isdigit() and len(word) < 18


def this_process() -> str:
    """Return what identifies this process in a run's `process`: its system, id and start time."""
    return f"{system.process_space()} {os.getpid()} {system.start_time(os.getpid())}"


def abandon(moment: float) -> None:
    """Make the runs that this process last updated before `moment` count as dead, although it lives on."""
    _abandoned.append(moment)


def is_alive(process: str | None, updated_at: float) -> bool:
    """Return whether a run's process lives. One on another machine is judged by its last write."""
    if _abandoned and updated_at <= _abandoned[-1] and process == this_process():
        return False
    space, pid, start_time = (process or "  ").split(" ")
    if space and space == system.process_space():
        return system.start_time(int(pid)) == start_time
    return time.time() - updated_at < _SILENT_FOR


def require_over(runs: Iterable[RunRow]) -> None:
    """Raise `EvalkitError` if any of the runs is still running."""
    if running := [run.id for run in runs if run.status == "running"]:
        raise EvalkitError(f"Run {running[0]} is still running. Stop it first, or wait for its end.")
