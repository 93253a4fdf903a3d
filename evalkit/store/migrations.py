"""The database's format version, and the steps from each version to the next."""

from collections.abc import Callable
from typing import Any

from sqlalchemy import Column, Connection, Table

from .schema import metadata

APPLICATION_ID = 0x45564B54  # "EVKT"


def _missing_columns(connection: Connection, table: Table) -> list[Column[Any]]:
    present = set(connection.exec_driver_sql("SELECT name FROM pragma_table_info(?, 'main')", (table.name,)).scalars())
    return [column for column in table.columns if column.name not in present]


def _add_columns(connection: Connection) -> None:
    """For a format that only adds columns, which are null in the older rows."""
    for table in metadata.tables.values():
        for column in _missing_columns(connection, table):
            kind = column.type.compile(connection.dialect)
            connection.exec_driver_sql(f"ALTER TABLE {table.name} ADD COLUMN {column.name} {kind}")


# MIGRATIONS[n] takes format n + 1 to n + 2. Append only: each is what some user's file still needs.
MIGRATIONS: list[Callable[[Connection], None]] = [_add_columns]


def current_version() -> int:
    return len(MIGRATIONS) + 1


def upgrade(connection: Connection, version: int) -> None:
    """Bring a database of `version`, 0 if it is empty, up to date within the caller's transaction."""
    if version == 0:
        metadata.create_all(connection, checkfirst=False)
        connection.exec_driver_sql(f"PRAGMA application_id = {APPLICATION_ID}")
    else:
        for step in MIGRATIONS[version - 1 :]:
            step(connection)
    connection.exec_driver_sql(f"PRAGMA user_version = {current_version()}")


def present_as_current(connection: Connection) -> None:
    """Let one connection read an older format without changing the file, which may be read-only or shared.

    A temporary view hides the table of the same name.
    """
    for table in metadata.tables.values():
        if missing := _missing_columns(connection, table):
            nulls = ", ".join(f"NULL AS {column.name}" for column in missing)
            connection.exec_driver_sql(f"CREATE TEMP VIEW {table.name} AS SELECT *, {nulls} FROM main.{table.name}")
