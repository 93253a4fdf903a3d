"""Writes a run's rows from a thread, so that a slow or locked database holds nothing else up."""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from sqlalchemy import Connection, Table
from sqlalchemy.exc import DBAPIError

from . import liveness, queries, schema
from .database import Database, is_locked, lock

_FLUSH_EVERY = 0.25  # what `kill -9` can lose
_TOUCH_EVERY = 5.0
_BATCH = 500
_LAST_CHANCE = 1.0  # seconds for the waiting rows, once the user has asked to leave
_INTERRUPTED = {"status": "interrupted"}

Row = dict[str, Any]


class Writer:
    """`error` is set if the database takes no more, as when the disk is full."""

    def __init__(self, database: Database, run_id: int, note: Callable[[str], None]) -> None:
        self.error: str | None = None
        self._database, self._run_id, self._note = database, run_id, note
        self._queue: deque[tuple[Table, Row, Row | None]] = deque()
        self._closing, self._stopped = threading.Event(), threading.Event()
        self._abandoned_at: float | None = None
        self._requests_added = self._requests_stored = 0
        self._thread = threading.Thread(target=self._run, name="evalkit-writer", daemon=True)
        self._thread.start()

    def add_request(self, row: Row, score: Row | None = None) -> None:
        """A request and its score are committed together. The score replaces any earlier one of its sample."""
        self._requests_added += 1
        self._add(schema.requests, row, score and score | {"run_id": self._run_id})

    def add_stall(self, row: Row) -> None:
        self._add(schema.stalls, row)

    def add_samples(self, at: float, samples: list[tuple[str, str, float]]) -> None:
        for metric, kind, value in samples:
            self._add(schema.server_samples, {"time": at, "metric": metric, "kind": kind, "value": value})

    def _add(self, table: Table, row: Row, score: Row | None = None) -> None:
        row["run_id"] = self._run_id
        self._queue.append((table, row, score))

    def close(self) -> None:
        self._closing.set()
        self._stopped.wait()

    def abandon(self) -> int:
        """Leave without waiting for a lock. Returns how many requests are not stored.

        A Python program lives on, so the run is marked as interrupted once the database is free.
        """
        self._closing.set()
        self._stopped.wait(_LAST_CHANCE)
        self._abandoned_at = time.time()
        liveness.abandon(self._abandoned_at)
        threading.Thread(target=self._mark_interrupted, name="evalkit-writer", daemon=True).start()
        return self._requests_added - self._requests_stored

    def _mark_interrupted(self) -> None:
        runs = schema.runs
        untouched = (
            (runs.c.id == self._run_id) & (runs.c.status == "running") & (runs.c.updated_at <= self._abandoned_at)
        )
        with suppress(DBAPIError, OSError), self._database.connect() as connection:
            while not self._attempt(
                connection, lambda: connection.execute(runs.update().where(untouched), _INTERRUPTED)
            ):
                pass

    def _run(self) -> None:
        try:
            with self._database.connect() as connection:
                touched, last = time.monotonic(), False
                while not last:
                    last = self._closing.wait(_FLUSH_EVERY)
                    while self._queue or time.monotonic() - touched > _TOUCH_EVERY:
                        batch = [self._queue.popleft() for _ in range(min(len(self._queue), _BATCH))]
                        self._write(connection, batch)
                        touched = time.monotonic()
                        if len(batch) < _BATCH and not last:
                            break
        except Exception as error:
            self.error = str(getattr(error, "orig", None) or error)
        finally:
            self._stopped.set()

    def _write(self, connection: Connection, batch: list[tuple[Table, Row, Row | None]]) -> None:
        def insert() -> None:
            if self._abandoned_at is not None:  # they were counted as lost, and the run may have been resumed
                return
            for table in (schema.requests, schema.stalls, schema.server_samples):
                if rows := [row for target, row, _ in batch if target is table]:
                    connection.execute(table.insert(), rows)
            queries.set_scores(connection, [score for *_, score in batch if score])
            queries.update_run(connection, self._run_id, status="running")

        while not self._attempt(connection, insert):
            self._note(f"{self._database.path} is locked by another program; rows wait in memory until it is free.")
        self._requests_stored += sum(table is schema.requests for table, _, _ in batch)

    @staticmethod
    def _attempt(connection: Connection, work: Callable[[], object]) -> bool:
        """One transaction. False if the database is locked."""
        try:
            with connection.begin():
                lock(connection)
                work()
        except DBAPIError as error:
            if not is_locked(error):
                raise
            return False
        return True
