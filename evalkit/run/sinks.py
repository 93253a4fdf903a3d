"""Sinks are handed each row, outside the loop that receives them, so a slow one holds up no request."""

from typing import TYPE_CHECKING, Protocol

from ..load.record import Record
from ..store.rows import RequestRow

if TYPE_CHECKING:  # the probe does not wait for SQLAlchemy
    from ..store.sqlite import Writer


class Sink(Protocol):
    """Something that is handed each row of a run."""

    def add(self, row: RequestRow, record: Record) -> None:
        """Take one request's row. `record` has the reply as it came, neither redacted nor cut."""

    def tick(self) -> str | None:
        """Do periodic work, and return any reason to abort the run. It is also called after `close`."""

    def close(self) -> None: ...


class StoreSink:
    """Stores each row. Every run has one, or a subclass that does more with it."""

    def __init__(self, writer: "Writer") -> None:
        self._writer = writer

    def add(self, row: RequestRow, record: Record) -> None:
        self._writer.add(row)

    def tick(self) -> str | None:
        return self._writer.problem

    def close(self) -> None:
        self._writer.close()

    @property
    def is_busy(self) -> bool:
        """Whether work is put off until later ticks. A run ends when that is done, unless it is interrupted."""
        return False
