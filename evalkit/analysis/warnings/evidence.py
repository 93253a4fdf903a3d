"""What a run's warnings are drawn from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...store.rows import FIDELITY, SCORING, RunRow, StallRow
from ..accuracy import Scores
from ..rows import Rows
from ..run import FailureGroup, PrefixCache, SloResult


@dataclass(frozen=True)
class Evidence:
    run: RunRow
    rows: Rows
    stalls: Sequence[StallRow]
    scores: Scores
    failures: Sequence[FailureGroup]
    cache: PrefixCache | None
    slo: SloResult | None

    @property
    def is_eval(self) -> bool:
        return bool(self.run.kind == "eval")

    @property
    def is_fidelity(self) -> bool:
        """It repeats its prompts on purpose, and draws no conclusion from their speed."""
        return self.run.kind in (FIDELITY, SCORING)

    @property
    def config(self) -> Mapping[str, Any]:
        return self.run.config or {}
