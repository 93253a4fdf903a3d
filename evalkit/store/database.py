"""Opens the database, or refuses it with the reason."""

import json
import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from sqlalchemy import Connection, NullPool, create_engine
from sqlalchemy.exc import DBAPIError

from ..errors import EvalkitError
from . import migrations

_BUSY_SECONDS = 30.0
# WAL needs shared memory, which these cannot give to processes on several machines.
_NETWORK_FILE_SYSTEMS = ("nfs", "lustre", "gpfs", "cifs", "smb", "ceph", "beegfs", "wekafs", "9p", "afs", "fuse.")


def is_locked(error: BaseException) -> bool:
    code = getattr(getattr(error, "orig", error), "sqlite_errorcode", 0)
    return code & 0xFF in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED)


def on_network(folder: Path, mounts: Path = Path("/proc/mounts")) -> bool:
    try:
        table = [line.split()[1:3] for line in mounts.read_text(errors="replace").splitlines()]
    except OSError:
        return False
    above = [
        (len(point), i, kind)
        for i, (point, kind) in enumerate(table)
        if folder.is_relative_to(point.replace("\\040", " "))
    ]
    return bool(above) and max(above)[2].startswith(_NETWORK_FILE_SYSTEMS)


class Database:
    def __init__(self, path: str, *, create: bool = False) -> None:
        self.path = Path(path)
        self._query = "mode=rwc" if create else "mode=rw"
        self._engine = create_engine(
            "sqlite://",
            creator=self._connect,
            poolclass=NullPool,
            json_serializer=lambda value: json.dumps(value, ensure_ascii=False),
        )
        self._keeper: sqlite3.Connection | None = None
        try:
            self._prepare_to_write() if create else self._prepare_to_read()
        except (DBAPIError, sqlite3.Error, OSError) as error:
            self.close()
            raise self._refusal(error) from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._keeper:
            self._keeper.close()

    def connect(self) -> Connection:
        return self._engine.connect()

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        """One snapshot, although a run may be writing."""
        try:
            with self.connect() as connection:
                connection.exec_driver_sql("BEGIN")
                yield connection
        except DBAPIError as error:
            raise self._refusal(error) from error

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        try:
            with self.connect() as connection, transaction(connection):
                yield connection
        except DBAPIError as error:
            raise self._refusal(error) from error

    def _connect(self) -> sqlite3.Connection:
        uri = f"{self.path.resolve().as_uri()}?{self._query}"
        connection = sqlite3.connect(uri, _BUSY_SECONDS, isolation_level=None, check_same_thread=False, uri=True)
        connection.execute("PRAGMA foreign_keys = ON")
        if connection.execute("PRAGMA journal_mode").fetchone()[0] == "wal":
            connection.execute("PRAGMA synchronous = NORMAL")
        return connection

    def _version(self, connection: Connection) -> int:
        owner, version, tables = connection.exec_driver_sql(
            "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        ).one()
        if owner != migrations.APPLICATION_ID and (owner or version or tables):
            raise EvalkitError(f"{self.path} is another program's database. Choose another file with --db.")
        if version > migrations.current_version():
            raise EvalkitError(
                f"{self.path} was written by a newer evalkit (format {version}). Upgrade, or choose another --db."
            )
        return int(version)

    def _upgrade(self) -> None:
        with self.writing() as connection:
            migrations.upgrade(connection, self._version(connection))

    def _prepare_to_read(self) -> None:
        if not self.path.exists():
            raise EvalkitError(f"There is no database at {self.path}. Run `evalkit perf` first, or give --db.")
        if not os.access(self.path.resolve().parent, os.W_OK) and not Path(f"{self.path}-wal").exists():
            self._query = "immutable=1"  # WAL mode would have to make files beside it
        with self.reading() as connection:
            version = self._version(connection)
        if version == 0:
            raise EvalkitError(f"{self.path} holds no runs. Run `evalkit perf` first, or give another --db.")
        if version < migrations.current_version():
            self._upgrade()

    def _prepare_to_write(self) -> None:
        folder = self.path.resolve().parent
        folder.mkdir(parents=True, exist_ok=True)
        with self.reading() as connection:
            self._version(connection)  # before anything is changed in a file that may not be ours
        # Held open, or the log would be folded in and deleted after each of our transactions.
        self._keeper = self._connect()
        mode = "DELETE" if on_network(folder) else "WAL"
        for _ in range(50):  # a change of mode does not wait for a lock
            try:
                self._keeper.execute(f"PRAGMA journal_mode = {mode}")
                break
            except sqlite3.OperationalError as error:
                if not is_locked(error):
                    break  # this file system has no WAL; the rollback journal serves
                time.sleep(0.05)
        self._upgrade()
        with suppress(sqlite3.OperationalError):
            self._keeper.execute("SELECT count(*) FROM sqlite_master").fetchall()

    def _refusal(self, error: Exception) -> EvalkitError:
        cause = getattr(error, "orig", None) or getattr(error, "strerror", None) or error
        if is_locked(error):
            return EvalkitError(
                f"{self.path} is locked by another program. End its transaction, or choose another --db."
            )
        return EvalkitError(f"The database {self.path} cannot be used: {cause}. Check it, or choose another --db.")


@contextmanager
def transaction(connection: Connection) -> Iterator[None]:
    """Takes the write lock first, since a read lock that must be raised later cannot wait for it."""
    with connection.begin():
        connection.exec_driver_sql("BEGIN IMMEDIATE")
        yield
