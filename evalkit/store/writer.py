"""Writes a run's rows from a thread, so that a slow or locked database holds nothing else up."""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from sqlalchemy import Connection, Table
from sqlalchemy.exc import DBAPIError

from . import queries, schema
from .database import Database, is_locked, transaction

_FLUSH_EVERY = 0.25  # what `kill -9` can lose
_TOUCH_EVERY = 5.0
_BATCH = 500

Row = dict[str, Any]


class Writer:
    """`error` is set if the database takes no more, as when the disk is full."""

    def __init__(self, database: Database, run_id: int, note: Callable[[str], None]) -> None:
        self.error: str | None = None
        self._database, self._run_id, self._note = database, run_id, note
        self._queue: deque[tuple[Table, Row, Row | None]] = deque()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="evalkit-writer", daemon=True)
        self._thread.start()

    def add_request(self, row: Row, score: Row | None = None) -> None:
        """A request and its score are committed together. The score replaces any earlier one of its sample."""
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
        self._thread.join()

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

    def _write(self, connection: Connection, batch: list[tuple[Table, Row, Row | None]]) -> None:
        touch = schema.runs.update().where(schema.runs.c.id == self._run_id)
        while True:
            try:
                with transaction(connection):
                    for table in (schema.requests, schema.stalls, schema.server_samples):
                        if rows := [row for target, row, _ in batch if target is table]:
                            connection.execute(table.insert(), rows)
                    queries.set_scores(connection, [score for *_, score in batch if score])
                    connection.execute(touch, {"updated_at": time.time(), "status": "running"})
            except DBAPIError as error:
                if not is_locked(error):
                    raise
                self._note(f"{self._database.path} is locked by another program; rows wait in memory until it is free.")
            else:
                return
