"""What an ordinary step and a prompt cost on a server, fitted to a run's own times."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...load.record import TOGETHER
from ..rows import Mask
from ..values import Floats
from .streams import Indices, Occupancy, Streams

# The fraction by which an ordinary step may outlast its fit, before a prompt is looked for: at most, and at least.
JITTER, _LEAST_JITTER = 0.25, 0.1
_MOST_POINTS, _ROUNDS = 2000, 12  # of a regression, which is reweighted in each round
_LEAST_STEPS, _LEAST_READINGS, _LEAST_LEADERS = 8, 3, 6  # to fit the cost of a step, a shared and a lone prompt
_MOST_IN_A_READING = 8  # steps with first tokens; a server that never stops reading still gives many points
_MOST_STEPS_ALONE = 30  # beyond its prompt; if no request was quicker, all of them queued
_UNLIKE_LENGTHS = _UNDER_LOAD = 1.5  # the longest over the shortest; and a prompt's time over its time alone


def fit(terms: Floats, values: Floats, quantile: float, scales: Floats | None = None) -> Floats:
    """Return the coefficients, none negative, of a quantile regression. Each error counts relative to its scale."""
    every = 1 + len(values) // _MOST_POINTS
    scales = np.ones(len(values)) if scales is None else scales
    terms, values = terms[::every] / scales[::every, None], values[::every] / scales[::every]
    fitted: Floats = fit_subsets(terms, values, quantile, np.ones((1, len(values)), bool))[0]
    return fitted


def fit_subsets(terms: Floats, values: Floats, quantile: float, subsets: Mask) -> Floats:
    """Return the coefficients for each subset of the points. Together they take little longer than one does."""
    floors = 0.01 * np.array([[np.median(np.abs(values[subset]))] for subset in subsets]) + 1e-9
    terms = terms.T * subsets[:, None]  # by subset, term and point
    sizes = np.abs(terms).max(axis=2) + 1e-12
    terms, weights = terms / sizes[:, :, None], np.ones(subsets.shape)
    for _ in range(_ROUNDS):
        weighted = terms * weights[:, None]
        coefficients = _least_squares(weighted @ terms.swapaxes(1, 2), weighted @ values)
        errors = values - (coefficients[:, None] @ terms)[:, 0]
        weights = np.where(errors > 0, quantile, 1 - quantile) / np.maximum(np.abs(errors), floors)
    fitted: Floats = coefficients / sizes
    return fitted


def _least_squares(grams: Floats, moments: Floats) -> Floats:
    """Solve each set of normal equations, dropping its most negative term until none is."""
    kept, identity = np.ones(moments.shape, bool), np.eye(moments.shape[1])
    grams = grams + identity * (1e-9 * grams + 1e-12)
    while True:
        reduced = np.where(kept[:, :, None] & kept[:, None], grams, identity)  # so a dropped term comes out as 0
        solved: Floats = np.linalg.solve(reduced, np.where(kept, moments, 0)[:, :, None])[:, :, 0]
        if not (is_negative := solved.min(axis=1) < 0).any():
            return solved
        kept[is_negative, solved[is_negative].argmin(axis=1)] = False


class PromptCost(NamedTuple):
    """The seconds that a prompt takes: a fixed part, a part for each token, and attention's part for each pair."""

    fixed: float = 0.0
    per_token: float = 0.0
    per_pair: float = 0.0

    def of(self, tokens: Floats) -> Floats:
        return self.fixed + tokens * (self.per_token + self.per_pair * tokens)


def lengths_vary(tokens: Floats) -> bool:
    """Return whether lengths are unlike enough to tell what grows with them from what does not."""
    return bool(len(tokens) and tokens.max() > _UNLIKE_LENGTHS * tokens.min())


def _prompt_cost(groups: NDArray[np.int_], tokens: Floats, seconds: Floats, quantile: float) -> PromptCost:
    """Fit the seconds of each group of prompts. A prompt in group -1 is in none."""
    groups, tokens = groups[groups >= 0], tokens[groups >= 0]
    terms = np.column_stack([np.bincount(groups, tokens**power, len(seconds)) for power in range(3)]).astype(float)
    terms, seconds = terms[terms[:, 0] > 0], seconds[terms[:, 0] > 0]
    scales = terms[:, 0] + terms[:, 1] / np.median(tokens)
    if not lengths_vary(tokens):
        return PromptCost(per_token=float(np.quantile(seconds / terms[:, 1], quantile)))
    return PromptCost(*fit(terms, seconds, quantile, scales).tolist())


def _for_longer_prompts(cost: PromptCost, fitted: Floats, tokens: Floats, ttfts: Floats) -> PromptCost:
    """Return a cost that was fitted to prompts of one length, with the slope that the quickest longer one allows."""
    usual, longer = float(np.median(fitted)), tokens > _UNLIKE_LENGTHS * fitted.max()
    if lengths_vary(fitted) or not longer.any():
        return cost
    slopes = (ttfts[longer] - cost.per_token * usual) / (tokens[longer] - usual)
    slope = float(slopes.min().clip(0, cost.per_token))
    return PromptCost((cost.per_token - slope) * usual, slope)


def lone_cost(streams: Streams, shared: PromptCost | None, quickest: float) -> PromptCost:
    """Return how long a first token takes when nothing is in its way, by the quicker of those that led the line."""
    if not len(order := streams.by_first_token):
        return PromptCost()
    first, opens = streams.first_times, np.diff(streams.first_times, prepend=-np.inf) > streams.spread / 2
    groups, starts = opens.cumsum() - 1, np.flatnonzero(opens)
    sent, tokens, before = streams.sent[order], streams.uncached[order], np.append(-np.inf, first[starts[1:] - 1])
    # Replies of one length end in step with first tokens whether or not those wait for them, which tells nothing.
    tells = streams.most_streaming == 1 or lengths_vary(streams.made[order])
    ready = np.minimum.reduceat(streams.free_slot_at[order] if tells else sent, starts)
    seconds, leads = first[starts] - np.maximum(ready, before), ready >= before
    is_alone = leads & (np.diff(starts, append=len(order)) == 1) & (ready == sent[starts])
    for counted in (is_alone, leads):
        if counted.sum() >= _LEAST_LEADERS:
            cost = _prompt_cost(np.where(counted[groups], groups, -1), tokens, seconds, 0.25)
            return _for_longer_prompts(cost, tokens[counted[groups]], tokens, first - sent)
    if shared is not None:
        beyond = np.clip(quickest - shared.of(tokens).min(), streams.step, _MOST_STEPS_ALONE * streams.step)
        return shared._replace(fixed=shared.fixed + float(beyond))
    # Under a standing queue each prompt follows the one before, and takes at most a little longer than one alone.
    cost = _prompt_cost(groups, tokens, seconds, 0.25)
    factor = min(1.0, _UNDER_LOAD * float(((first - sent) / np.maximum(cost.of(tokens), 1e-9)).min()))
    return PromptCost(*(factor * part for part in cost))


def first_tokens_in(streams: Streams, gaps: Indices) -> Mask:
    """Return which of these gaps ended with another request's first token, or had one within."""
    firsts, ends = streams.first_times, streams.gap_ends[gaps] + streams.spread
    return np.searchsorted(firsts, ends) > np.searchsorted(firsts, ends - streams.gaps[gaps])


class StepCost:
    """The length of an ordinary gap, which grows with the sequences that stream and the tokens that they hold."""

    def __init__(self, streams: Streams, occupancy: Occupancy, steps: Indices) -> None:
        self._streams, self._occupancy, self.jitter = streams, occupancy, JITTER
        steps = steps[:: 1 + len(steps) // (10 * _MOST_POINTS)]
        middles = streams.gap_ends[steps] - streams.gaps[steps] / 2
        is_usable = (streams.gaps[steps] > TOGETHER) & ~first_tokens_in(streams, steps) & ~streams.reading_at(middles)
        steps, middles = steps[is_usable], middles[is_usable]
        terms, seconds = self._terms(steps), streams.gaps[steps].astype(float)
        # A step may have read part of a prompt, unless no request was waiting for its first token.
        is_plain = streams.waiting_at(middles) == 0
        if len(steps) < _LEAST_STEPS:
            shortest = streams.gaps[streams.gaps > TOGETHER].min(initial=np.inf)
            usual = np.median(seconds) if len(steps) else min(streams.usual_gap, shortest)
            self._coefficients = np.array([usual, 0, 0])
            return
        if is_plain.sum() >= _LEAST_STEPS:
            ratios = seconds / np.maximum(terms @ fit(terms[is_plain], seconds[is_plain], 0.5), TOGETHER)
            self.jitter = float(np.clip(np.percentile(ratios[is_plain], 80) - 1, _LEAST_JITTER, JITTER))
        else:
            ratios = seconds / np.maximum(terms @ fit(terms, seconds, 0.2), TOGETHER)
        is_plain |= ratios <= 1 + self.jitter
        self._coefficients = fit(terms[is_plain], seconds[is_plain], 0.5)

    def _terms(self, gaps: Indices) -> Floats:
        middles = self._streams.gap_ends[gaps] - self._streams.gaps[gaps] / 2
        return np.column_stack([np.ones(len(gaps)), *self._occupancy.at(middles)])

    def of(self, gaps: Indices) -> Floats:
        """Return how long these gaps would have been as ordinary steps."""
        seconds: Floats = self._terms(gaps) @ self._coefficients
        return seconds.clip(TOGETHER)


def shared_cost(streams: Streams, steps: Indices, ordinary: Floats, jitter: float) -> PromptCost | None:
    """Return how long a prompt holds up the streams beside it, or None if too few were read beside one.

    A reading is a row of long steps up to a first token. What they took beyond ordinary steps is its prompts' cost.
    """
    excess, ends = streams.gaps[steps] - ordinary, streams.gap_ends[steps]
    has_first = first_tokens_in(streams, steps)
    is_long = has_first | (excess > jitter * ordinary)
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
