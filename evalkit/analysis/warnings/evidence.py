"""What a run's warnings are drawn from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ...store.rows import FIDELITY, SCORING, RunRow, StallRow
from ..accuracy import Scores
from ..backlog import Backlog, backlog, backlog_when_stopped
from ..rows import Mask, Rows
from ..run import FailureGroup, PrefixCache
from ..slo_result import SloResult
from ..staging import Staging


@dataclass
class Evidence:
    """A run's stored rows, and the parts of its summary that warnings depend on."""

    run: RunRow
    rows: Rows
    stalls: Sequence[StallRow]
    scores: Scores
    failures: list[FailureGroup]
    cache: PrefixCache | None
    staging: Staging | None = None
    slo: SloResult | None = None  # set once the blockers are known, since it depends on them

    def __post_init__(self) -> None:
        self.ok = self.rows.ok
        self.config: Mapping[str, Any] = self.run.config or {}
        self.is_eval = self.run.kind == "eval"
        # `fidelity` repeats prompts on purpose, and concludes nothing from their speed.
        self.is_fidelity = self.run.kind in (FIDELITY, SCORING)

    @cached_property
    def backlog(self) -> Backlog:
        return self.backlog_of(self.rows)

    def backlog_of(self, rows: Rows) -> Backlog:
        """Return whether these requests of the run, such as one class's, piled up."""
        return backlog_when_stopped(rows) if self.run.stop_reason and not self.staging else backlog(rows, self.staging)

    def count(self, chosen: Mask) -> str:
        """Return how many of the successful requests are chosen, as in `3 of 1,000`."""
        return f"{chosen.sum():,} of {len(self.ok):,}"
