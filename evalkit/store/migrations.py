"""The database's format version, and the steps from each version to the next."""

from collections.abc import Callable

from sqlalchemy import Connection

from .schema import metadata

APPLICATION_ID = 0x45564B54  # "EVKT"

# MIGRATIONS[n] takes format n + 1 to n + 2. Append only: each is what some user's file still needs.
MIGRATIONS: list[Callable[[Connection], None]] = []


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
