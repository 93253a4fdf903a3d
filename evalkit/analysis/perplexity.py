"""From the log probabilities of a text's windows to its perplexity and its bits per byte."""

import math

import numpy as np
from msgspec.structs import asdict

from ..plugin import PER_BYTE, PER_TOKEN
from . import intervals
from .accuracy import Scores
from .eval_result import Perplexity, PerplexityOfText
from .grouping import grouped

_MOST_NATS = 700.0  # e to the power of more is no float


def is_perplexity(scores: Scores) -> bool:
    """Return whether an eval's scores are log probabilities, and not fractions."""
    return bool(scores) and scores[0].metric == PER_TOKEN


def perplexity_of(mean_logprob: float) -> float:
    """Return the perplexity of tokens with this mean log probability."""
    return math.exp(min(-mean_logprob, _MOST_NATS))


def perplexity(scores: Scores) -> Perplexity | None:
    """Return the perplexity of the windows that were scored, or None if there are none."""
    if not (windows := [row for row in scores if row.metric == PER_TOKEN and row.weight]):
        return None
    subsets = grouped(windows, lambda row: row.subset or "-")
    by_subset = {name: _of_windows(subsets[name]) for name in sorted(subsets)} if len(subsets) > 1 else {}
    return Perplexity(**asdict(_of_windows(windows)), by_subset=by_subset)


def _of_windows(windows: Scores) -> PerplexityOfText:
    """Return a perplexity with Student's interval over its windows: how far it might move on like text."""
    means, tokens = np.array([(row.score, row.weight) for row in windows]).T
    mean, count, low, high = float(np.average(means, weights=tokens)), len(windows), None, None
    if count > 1:
        half = intervals.t_quantile(0.975, count - 1) * intervals.of_mean(means, tokens).error
        low, high = max(1.0, perplexity_of(mean + half)), perplexity_of(mean - half)
    size = sum(other["weight"] for row in windows for other in row.other_scores or () if other["name"] == PER_BYTE)
    bits = -mean * float(tokens.sum()) / math.log(2) / size if size else None
    return PerplexityOfText(perplexity_of(mean), low, high, bits, round(tokens.sum()), round(size), count)
