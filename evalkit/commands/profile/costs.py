"""Fits an engine's costs to the work that a server was seen to do."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from evalkit_server.engine_model import Profile

from ...analysis.explanation.costs import fit, fit_subsets
from ...analysis.values import Floats
from .work import BATCHES, SIZES, Work

# Each cost, with the amount of work that it is the price of.
_ALWAYS = {
    "step_ms": "steps",
    "ms_per_context_token": "context_tokens",
    "ms_per_prefill_token": "prefill_tokens",
    "ms_per_sequence": "sequences",
}
_OPTIONAL = {
    "ms_per_prefill_pair": "prefill_pairs",
    "ms_per_prompt": "prompts",
    "delay_ms": "delayed",
    "delay_ms_per_token": "delayed_tokens",
}
_SEQUENCES, _PAIRS = "ms_for_sequences", "ms_per_prefill_pair_below"
# Each table by size, with the cost whose place it takes, the work up to each size, and those sizes.
_TABLES = {
    _SEQUENCES: ("ms_per_sequence", "sequences_up_to", BATCHES),
    "ms_for_prefill_tokens": ("ms_per_prefill_token", "tokens_up_to", SIZES),
    _PAIRS: ("ms_per_prefill_pair", "pairs_below", SIZES),
}
_DELAYS = ("delay_ms", "delay_ms_per_token")
_AMOUNTS = _ALWAYS | _OPTIONAL
# An optional term is kept only if it lowers the error on each load, of a fit to the others, by this fraction of that
# error, and by this fraction of the time itself. Less would be a fit to noise.
_GAIN, _LEAST_GAIN = 0.05, 0.001
_LEAST_STEP_MS = 0.001
_LEAST_CONTEXT = 100  # tokens; more than a chat template has
_ONE = 1.5  # a batch below this is one sequence, whatever a stretch's edges add
# The part of a term's amounts that must not follow from those of the others.
_SEPARATE, _SEPARATE_ENOUGH_TO_TRY = 0.25, 0.1


class Sized(NamedTuple):
    """One entry of a table by size."""

    table: str
    size: int


Term = str | Sized


def _is_a_gain(before: float, after: float) -> bool:
    return before - after >= max(_GAIN * before, _LEAST_GAIN)


class Observations:
    """The work of several loads. Each load has the same weight, however many stretches it has."""

    def __init__(self, loads: Sequence[Sequence[Work]]) -> None:
        loads = [load for load in loads if load]
        amounts = zip(*(work for load in loads for work in load), strict=True)
        self._work = dict(zip(Work._fields, map(np.array, amounts), strict=True))
        self._loads = np.repeat(np.arange(len(loads)), [len(load) for load in loads])
        self._seconds = self._work["seconds"]
        self._batch = float((self._work["sequences"] / self._work["steps"]).max())  # the largest
        # A long stretch is more exact than a short one, but a short one may be the only one at its batch.
        weights = np.sqrt(self._seconds)
        self._weights = weights / np.bincount(self._loads, weights)[self._loads]

    def _columns(self, terms: Sequence[Term]) -> dict[Term, Floats]:
        work = self._work
        columns: dict[Term, Floats] = {
            name: work[amount] for name, amount in _AMOUNTS.items() if name in (*_ALWAYS, *terms)
        }
        if self._batch <= _ONE:  # with one slot, a sequence is a step
            del columns["ms_per_sequence"]
        for table, (cost, amount, sizes) in _TABLES.items():
            kept = [size for size in sizes if Sized(table, size) in terms]
            brackets = np.diff(work[amount][:, list(map(sizes.index, kept))], prepend=0)
            if cost in columns:
                columns[cost] = columns[cost] - brackets.sum(axis=1)
            if table != _PAIRS:  # a curve is fitted by its points, so that it may fall but never turns negative
                brackets = -np.diff(brackets / np.diff(kept, prepend=0), append=0)
            columns |= {Sized(table, size): brackets[:, place] for place, size in enumerate(kept)}
        return columns

    def error(self, terms: Sequence[Term]) -> float:
        """Return the mean relative error on each load, of a fit to all the others."""
        amounts = np.column_stack(list(self._columns(terms).values())) / self._seconds[:, None]
        others = self._loads != np.unique(self._loads)[:, None]
        costs = fit_subsets(amounts * self._weights[:, None], self._weights, 0.5, others)
        return float(np.abs((amounts * costs[self._loads]).sum(axis=1) - 1) @ self._weights / len(others))

    def useful_terms(self) -> list[Term]:
        """Return the optional terms that lower the error on loads that they were not fitted to, the best first."""
        # A delay and a cost of each prompt mimic each other, and whichever is taken first keeps the other out.
        plain, delayed = self._grown([]), self._grown(["delay_ms"])
        return delayed if _is_a_gain(self.error(plain), self.error(delayed)) else plain

    def _grown(self, terms: list[Term]) -> list[Term]:
        left: list[tuple[Term, ...]] = [(name,) for name in _OPTIONAL]
        left += [(Sized(table, size),) for table, (*_, sizes) in _TABLES.items() for size in sizes]
        left += [(Sized(_SEQUENCES, 3), Sized(_SEQUENCES, 4))]  # a CPU changes kernels there, and a jump takes both
        error = self.error(terms)
        while left := [new for new in left if all(term not in terms and self._can_tell(term, terms) for term in new)]:
            errors = {new: self.error([*terms, *new]) for new in left}
            best = min(errors, key=errors.__getitem__)
            if not _is_a_gain(error, errors[best]):
                break
            terms, error = [*terms, *best], errors[best]
        return terms

    def _can_tell(self, term: Term, others: Sequence[Term]) -> bool:
        """Return whether a term shows in the work. A cost that a delay would mimic must show in others' tokens."""
        if isinstance(term, Sized) and term.table == _SEQUENCES and 2 * term.size > self._batch:
            return False
        if isinstance(term, Sized) and term.table == _PAIRS:
            # It multiplies with the context, so prompts of that size must have been read after a long one.
            pairs = np.diff(self._work["pairs_below"], prepend=0)[:, SIZES.index(term.size)]
            if not (pairs > max(_LEAST_CONTEXT, term.size) * self._work["prefill_tokens"]).any():
                return False
        return term in _DELAYS or self._separation([*others, *_DELAYS, term])[term] >= _SEPARATE_ENOUGH_TO_TRY

    def fitted(self, engine: Profile, terms: Sequence[Term]) -> Profile:
        """Return the engine with the costs that fit best."""
        columns = self._columns(terms)
        seconds = fit(np.column_stack(list(columns.values())), self._seconds, 0.5, self._seconds / self._weights)
        ms = {term: float(f"{1e3 * value:.4g}") for term, value in zip(columns, seconds, strict=True)}
        costs = dict.fromkeys([*_OPTIONAL, "ms_per_sequence"], 0.0) | {
            term: cost for term, cost in ms.items() if isinstance(term, str)
        }
        costs["step_ms"] = max(costs["step_ms"], _LEAST_STEP_MS)
        sized = {term: cost for term, cost in ms.items() if isinstance(term, Sized)}
        tables = {table: {term.size: cost for term, cost in sized.items() if term.table == table} for table in _TABLES}
        return msgspec.structs.replace(engine, **costs, **tables)

    def _separation(self, terms: Sequence[Term]) -> dict[Term, float]:
        """Return for each cost the part of its amounts that does not rise and fall with those of the others."""
        columns = self._columns(terms)
        amounts = np.column_stack(list(columns.values())) * (np.sqrt(self._weights) / self._seconds)[:, None]
        amounts /= np.maximum(np.linalg.norm(amounts, axis=0), 1e-30)
        parts = {}
        for index, name in enumerate(columns):
            column, others = amounts[:, index], np.delete(amounts, index, axis=1)
            parts[name] = float(np.linalg.norm(column - others @ np.linalg.lstsq(others, column, rcond=None)[0]))
        return parts

    def unseparated(self) -> list[str]:
        """Return the costs that these loads cannot tell from the others, since any split would fit as well."""
        return [str(name) for name, part in self._separation(()).items() if part < _SEPARATE]
