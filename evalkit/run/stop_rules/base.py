"""What a stop rule is."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from ...store.rows import RequestRow


class StopReason(NamedTuple):
    """Why a stop rule ends a run."""

    text: str
    abort: bool = True  # otherwise the requests in flight finish, and the run is complete


class RunView(Protocol):
    """What a rule may know of its run, beside the rows."""

    @property
    def planned_requests(self) -> int | None:
        """How many will be measured, if that is known. It may change until the warm-up has ended."""

    def has_in_flight(self, due_before: float) -> bool:
        """Return whether a request that was due before this Unix time is still going on."""


class StopRule:
    """Watches a run's rows, except attempts that are retried. It runs in the receive loop, so it must be quick."""

    def observe(self, row: RequestRow) -> StopReason | None:
        """Take in a row, and return a reason if the run should end."""
        raise NotImplementedError

    def conclude(self) -> StopReason | None:
        """Return any reason to abort, now that the last request has ended."""
        return None


MakeStopRule = Callable[[RunView], StopRule]  # a rule keeps count, so each run has its own
