"""Every statement but the writer's."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, case, func, select

from ..errors import EvalkitError, suggest
from . import liveness
from .schema import invocations, requests, run_metrics, runs, scores, server_samples, stalls

Row = dict[str, Any]
_ENDING = case((~scores.c.extracted, func.substr(requests.c.output, -160))).label("ending")


def add_invocation(connection: Connection, config: Mapping[str, Any]) -> int:
    for run in _runs(connection, runs.c.status == "running"):
        if run["status"] != "running":  # so that plain SQL sees it too
            update_run(connection, run["id"], status=run["status"], updated_at=run["updated_at"])
    result = connection.execute(invocations.insert(), {"started_at": time.time(), "config": config})
    return int(result.lastrowid)


def set_search(connection: Connection, invocation_id: int, search: Mapping[str, Any]) -> None:
    connection.execute(invocations.update().where(invocations.c.id == invocation_id), {"search": search})


def set_config(connection: Connection, invocation_id: int, config: Mapping[str, Any]) -> None:
    connection.execute(invocations.update().where(invocations.c.id == invocation_id), {"config": config})


def invocation(connection: Connection, invocation_id: int) -> Row:
    return dict(connection.execute(invocations.select().where(invocations.c.id == invocation_id)).mappings().one())


def fruitless_since(connection: Connection, which: str, invocation_id: int) -> Row | None:
    """The last command of that name, or of any for `latest`, which came after this one and so has no run."""
    named = [] if which == "latest" else [invocations.c.config["name"].as_string() == which]
    query = invocations.select().where(invocations.c.id > invocation_id, *named).order_by(invocations.c.id.desc())
    found = connection.execute(query).mappings().first()
    return dict(found) if found else None


def add_run(connection: Connection, **values: Any) -> int:
    now = time.time()
    own = {"status": "running", "started_at": now, "updated_at": now, "process": liveness.this_process()}
    return int(connection.execute(runs.insert(), own | values).lastrowid)


def update_run(connection: Connection, run_id: int, **values: Any) -> None:
    connection.execute(runs.update().where(runs.c.id == run_id), {"updated_at": time.time()} | values)


def reopen_run(connection: Connection, run_id: int, resume: Row) -> tuple[int, int]:
    """Take a run over, and add `resume` to its history. Returns its next request's `seq` and its next `sitting`."""
    require_over(found := find_runs(connection, run_id))
    resumes = [*(found[0]["resumes"] or []), resume | {"started_at": time.time()}]
    update_run(connection, run_id, status="running", stop_reason=None, process=liveness.this_process(), resumes=resumes)
    connection.execute(run_metrics.delete().where(run_metrics.c.run_id == run_id))
    query = select(func.max(requests.c.seq), func.max(requests.c.sitting)).where(requests.c.run_id == run_id)
    seq, sitting = connection.execute(query).one()
    return (0, 0) if seq is None else (seq + 1, (sitting or 0) + 1)


def require_over(found: Iterable[Row]) -> None:
    if running := [run["id"] for run in found if run["status"] == "running"]:
        raise EvalkitError(f"Run {running[0]} is still running. Stop it first, or wait for its end.")


def set_scores(connection: Connection, rows: Sequence[Row]) -> None:
    if rows:
        connection.execute(scores.insert().prefix_with("OR REPLACE"), rows)


def run_scores(connection: Connection, run_id: int, *request_columns: str) -> list[Row]:
    """In the order of sending, with these columns of the request that each one scores.

    The column `ending` has the last characters of a reply that held no answer.
    """
    same = (requests.c.run_id == scores.c.run_id) & (requests.c.seq == scores.c.seq)
    columns = (_ENDING if name == "ending" else requests.c[name] for name in request_columns)
    query = select(scores, *columns).join_from(scores, requests, same)
    return list(map(dict, connection.execute(query.where(scores.c.run_id == run_id).order_by(scores.c.seq)).mappings()))


def set_metrics(connection: Connection, run_id: int, metrics: Iterable[tuple[str, str, float]]) -> None:
    connection.execute(run_metrics.delete().where(run_metrics.c.run_id == run_id))
    rows = [{"run_id": run_id, "metric": metric, "stat": stat, "value": value} for metric, stat, value in metrics]
    connection.execute(run_metrics.insert(), rows)


def _runs(connection: Connection, *conditions: Any) -> list[Row]:
    found = [dict(row) for row in connection.execute(runs.select().where(*conditions).order_by(runs.c.id)).mappings()]
    for run in found:
        if run["status"] == "running" and not liveness.is_alive(run["process"], run["updated_at"]):
            run["status"] = "interrupted"
    return found


def all_runs(connection: Connection) -> list[Row]:
    return _runs(connection)


def runs_of(connection: Connection, invocation_id: int) -> list[Row]:
    return _runs(connection, runs.c.invocation_id == invocation_id)


def find_runs(connection: Connection, which: str | int) -> list[Row]:
    """An id names one run. A name, or `latest`, names the runs of the latest such invocation."""
    which = str(which)
    if which.isascii() and which.isdigit() and len(which) < 18:
        found = _runs(connection, runs.c.id == int(which))
    else:
        named = [] if which == "latest" else [runs.c.name == which]
        latest = select(func.max(runs.c.invocation_id)).where(*named).scalar_subquery()
        found = _runs(connection, runs.c.invocation_id == latest)
    if not found:
        names = connection.scalars(select(runs.c.name).distinct().where(runs.c.name.is_not(None)))
        raise EvalkitError(f"There is no run {which!r}.{suggest(which, names)} `evalkit runs` lists them.")
    return found


def request_columns(connection: Connection, run_id: int, names: Sequence[str]) -> list[Sequence[Any]]:
    """One sequence for each column, in the order of sending."""
    query = select(*(requests.c[name] for name in names)).where(requests.c.run_id == run_id).order_by(requests.c.seq)
    return list(zip(*connection.execute(query).cursor.fetchall(), strict=True)) or [() for _ in names]


def run_stalls(connection: Connection, run_id: int) -> list[tuple[int, float, float]]:
    query = select(stalls.c.worker, stalls.c.time, stalls.c.seconds).where(stalls.c.run_id == run_id)
    return [(worker, at, seconds) for worker, at, seconds in connection.execute(query)]


def stored_metrics(connection: Connection) -> dict[int, dict[str, float]]:
    found: dict[int, dict[str, float]] = {}
    for run_id, metric, stat, value in connection.execute(run_metrics.select()):
        found.setdefault(run_id, {})[f"{metric}.{stat}"] = value
    return found


def run_samples(connection: Connection, run_id: int) -> list[tuple[str, str, float, float]]:
    """Each one's metric, kind, time and value, in order of time."""
    table = server_samples.c
    query = select(table.metric, table.kind, table.time, table.value).where(table.run_id == run_id).order_by(table.time)
    return [(metric, kind, at, value) for metric, kind, at, value in connection.execute(query)]


def whole_requests(connection: Connection, run_ids: Sequence[int]) -> Iterator[Row]:
    for run_id in run_ids:
        query = requests.select().where(requests.c.run_id == run_id).order_by(requests.c.seq)
        yield from map(dict, connection.execute(query).mappings())


def add_requests(connection: Connection, run_id: int, rows: Sequence[Row]) -> None:
    if rows:
        connection.execute(requests.insert(), [row | {"run_id": run_id} for row in rows])


def delete_run(connection: Connection, run_id: int) -> None:
    """Its rows go with it. So does its invocation if this was the last run, or else that one's search."""
    own = invocations.c.id == connection.scalar(select(runs.c.invocation_id).where(runs.c.id == run_id))
    connection.execute(runs.delete().where(runs.c.id == run_id))
    connection.execute(
        invocations.update().where(own, invocations.c.search["best_run"].as_integer() == run_id), {"search": None}
    )
    connection.execute(invocations.delete().where(own, invocations.c.id.not_in(select(runs.c.invocation_id))))
