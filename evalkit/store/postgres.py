"""What is specific to PostgreSQL: connecting, one writer at a time, and where it keeps the format's version."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import Connection, NullPool, Table, create_engine, func, inspect, select

from .. import postgres_url
from ..errors import EvalkitError, need
from . import migrations, schema
from .database import Database

_WRITE_LOCK = 0x45564B54  # "EVKT"
_CONNECT_SECONDS = 10
_FORMAT = "evalkit_format"


class Postgres(Database):
    """A shared database. Finished runs are copied into it; a live run never writes to it."""

    def __init__(self, url: str, *, create: bool) -> None:
        psycopg = need("psycopg", "postgres")
        name, options = postgres_url.split(url)
        if "connect_timeout" not in url and "PGCONNECT_TIMEOUT" not in os.environ:
            options["connect_timeout"] = str(_CONNECT_SECONDS)
        engine = create_engine(
            "postgresql+psycopg://",
            creator=lambda: psycopg.connect(name, client_encoding="utf8", **options),
            poolclass=NullPool,
        )
        super().__init__(name, engine)
        if not create:
            with self.reading():
                pass

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        with self._connected() as connection:
            if not (version := self._version(connection)):
                raise EvalkitError(f"{self.name} holds no runs. Send some there with `evalkit export --output`.")
            migrations.present_as_current(connection, version)
            connection.commit()
            connection.execution_options(isolation_level="REPEATABLE READ", postgresql_readonly=True)
            yield connection

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        with self._connected() as connection, connection.begin():
            connection.execute(select(func.pg_advisory_xact_lock(_WRITE_LOCK)))
            if (version := self._version(connection)) < (current := migrations.current_version()):
                migrations.upgrade(connection, version)
                connection.exec_driver_sql(f"DROP TABLE IF EXISTS {_FORMAT}")
                connection.exec_driver_sql(f"CREATE TABLE {_FORMAT} AS SELECT {current} AS version")
            yield connection

    def claim_id(self, connection: Connection, table: Table, wanted: int) -> int:
        sequence = func.pg_get_serial_sequence(table.name, "id")
        claim = func.setval(sequence, func.greatest(func.nextval(sequence), wanted))
        return int(connection.execute(select(claim)).scalar_one())

    def _refusal(self, error: Exception) -> EvalkitError:
        cause = " ".join(str(getattr(error, "orig", error)).partition("\n")[0].split()).rstrip(".")
        return EvalkitError(
            f"The database {self.name} cannot be used: {cause}. Check the URL, the server, and the user's rights."
        )

    def _version(self, connection: Connection) -> int:
        tables = inspect(connection).get_table_names()
        if _FORMAT not in tables:
            if taken := sorted(schema.metadata.tables.keys() & set(tables)):
                raise EvalkitError(f"{self.name} has another program's table {taken[0]}. Use an empty database.")
            return 0
        version = int(connection.exec_driver_sql(f"SELECT version FROM {_FORMAT}").scalar_one())
        if version > migrations.current_version():
            raise EvalkitError(f"{self.name} was written by a newer evalkit (format {version}). Upgrade evalkit.")
        return version
