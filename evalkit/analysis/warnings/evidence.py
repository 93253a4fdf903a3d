"""What a run's warnings are drawn from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...store.rows import RunRow, StallRow
from ..accuracy import Scores
from ..rows import Rows
from ..run import PrefixCache


@dataclass(frozen=True)
class Evidence:
    run: RunRow
    rows: Rows
    stalls: Sequence[StallRow]
    scores: Scores
    cache: PrefixCache | None

    @property
    def is_eval(self) -> bool:
        return bool(self.run.kind == "eval")

    @property
    def config(self) -> Mapping[str, Any]:
        return self.run.config or {}
