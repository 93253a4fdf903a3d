"""A mean score and its interval. The replies to one question are alike, so it is questions that count."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ..store.rows import question_of
from . import intervals
from .run import Mean


class Mark(NamedTuple):
    sample_id: str
    value: float
    weight: float = 1.0


def mean_of(marks: Iterable[Mark]) -> Mean:
    """The 95% interval is Wilson's for right and wrong, and Student's for graded scores."""
    by_question: dict[str, list[Mark]] = {}
    for mark in marks:
        by_question.setdefault(question_of(mark.sample_id), []).append(mark)
    weights = np.array([sum(mark.weight for mark in own) for own in by_question.values()], float)
    values = np.array([sum(mark.value * mark.weight for mark in own) for own in by_question.values()]) / weights
    mean, count = float(values @ weights / weights.sum()), len(values)
    if np.isin(values, (0, 1)).all() or np.ptp(values) < 1e-12:
        _, low, high = intervals.fraction_bounds(np.array([max(mean, 0) * count]), np.array([count], float), 0.95)
        return Mean(mean, min(max(low, 0.0), mean), max(min(high, 1.0), mean))
    error = float(((values - mean) * weights / weights.mean()).std(ddof=1)) / math.sqrt(count)
    half = intervals.t_quantile(0.975, count - 1) * error
    return Mean(mean, max(mean - half, 0.0) if values.min() >= 0 else mean - half, min(mean + half, 1.0))
