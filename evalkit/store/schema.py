"""The tables, made from the types in rows.py, with their keys."""

from typing import Any, get_args

import msgspec
import sqlalchemy as sql

from . import rows

_ESCAPE = "\ufdd0"  # a code point that Unicode keeps for a program's own use


class _TextWithNuls(sql.TypeDecorator[str]):
    """PostgreSQL's text cannot hold U+0000, which a model can write."""

    impl, cache_ok = sql.Text, True

    def process_bind_param(self, value: str | None, dialect: sql.Dialect) -> str | None:
        return value and value.replace(_ESCAPE, f"{_ESCAPE}1").replace("\0", f"{_ESCAPE}0")

    def process_result_value(self, value: str | None, dialect: sql.Dialect) -> str | None:
        return value and value.replace(f"{_ESCAPE}0", "\0").replace(f"{_ESCAPE}1", _ESCAPE)


metadata = sql.MetaData()
TABLES: dict[type[msgspec.Struct], sql.Table] = {}  # by the type of their rows
_TYPES: dict[Any, Any] = {
    int: sql.Integer().with_variant(sql.BigInteger(), "postgresql"),
    float: sql.Float,
    bool: sql.Boolean,
    str: sql.Text().with_variant(_TextWithNuls(), "postgresql"),
    bytes: sql.LargeBinary,
}
_PARENTS = {"invocation_id": ("invocations.id", None), "run_id": ("runs.id", "CASCADE")}


def _table(name: str, row: type[msgspec.Struct], *key: str) -> sql.Table:
    """Declare a table with a column for each field of `row`. An `id` is never used again, even after a deletion."""
    table = TABLES[row] = sql.Table(name, metadata, sqlite_autoincrement=key == ("id",))
    kinds = rows.column_types(row)
    for field in msgspec.structs.fields(row):
        parent = _PARENTS.get(field.name)
        column = sql.Column(
            field.name,
            _TYPES.get(kinds[field.name], sql.JSON(none_as_null=True)),
            *([sql.ForeignKey(parent[0], ondelete=parent[1])] if parent else []),
            primary_key=field.name in key,
            index=bool(parent) and field.name not in key,
            nullable=type(None) in get_args(field.type),
        )
        table.append_column(column)
    return table


invocations = _table("invocations", rows.InvocationRow, "id")
runs = _table("runs", rows.RunRow, "id")
# A summary is large, so it is read apart from its run's row.
runs.append_column(sql.Column("summary_version", sql.Text))
runs.append_column(sql.Column("summary", sql.Text))
runs.append_column(sql.Column("outline", sql.LargeBinary))
requests = _table("requests", rows.RequestRow, "run_id", "seq")
scores = _table("scores", rows.ScoreRow, "run_id", "sample_id")
images = _table("images", rows.ImageRow, "run_id", "sha256")
stalls = _table("stalls", rows.StallRow)
server_samples = _table("server_samples", rows.ServerSampleRow)
run_metrics = _table("run_metrics", rows.MetricRow, "run_id", "metric", "stat")
