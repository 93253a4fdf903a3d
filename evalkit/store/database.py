"""`Database`: what the store needs of SQLite and of PostgreSQL."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from weakref import WeakSet

import msgspec
from sqlalchemy import Connection, Engine, Select, Table, event
from sqlalchemy.engine import ExceptionContext
from sqlalchemy.exc import DBAPIError

from ..errors import EvalkitError
from . import queries


class Database(ABC):
    """A database of either kind. Its `name` is its path, or its URL without any password."""

    def __init__(self, name: str, engine: Engine) -> None:
        self.name, self.engine = name, engine
        # A copy has a transaction in each of two databases, and an error of either passes through both.
        faults = self._faults = WeakSet[DBAPIError]()

        @event.listens_for(engine, "handle_error")
        def add(context: ExceptionContext) -> None:
            if isinstance(context.sqlalchemy_exception, DBAPIError):
                faults.add(context.sqlalchemy_exception)

    @abstractmethod
    def reading(self) -> AbstractContextManager[Connection]:
        """Yield a connection that sees one snapshot, in the current format, although a run may be writing."""

    @abstractmethod
    def writing(self) -> AbstractContextManager[Connection]:
        """Yield a connection in one transaction, which holds the write lock. An older format is first migrated."""

    @abstractmethod
    def claim_id(self, connection: Connection, table: Table, wanted: int) -> int:
        """Return an id for a new row: the wanted one, unless that or a higher one has ever been used."""

    @abstractmethod
    def _refusal(self, error: Exception) -> EvalkitError:
        """Return the driver's error as its cause and its cure."""

    @contextmanager
    def _connected(self) -> Iterator[Connection]:
        try:
            with self.engine.connect() as connection:
                yield connection
        except DBAPIError as error:
            if error not in self._faults:
                raise
            raise self._refusal(error) from None

    def batches(self, connection: Connection, query: Select[Any]) -> Iterator[Sequence[Sequence[Any]]]:
        """Yield a large query's rows, a batch at a time."""
        with connection.execute(query.execution_options(yield_per=queries.BATCH)) as result:
            yield from result.partitions()

    def insert(self, connection: Connection, table: Table, rows: Sequence[msgspec.Struct]) -> None:
        """Insert a batch of typed rows."""
        queries.insert(connection, table, rows)
