"""What the store needs of a database. sqlite.py and postgres.py implement it."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from sqlalchemy import Connection, Select, Table

BATCH = 5000  # rows that are read at a time


class Database(Protocol):
    @property
    def name(self) -> str:
        """For messages. It holds no password."""

    def reading(self) -> AbstractContextManager[Connection]:
        """One snapshot."""

    def writing(self) -> AbstractContextManager[Connection]:
        """One transaction, which holds the write lock."""

    def batches(self, connection: Connection, query: Select[Any]) -> Iterator[Sequence[Sequence[Any]]]:
        """The rows of a large query of plain columns."""

    def claim_id(self, connection: Connection, table: Table, wanted: int) -> int:
        """An id for a new row: the wanted one, unless that or a higher one has ever been used."""

    def checkpoint(self) -> None: ...

    def close(self) -> None: ...
