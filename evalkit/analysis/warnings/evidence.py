"""What a run's warnings are drawn from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ...store.rows import FIDELITY, SCORING, RunRow, StallRow
from ..accuracy import Scores
from ..backlog import Backlog, backlog
from ..rows import Mask, Rows
from ..run import FailureGroup, PrefixCache, SloResult


@dataclass
class Evidence:
    """A run's stored rows, and the parts of its summary that warnings depend on."""

    run: RunRow
    rows: Rows
    stalls: Sequence[StallRow]
    scores: Scores
    failures: list[FailureGroup]
    cache: PrefixCache | None
    slo: SloResult | None = None  # set once the blockers are known, since it depends on them

    @property
    def ok(self) -> Rows:
        return self.rows.ok

    @cached_property
    def backlog(self) -> Backlog:
        return backlog(self.rows)

    @property
    def is_eval(self) -> bool:
        return bool(self.run.kind == "eval")

    @property
    def is_fidelity(self) -> bool:
        """Whether it belongs to `fidelity`, which repeats prompts on purpose and concludes nothing from their speed."""
        return self.run.kind in (FIDELITY, SCORING)

    @property
    def config(self) -> Mapping[str, Any]:
        return self.run.config or {}

    def count(self, chosen: Mask) -> str:
        """Return how many of the successful requests are chosen, as in `3 of 1,000`."""
        return f"{chosen.sum():,} of {len(self.ok):,}"
