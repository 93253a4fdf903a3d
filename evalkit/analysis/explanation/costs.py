"""What an ordinary step and a prompt cost on a server, fitted to a run's own times."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...load.record import TOGETHER
from ..rows import Mask
from ..values import Floats
from .streams import Indices, Occupancy, Streams

JITTER = 0.25  # the fraction by which an ordinary step may outlast its fit, before a prompt is looked for
_MOST_POINTS, _ROUNDS = 2000, 12
_LEAST_STEPS, _LEAST_READINGS, _LEAST_LEADERS = 8, 3, 6
_MOST_IN_A_READING = 8  # steps with first tokens; a server that never stops reading still gives many points
_UNLIKE_LENGTHS = 1.5


def fit(terms: Floats, values: Floats, quantile: float, scales: Floats | None = None) -> Floats:
    """Return the coefficients, none negative, of a quantile regression. Each error counts relative to its scale."""
    every = 1 + len(values) // _MOST_POINTS
    scales = np.ones(len(values)) if scales is None else scales
    terms, values = terms[::every] / scales[::every, None], values[::every] / scales[::every]
    sizes, floor = np.abs(terms).max(axis=0) + 1e-12, 0.01 * float(np.median(np.abs(values))) + 1e-9
    terms, weights = terms / sizes, np.ones(len(values))
    for _ in range(_ROUNDS):
        coefficients = _least_squares((terms.T * weights) @ terms, (terms.T * weights) @ values)
        errors = values - terms @ coefficients
        weights = np.where(errors > 0, quantile, 1 - quantile) / np.maximum(np.abs(errors), floor)
    fitted: Floats = coefficients / sizes
    return fitted


def _least_squares(gram: Floats, moments: Floats) -> Floats:
    """Solve the normal equations, dropping the most negative term until none is."""
    kept, coefficients = list(range(len(moments))), np.zeros(len(moments))
    gram = gram + np.diag(1e-9 * gram.diagonal() + 1e-12)
    while kept and (solved := np.linalg.solve(gram[kept][:, kept], moments[kept])).min() < 0:
        del kept[solved.argmin()]
    coefficients[kept] = solved if kept else []
    return coefficients


class PromptCost(NamedTuple):
    """The seconds that a prompt takes: a fixed part, a part for each token, and attention's part for each pair."""

    fixed: float = 0.0
    per_token: float = 0.0
    per_pair: float = 0.0

    def of(self, tokens: Floats) -> Floats:
        return self.fixed + tokens * (self.per_token + self.per_pair * tokens)


def lengths_vary(tokens: Floats) -> bool:
    """Return whether prompts are unlike enough to tell what grows with their length from what does not."""
    return bool(len(tokens) and tokens.max() > _UNLIKE_LENGTHS * tokens.min())


def _prompt_cost(groups: NDArray[np.int_], tokens: Floats, seconds: Floats, quantile: float) -> PromptCost:
    """Fit the seconds of each group of prompts. A prompt in group -1 is in none."""
    groups, tokens = groups[groups >= 0], tokens[groups >= 0]
    terms = np.column_stack([np.bincount(groups, tokens**power, len(seconds)) for power in range(3)]).astype(float)
    terms, seconds = terms[terms[:, 0] > 0], seconds[terms[:, 0] > 0]
    scales = terms[:, 0] + terms[:, 1] / np.median(tokens)
    if not lengths_vary(terms[:, 1] / terms[:, 0]):
        return PromptCost(per_token=float(np.quantile(seconds / terms[:, 1], quantile)))
    return PromptCost(*fit(terms, seconds, quantile, scales).tolist())


def lone_cost(streams: Streams, shared: PromptCost | None) -> PromptCost:
    """Return how long a first token takes when nothing is in its way, by the quicker of those that led the line."""
    if not len(order := np.flatnonzero(streams.answered)):
        return PromptCost()
    order = order[np.argsort(streams.first[order], kind="stable")]
    first, opens = streams.first[order], np.diff(streams.first[order], prepend=-np.inf) > streams.spread / 2
    groups, starts = opens.cumsum() - 1, np.flatnonzero(opens)
    ready, before = np.minimum.reduceat(streams.free_slot_at[order], starts), np.append(-np.inf, first[starts[1:] - 1])
    counted = ready >= before
    is_alone = counted & (np.diff(starts, append=len(order)) == 1) & (ready == streams.sent[order][starts])
    if is_alone.sum() >= _LEAST_LEADERS:
        counted = is_alone
    if counted.sum() < _LEAST_LEADERS:
        if shared is not None:
            return shared._replace(fixed=shared.fixed + streams.step)
        counted[:] = True  # under a standing queue, each prompt follows the one before
    seconds = first[starts] - np.maximum(ready, before)
    return _prompt_cost(np.where(counted[groups], groups, -1), streams.uncached[order], seconds, 0.25)


def first_tokens_in(streams: Streams, gaps: Indices) -> Mask:
    """Return which of these gaps ended with another request's first token, or had one within."""
    firsts, ends = np.sort(streams.first[streams.answered]), streams.gap_ends[gaps] + streams.spread
    return np.searchsorted(firsts, ends) > np.searchsorted(firsts, ends - streams.gaps[gaps])


class StepCost:
    """The length of an ordinary gap, which grows with the sequences that stream and the tokens that they hold."""

    def __init__(self, streams: Streams, occupancy: Occupancy, steps: Indices) -> None:
        self._streams, self._occupancy = streams, occupancy
        steps = steps[:: 1 + len(steps) // (10 * _MOST_POINTS)]
        steps = steps[(streams.gaps[steps] > TOGETHER) & ~first_tokens_in(streams, steps)]
        self._coefficients = np.array([streams.usual_gap, 0, 0])
        if len(steps) >= _LEAST_STEPS:
            terms, seconds = self._terms(steps), streams.gaps[steps].astype(float)
            # A step may have read part of a prompt, unless no request was waiting for its first token.
            is_plain = streams.waiting_at(streams.gap_ends[steps] - seconds / 2) == 0
            if is_plain.sum() >= _LEAST_STEPS:
                rough = fit(terms[is_plain], seconds[is_plain], 0.5)
            else:
                rough = fit(terms, seconds, 0.2)
            is_plain |= seconds <= (1 + JITTER) * (terms @ rough)
            self._coefficients = fit(terms[is_plain], seconds[is_plain], 0.5)

    def _terms(self, gaps: Indices) -> Floats:
        middles = self._streams.gap_ends[gaps] - self._streams.gaps[gaps] / 2
        return np.column_stack([np.ones(len(gaps)), *self._occupancy.at(middles)])

    def of(self, gaps: Indices) -> Floats:
        """Return how long these gaps would have been as ordinary steps."""
        seconds: Floats = self._terms(gaps) @ self._coefficients
        return seconds.clip(TOGETHER)


def shared_cost(streams: Streams, steps: Indices, ordinary: Floats) -> PromptCost | None:
    """Return how long a prompt holds up the streams beside it, or None if too few were read beside one.

    A reading is a row of long steps up to a first token. What they took beyond ordinary steps is its prompts' cost.
    """
    excess, ends = streams.gaps[steps] - ordinary, streams.gap_ends[steps]
    has_first = first_tokens_in(streams, steps)
    is_long = has_first | (excess > JITTER * ordinary)
    follows = np.append(False, is_long[:-1] & (ends[1:] - streams.gaps[steps][1:] < ends[:-1] + streams.spread))
    marks = has_first.cumsum()
    is_full = np.append(False, has_first[:-1] & (marks[:-1] % _MOST_IN_A_READING == 0))
    readings = (~follows | ~is_long | is_full).cumsum() - 1
    marked = np.flatnonzero(has_first)
    if len(np.unique(readings[marked])) < _LEAST_READINGS:
        return None
    leads_to_a_first = readings[marked[np.minimum(marks - has_first, len(marked) - 1)]] == readings
    seconds = np.bincount(readings, np.where(leads_to_a_first & (marks - has_first < len(marked)), excess, 0))
    first = streams.first[streams.answered] - streams.spread
    step = np.minimum(np.searchsorted(ends, first), len(steps) - 1)
    is_seen = (ends[step] >= first) & (ends[step] - streams.gaps[steps][step] < first)
    if not is_seen.any():
        return None
    groups = np.where(is_seen, readings[step], -1)
    return _prompt_cost(groups, streams.uncached[streams.answered], seconds.clip(0), 0.5)
