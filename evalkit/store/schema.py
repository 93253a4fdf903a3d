"""The tables, made from the types in rows.py, with their keys."""

from collections.abc import Iterator
from typing import Any, get_args

import msgspec
from sqlalchemy import JSON, Boolean, Column, Float, ForeignKey, Integer, LargeBinary, MetaData, Table, Text

from .rows import InvocationRow, MetricRow, RequestRow, RunRow, ScoreRow, ServerSampleRow, StallRow, column_types

metadata = MetaData()
_TYPES: dict[Any, Any] = {int: Integer, float: Float, bool: Boolean, str: Text, bytes: LargeBinary}
_PARENTS = {"invocation_id": ("invocations.id", None), "run_id": ("runs.id", "CASCADE")}


def _columns(row: type[msgspec.Struct], *key: str) -> Iterator[Column[Any]]:
    kinds = column_types(row)
    for field in msgspec.structs.fields(row):
        name, links = field.name, []
        if name in _PARENTS:
            links.append(ForeignKey(_PARENTS[name][0], ondelete=_PARENTS[name][1]))
        yield Column(
            name,
            _TYPES.get(kinds[name], JSON(none_as_null=True)),
            *links,
            primary_key=name in key,
            index=name in _PARENTS and name not in key,
            nullable=type(None) in get_args(field.type),
        )


invocations = Table("invocations", metadata, *_columns(InvocationRow, "id"), sqlite_autoincrement=True)
runs = Table(
    "runs",
    metadata,
    *_columns(RunRow, "id"),
    # A summary is large, so it is read apart from its run's row.
    Column("summary_version", Text),
    Column("summary", Text),
    sqlite_autoincrement=True,
)
requests = Table("requests", metadata, *_columns(RequestRow, "run_id", "seq"))
scores = Table("scores", metadata, *_columns(ScoreRow, "run_id", "sample_id"))
stalls = Table("stalls", metadata, *_columns(StallRow))
server_samples = Table("server_samples", metadata, *_columns(ServerSampleRow))
run_metrics = Table("run_metrics", metadata, *_columns(MetricRow, "run_id", "metric", "stat"))
