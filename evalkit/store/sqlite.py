"""What is specific to SQLite: its file, log and locks, and the thread that writes a live run's rows to it."""

import json
import os
import shlex
import sqlite3
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import msgspec
from sqlalchemy import JSON, Connection, NullPool, Select, Table, create_engine
from sqlalchemy.exc import DBAPIError

from ..errors import EvalkitError
from ..load.threads import give_way
from . import migrations, queries, schema
from .database import Database
from .rows import ImageRow, RequestRow, ScoreRow, ServerSampleRow, StallRow

_APPLICATION_ID = 0x45564B54  # "EVKT"
_BUSY_SECONDS = 30.0
_QUIET_SECONDS = 1.0  # SQLite's own wait cannot be interrupted or announced, so a long one is made of these
# WAL needs shared memory, which these cannot give to processes on several machines.
_NETWORK_FILE_SYSTEMS = (
    *("nfs", "lustre", "gpfs", "cifs", "smb", "ceph", "beegfs", "wekafs", "afs", "afpfs", "webdav", "fuse.", "macfuse"),
    *("9p", "virtiofs", "fakeowner"),  # a host's folder, as a container in a virtual machine sees it
)
_FLUSH_EVERY = 0.25  # what `kill -9` can lose
_TOUCH_EVERY = 5.0  # seconds between writes, by which another machine can tell that the run is alive
_ROWS_AT_ONCE = 500
_LAST_CHANCE = 1.0  # seconds for the waiting rows, once the user has asked to leave

_Row = RequestRow | ScoreRow | ImageRow | StallRow | ServerSampleRow


def _is_locked(error: BaseException) -> bool:
    code = getattr(getattr(error, "orig", error), "sqlite_errorcode", 0)
    return code & 0xFF in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED)


def is_ours(path: Path) -> bool:
    """Return whether the file is one of evalkit's databases, of any format."""
    try:
        SQLite(str(path), create=False, note=lambda _: None)
    except EvalkitError:
        with suppress(OSError), path.open("rb") as file:  # such as one of a newer format
            return file.read(72)[68:] == _APPLICATION_ID.to_bytes(4)
        return False
    return True


def on_network(folder: Path) -> bool:
    """Return whether the folder is on a network file system."""
    import psutil

    mounts: list[Any] = []
    with suppress(OSError):  # a bare chroot has no list of them
        mounts = [mount for mount in psutil.disk_partitions(all=True) if folder.is_relative_to(mount.mountpoint)]
    mounts.sort(key=lambda mount: len(mount.mountpoint))  # of two at one place, the later hides the earlier
    return bool(mounts) and mounts[-1].fstype.startswith(_NETWORK_FILE_SYSTEMS)


class SQLite(Database):
    """A database file. Reading never changes it, and the first write brings an older format up to date."""

    def __init__(self, path: str, *, create: bool, note: Callable[[str], None]) -> None:
        engine = create_engine("sqlite://", creator=self._connect, poolclass=NullPool, json_serializer=_as_json)
        super().__init__(path, engine)
        self.path, self._create, self._note = Path(path), create, note
        self._held_open: sqlite3.Connection | None = None
        self._writes = False
        try:
            self._prepare_to_write() if create else self._prepare_to_read()
        except (DBAPIError, sqlite3.Error, OSError) as error:
            self.close()
            raise self._refusal(error) from error

    def close(self) -> None:
        if self._writes:
            self.checkpoint()
        if self._held_open:
            self._held_open.close()

    def checkpoint(self) -> None:
        """Move the log into the main file, so that a copy of that file alone has everything so far."""
        with suppress(sqlite3.Error), closing(self._open()) as connection:
            _, logged, moved = connection.execute("PRAGMA wal_checkpoint(FULL)").fetchone()
            if moved < logged:
                self._note(
                    f"Another program is using {self.path}, so the newest rows are still in {self.path.name}-wal. "
                    "To copy the database now, copy that file too."
                )

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        with self._connected() as connection:
            connection.exec_driver_sql("BEGIN")
            migrations.present_as_current(connection, self._version(connection))
            yield connection

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        self._writes = True
        with self._connected() as connection, connection.begin():
            self._wait_for(lambda: _lock(connection))
            if (version := self._version(connection)) < migrations.current_version():
                migrations.upgrade(connection, version)
                _add_triggers(connection)
                connection.exec_driver_sql(f"PRAGMA application_id = {_APPLICATION_ID}")
                connection.exec_driver_sql(f"PRAGMA user_version = {migrations.current_version()}")
            yield connection

    def batches(self, connection: Connection, query: Select[Any]) -> Iterator[Sequence[Sequence[Any]]]:
        """Yield a large query's rows from the driver's cursor. Wrapping each would take longer than reading it."""
        with connection.execute(query) as result:
            yield from iter(partial(result.cursor.fetchmany, queries.BATCH), [])

    def insert(self, connection: Connection, table: Table, rows: Sequence[msgspec.Struct]) -> None:
        """Insert rows through the driver, since SQLAlchemy's handling of each value would cost more than storing it."""
        if not rows:
            return
        values = [list(msgspec.structs.astuple(row)) for row in rows]
        for place, column in enumerate(table.columns):
            if isinstance(column.type, JSON):
                for cells in values:
                    cells[place] = None if cells[place] is None else _as_json(cells[place])
        names, marks = ", ".join(table.columns.keys()), ", ".join("?" for _ in table.columns)
        connection.exec_driver_sql(f"INSERT INTO {table.name} ({names}) VALUES ({marks})", list(map(tuple, values)))

    def claim_id(self, connection: Connection, table: Table, wanted: int) -> int:
        used = connection.exec_driver_sql("SELECT seq FROM sqlite_sequence WHERE name = ?", (table.name,)).scalar()
        return max(wanted, int(used or 0) + 1)

    def _wait_for(self, attempt: Callable[[], object]) -> object:
        deadline = time.monotonic() + _BUSY_SECONDS
        while True:
            try:
                return attempt()
            except (DBAPIError, sqlite3.Error) as error:
                if not _is_locked(error) or time.monotonic() > deadline:
                    raise
                self._note(f"{self.path} is locked by another program. Waiting up to {_BUSY_SECONDS:g} s for it.")

    def _access(self) -> str:
        """Return how to open the file. WAL makes two more beside it, and another user's would lock the owner out."""
        if self._create:
            return "mode=rwc"
        file = self.path.resolve()
        ours = os.geteuid() in (0, file.stat().st_uid)  # SQLite gives what root makes to the file's owner
        may_write = self._writes or (ours and os.access(file, os.W_OK) and os.access(file.parent, os.W_OK))
        if may_write or Path(f"{file}-wal").exists() or not self._in_wal_mode:
            return "mode=rw"
        return "immutable=1"

    @cached_property
    def _in_wal_mode(self) -> bool:
        with self.path.open("rb") as file:
            return file.read(19)[18:] == b"\x02"

    def _open(self) -> sqlite3.Connection:
        uri = f"{self.path.resolve().as_uri()}?{self._access()}"
        return sqlite3.connect(uri, _QUIET_SECONDS, isolation_level=None, check_same_thread=False, uri=True)

    def _connect(self) -> sqlite3.Connection:
        connection = self._open()
        self._wait_for(lambda: connection.execute("PRAGMA schema_version").fetchall())
        connection.execute(f"PRAGMA busy_timeout = {_BUSY_SECONDS * 1000:.0f}")
        connection.execute("PRAGMA foreign_keys = ON")
        if connection.execute("PRAGMA journal_mode").fetchone()[0] == "wal":
            connection.execute("PRAGMA synchronous = NORMAL")
        return connection

    def _version(self, connection: Connection) -> int:
        owner, version, tables = connection.exec_driver_sql(
            "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        ).one()
        if owner != _APPLICATION_ID and (owner or version or tables):
            raise EvalkitError(f"{self.path} is another program's database. Choose another file with --db.")
        if version > migrations.current_version():
            raise EvalkitError(
                f"{self.path} was written by a newer evalkit (format {version}). Upgrade, or choose another --db."
            )
        return int(version)

    def _prepare_to_read(self) -> None:
        if not self.path.exists():
            raise EvalkitError(f"There is no database at {self.path}. Run `evalkit perf` first, or give --db.")
        with self.reading() as connection:
            if not self._version(connection):
                raise EvalkitError(f"{self.path} holds no runs. Run `evalkit perf` first, or give another --db.")

    def _prepare_to_write(self) -> None:
        folder = self.path.resolve().parent
        folder.mkdir(parents=True, exist_ok=True)
        with self.reading():
            pass  # which refuses a file that is not ours, before anything in it is changed
        # Held open, or the log would be folded in and deleted after each of our transactions.
        self._held_open = self._open()
        mode = "DELETE" if on_network(folder) else "WAL"
        deadline = time.monotonic() + 2.5
        while time.monotonic() < deadline:  # a change of mode does not always wait for a lock
            try:
                self._held_open.execute(f"PRAGMA journal_mode = {mode}")
                break
            except sqlite3.OperationalError as error:
                if not _is_locked(error):
                    break  # this file system has no WAL; the rollback journal serves
                time.sleep(0.05)
        with self.writing():
            pass  # which creates or migrates the tables
        with suppress(sqlite3.OperationalError):
            self._held_open.execute("SELECT count(*) FROM sqlite_master").fetchall()

    def _refusal(self, error: Exception) -> EvalkitError:
        cause = getattr(error, "orig", None) or getattr(error, "strerror", None) or error
        if _is_locked(error):
            return EvalkitError(
                f"{self.path} is locked by another program. End its transaction, or choose another --db."
            )
        beside = [Path(f"{self.path}{suffix}") for suffix in ("-wal", "-shm")]
        if foreign := [file.name for file in beside if file.exists() and not os.access(file, os.W_OK)]:
            return EvalkitError(
                f"{self.path} cannot be written, as {' and '.join(foreign)} beside it belong to another user. "
                "Have that user close the database and remove them, or choose another --db."
            )
        if "readonly database" in str(cause):
            return EvalkitError(
                f"The database {self.path} is read-only. Choose another --db. To resume or rescore its runs there, "
                f"first copy them with `evalkit import {shlex.quote(str(self.path))}`."
            )
        return EvalkitError(f"The database {self.path} cannot be used: {cause}. Check it, or choose another --db.")


def _lock(connection: Connection) -> None:
    """Begin with the write lock, since a read lock that must be raised later cannot wait for it. Waits briefly."""
    connection.exec_driver_sql(f"PRAGMA busy_timeout = {_QUIET_SECONDS * 1000:.0f}")
    connection.exec_driver_sql("BEGIN IMMEDIATE")
    connection.exec_driver_sql(f"PRAGMA busy_timeout = {_BUSY_SECONDS * 1000:.0f}")


def _try_writing(connection: Connection, work: Callable[[], object]) -> bool:
    """Do the work in one transaction, or return False if a brief wait did not get the lock."""
    try:
        with connection.begin():
            _lock(connection)
            work()
    except DBAPIError as error:
        if not _is_locked(error):
            raise
        return False
    return True


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _add_triggers(connection: Connection) -> None:
    """Add the triggers that discard a stored summary when its rows change, also by the user's own SQL."""
    discard = "UPDATE runs SET summary = NULL, summary_version = NULL WHERE id = {} AND summary_version IS NOT NULL;"
    create = "CREATE TRIGGER IF NOT EXISTS {0}_{1} AFTER {1} ON {0} WHEN {2} BEGIN {3} END".format
    unless_stored = "new.summary_version IS old.summary_version"
    connection.exec_driver_sql(create("runs", "update", unless_stored, discard.format("new.id")))
    for table in (schema.requests, schema.scores, schema.stalls, schema.server_samples):
        for change, run_id in (("insert", "new.run_id"), ("update", "new.run_id"), ("delete", "old.run_id")):
            summarized = f"(SELECT summary_version FROM runs WHERE id = {run_id}) IS NOT NULL"
            steps = f"{discard.format(run_id)} DELETE FROM run_metrics WHERE run_id = {run_id};"
            connection.exec_driver_sql(create(table.name, change, summarized, steps))


class Writer:
    """Writes one run's rows from a thread, so that a slow or locked database holds nothing else up.

    `problem` is set if the database takes no more, as when the disk is full.
    """

    def __init__(self, database: SQLite, run_id: int, note: Callable[[str], None]) -> None:
        self.problem: str | None = None
        self._database, self._run_id, self._note = database, run_id, note
        self._queue: deque[_Row] = deque()
        self._closing, self._stopped = threading.Event(), threading.Event()
        self._abandoned_at: float | None = None
        self._requests_added = self._requests_stored = 0
        self._thread = threading.Thread(target=self._run, name="evalkit-writer", daemon=True)
        self._thread.start()

    def add(self, row: _Row) -> None:
        """Queue a row. A score replaces any earlier one of its sample."""
        row.run_id = self._run_id
        if isinstance(row, RequestRow):
            self._requests_added += 1
        self._queue.append(row)

    @property
    def unstored(self) -> int:
        """The number of requests that were added, and are not stored."""
        return self._requests_added - self._requests_stored

    def close(self) -> None:
        """Wait until every row is stored."""
        self._closing.set()
        self._stopped.wait()

    def abandon(self) -> int:
        """Leave without waiting for a lock. Returns how many requests are not stored.

        A Python program lives on, so the run is marked as interrupted once the database is free.
        """
        self._closing.set()
        self._stopped.wait(_LAST_CHANCE)
        self._abandoned_at = time.time()
        queries.abandon(self._abandoned_at)
        threading.Thread(target=self._mark_interrupted, name="evalkit-writer", daemon=True).start()
        return self.unstored

    def _mark_interrupted(self) -> None:
        runs = schema.runs
        untouched = (runs.c.status == "running") & (runs.c.updated_at <= self._abandoned_at)
        mark = runs.update().where(runs.c.id == self._run_id, untouched).values(status="interrupted")
        with suppress(DBAPIError, OSError), self._database.engine.connect() as connection:
            while not _try_writing(connection, lambda: connection.execute(mark)):
                pass

    def _run(self) -> None:
        give_way()
        try:
            with self._database.engine.connect() as connection:
                touched, last = time.monotonic(), False
                while not last:
                    last = self._closing.wait(_FLUSH_EVERY)
                    while self._queue or time.monotonic() - touched > _TOUCH_EVERY:
                        batch = [self._queue.popleft() for _ in range(min(len(self._queue), _ROWS_AT_ONCE))]
                        self._write(connection, batch)
                        touched = time.monotonic()
                        if len(batch) < _ROWS_AT_ONCE and not last:
                            break
        except Exception as error:
            self.problem = f"the database takes no more rows ({getattr(error, 'orig', None) or error})"
        finally:
            self._stopped.set()

    def _write(self, connection: Connection, batch: list[_Row]) -> None:
        def insert() -> None:
            if self._abandoned_at is not None:  # they were counted as lost, and the run may have been resumed
                return
            for kind in (RequestRow, StallRow, ServerSampleRow):
                self._database.insert(connection, schema.TABLES[kind], [row for row in batch if isinstance(row, kind)])
            queries.replace_scores(connection, [row for row in batch if isinstance(row, ScoreRow)])
            if images := [msgspec.structs.asdict(row) for row in batch if isinstance(row, ImageRow)]:
                connection.execute(schema.images.insert().prefix_with("OR IGNORE"), images)  # a resume may repeat one
            queries.update_run(connection, self._run_id, status="running")

        while not _try_writing(connection, insert):
            self._note(f"{self._database.path} is locked by another program; rows wait in memory until it is free.")
        self._requests_stored += sum(isinstance(row, RequestRow) for row in batch)
