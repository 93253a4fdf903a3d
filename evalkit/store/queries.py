"""The statements that several transactions share. None of them begins or ends one."""

import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import msgspec
from sqlalchemy import Connection, Select, Table, bindparam, case, func, select

from ..errors import EvalkitError, suggest
from . import liveness
from .rows import RunRow, ScoreRow, ServerSampleRow, StoredScore
from .schema import invocations, requests, runs, scores, server_samples

R = TypeVar("R", bound=msgspec.Struct)
_ENDING = case((~scores.c.extracted, func.substr(requests.c.output, -160))).label("ending")
SCORED_REQUEST = (requests.c.run_id == scores.c.run_id) & (requests.c.seq == scores.c.seq)


def typed(connection: Connection, row: type[R], query: Select[Any]) -> Iterator[R]:
    result = connection.execute(query)
    names = list(map(sys.intern, map(str, result.keys())))  # keywords are then matched by identity, which is quicker
    return (row(**dict(zip(names, values, strict=True))) for values in result)


def insert(connection: Connection, table: Table, rows: Iterable[msgspec.Struct]) -> None:
    if values := list(map(msgspec.structs.asdict, rows)):
        connection.execute(table.insert(), values)


def add_invocation(connection: Connection, config: Mapping[str, Any]) -> int:
    for run in select_runs(connection, runs.c.status == "running"):
        if run.status != "running":  # so that plain SQL sees it too
            update_run(connection, run.id, status=run.status, updated_at=run.updated_at)
    values = {"started_at": time.time(), "config": config}
    return int(connection.execute(invocations.insert(), values).inserted_primary_key[0])  # type: ignore[index]


def add_run(connection: Connection, run: RunRow) -> RunRow:
    """Returns it with its id."""
    run = msgspec.structs.replace(run, started_at=run.started_at or time.time(), updated_at=time.time())
    values = {name: value for name, value in msgspec.structs.asdict(run).items() if name != "id"}
    run.id = connection.execute(runs.insert(), values).inserted_primary_key[0]  # type: ignore[index]
    return run


def update_run(connection: Connection, run_id: int, **values: Any) -> None:
    connection.execute(runs.update().where(runs.c.id == run_id), {"updated_at": time.time(), **values})


def select_runs(connection: Connection, *conditions: Any) -> list[RunRow]:
    query = select(*(runs.c[name] for name in RunRow.__struct_fields__)).where(*conditions).order_by(runs.c.id)
    found = list(typed(connection, RunRow, query))
    for run in found:
        if run.status == "running" and not liveness.is_alive(run.process, run.updated_at):
            run.status = "interrupted"
    return found


def find_runs(connection: Connection, which: str | int) -> list[RunRow]:
    """An id names one run. A name, or `latest`, names the runs of the latest such invocation."""
    which = str(which)
    if which.isascii() and which.isdigit() and len(which) < 18:
        found = select_runs(connection, runs.c.id == int(which))
    else:
        named = [] if which == "latest" else [runs.c.name == which]
        latest = select(func.max(runs.c.invocation_id)).where(*named).scalar_subquery()
        found = select_runs(connection, runs.c.invocation_id == latest)
    if not found:
        names = connection.scalars(select(runs.c.name).distinct().where(runs.c.name.is_not(None)))
        raise EvalkitError(f"There is no run {which!r}.{suggest(which, names)} `evalkit runs` lists them.")
    return found


def select_scores(connection: Connection, run_id: int) -> list[StoredScore]:
    query = select(scores, _ENDING).join_from(scores, requests, SCORED_REQUEST).where(scores.c.run_id == run_id)
    return list(typed(connection, StoredScore, query.order_by(scores.c.seq)))


def select_samples(connection: Connection, run_id: int) -> list[ServerSampleRow]:
    query = server_samples.select().where(server_samples.c.run_id == run_id).order_by(server_samples.c.time)
    return list(typed(connection, ServerSampleRow, query))


def replace_scores(connection: Connection, rows: Sequence[ScoreRow]) -> None:
    """A sample has one score in each run."""
    if rows:
        same = (scores.c.run_id == bindparam("run")) & (scores.c.sample_id == bindparam("sample"))
        connection.execute(scores.delete().where(same), [{"run": row.run_id, "sample": row.sample_id} for row in rows])
        insert(connection, scores, rows)
