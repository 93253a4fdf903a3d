"""What a run's warnings are drawn from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..accuracy import Scores
from ..figures import PrefixCache
from ..rows import Rows


@dataclass(frozen=True)
class Evidence:
    run: Mapping[str, Any]
    rows: Rows
    stalls: Sequence[tuple[int, float, float]]
    scores: Scores
    cache: PrefixCache | None

    @property
    def is_eval(self) -> bool:
        return bool(self.run["kind"] == "eval")

    @property
    def config(self) -> Mapping[str, Any]:
        return self.run["config"] or {}
