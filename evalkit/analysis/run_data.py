"""A run's summary together with what it was computed from, for comparisons and charts."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .accuracy import Scores
from .rows import Rows
from .run import Run


@dataclass(frozen=True)
class RunData:
    run: Run
    rows: Rows
    config: Mapping[str, Any]
    scores: Scores = ()
    former_workload_hash: str | None = None  # None in a run of format 1, whose own hash is of that kind

    def same_workload(self, other: "RunData") -> bool:
        if self.run.workload_hash == other.run.workload_hash:
            return True
        old, new = (other, self) if self.former_workload_hash else (self, other)
        return old.former_workload_hash is None and old.run.workload_hash == new.former_workload_hash
