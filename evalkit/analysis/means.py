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


def mean_of(marks: Iterable[Mark], *, of_draws: bool = False) -> Mean:
    """The 95% interval is Wilson's for right and wrong, and Student's for graded scores.

    `of_draws` says that each value stands for several replies.
    """
    by_question: dict[str, list[Mark]] = {}
    for mark in marks:
        by_question.setdefault(question_of(mark.sample_id), []).append(mark)
    weights = np.array([sum(mark.weight for mark in own) for own in by_question.values()], float)
    values = np.array([sum(mark.value * mark.weight for mark in own) for own in by_question.values()]) / weights
    mean, count = float(values @ weights / weights.sum()), len(values)
    if np.isin(values, (0, 1)).all() or np.ptp(values) < 1e-12:
        _, low, high = intervals.fraction_bounds(np.array([max(mean, 0) * count]), np.array([count], float), 0.95)
        return Mean(mean, min(max(low, 0.0), mean), max(min(high, 1.0), mean))
    if of_draws or any(len(own) > 1 for own in by_question.values()):
        # A few slips on easy questions would make the spread look small, although a set may lack its rare hard ones
        # by chance. So, as Agresti and Coull do, two questions are added that are always wrong, and two always right.
        values, weights = np.append(values, [0, 0, 1, 1]), np.append(weights, [weights.mean()] * 4)
    centre, count = float(values @ weights / weights.sum()), len(values)
    error = float(((values - centre) * weights / weights.mean()).std(ddof=1)) / math.sqrt(count)
    half = intervals.t_quantile(0.975, count - 1) * error
    low, high = min(centre - half, mean), max(centre + half, mean)
    return Mean(mean, max(low, 0.0) if values.min() >= 0 else low, min(high, 1.0))
