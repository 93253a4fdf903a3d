"""A search at each of several lengths: their answers, and what the server did at each."""

from collections.abc import Sequence
from typing import Any, Self

import msgspec

from .run import Run, Statistics
from .sizing import Sizing
from .slo_result import Search


class LengthSearch(Search, frozen=True, kw_only=True):
    """The search at one pair of lengths. A length is None where the workload has no single one."""

    input_tokens: int | None
    output_tokens: int | None
    runs: list[int]

    @property
    def lengths(self) -> str:
        """Its lengths in words."""
        return lengths_name(self.input_tokens, self.output_tokens)

    def its_runs(self, runs: Sequence[Run]) -> list[Run]:
        """Return those of a command's runs that this search made."""
        return [run for run in runs if run.id in self.runs]

    def settled(self, runs: Sequence[Run]) -> Self:
        """Return it, but with no answer if some of its runs are no longer among these."""
        ids = [run.id for run in self.its_runs(runs)]
        if len(ids) == len(self.runs):
            return self
        gone = self.without_answer("The search has no answer, since some of its runs are gone.")
        return msgspec.structs.replace(gone, runs=ids)


class LengthCapacity(LengthSearch, frozen=True, kw_only=True):
    """The search at one pair of lengths, with what the server did at its answer. Rates are of all URLs together."""

    requests_per_second: float | None = None
    output_tokens_per_second: float | None = None
    ttft: Statistics | None = None
    tpot: Statistics | None = None
    latency: Statistics | None = None
    sizing: Sizing | None = None


# What `--search` concludes: one answer, or one for each pair of lengths.
Searched = Search | list[LengthSearch]


def lengths_name(input_tokens: int | None, output_tokens: int | None) -> str:
    """Return a pair of lengths in words, such as `256 tokens in and 128 out`."""
    if input_tokens and output_tokens:
        return f"{input_tokens:,} tokens in and {output_tokens:,} out"
    if input_tokens or output_tokens:
        return f"{input_tokens or output_tokens:,} tokens {'in' if input_tokens else 'out'}"
    return "the workload's own lengths"


def as_stored(searched: Searched) -> dict[str, Any]:
    """Return what a command's `search` column holds."""
    return searched.to_dict() if isinstance(searched, Search) else {"searches": [one.to_dict() for one in searched]}


def from_stored(column: dict[str, Any]) -> Searched:
    """Return the conclusion in a command's `search` column."""
    if "searches" in column:
        return [one.if_finished() for one in msgspec.convert(column["searches"], list[LengthSearch])]
    return msgspec.convert(column, Search).if_finished()
