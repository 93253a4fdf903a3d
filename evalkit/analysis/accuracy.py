"""From an eval's scores to its accuracy: means with their intervals, pass@k and the majority vote."""

import re
from collections.abc import Callable, Iterable, Sequence
from math import comb
from statistics import fmean
from typing import NamedTuple

import numpy as np
from msgspec.structs import astuple

from ..plugin import PER_TOKEN
from ..store.rows import NO_VERDICT, STILL_TO_SCORE, StoredScore, prompt_of, question_of, variant_of
from . import intervals
from .eval_result import Accuracy, Mean, Sampling, Subset
from .grouping import grouped
from .rows import Rows, is_looping

Scores = Sequence[StoredScore]
_ENDLESS = 2000  # tokens; an answer that still loops after so many would not have ended with more room


class Mark(NamedTuple):
    """One sample's score and weight."""

    sample_id: str
    value: float
    weight: float = 1.0


def mean_of(marks: Iterable[Mark], *, of_draws: bool = False) -> Mean:
    """Return a mean score with its 95% interval: Wilson's for right and wrong, and Student's for graded scores.

    The replies to one question are alike, so it is questions that count. With `of_draws`, each mark stands for several.
    """
    by_question = grouped(marks, lambda mark: question_of(mark.sample_id)).values()
    weights = np.array([sum(mark.weight for mark in replies) for replies in by_question], float)
    values = np.array([sum(mark.value * mark.weight for mark in replies) for replies in by_question]) / weights
    mean, count = float(values @ weights / weights.sum()), len(values)
    if np.isin(values, (0, 1)).all() or np.ptp(values) < 1e-12:
        wilson = intervals.of_fraction(np.array([max(mean, 0) * count]), np.array([count], float), 0.95)
        return Mean(mean, min(max(wilson.low, 0.0), mean), max(min(wilson.high, 1.0), mean))
    if of_draws or any(len(replies) > 1 for replies in by_question):
        # A few slips on easy questions would make the spread look small, although a set may lack its rare hard ones
        # by chance. So, as Agresti and Coull do, two questions are added that are always wrong, and two always right.
        values, weights = np.append(values, [0, 0, 1, 1]), np.append(weights, [weights.mean()] * 4)
    centre, spread = float(values @ weights / weights.sum()), intervals.of_mean(values, weights)
    half = intervals.t_quantile(0.975, spread.freedom) * spread.error
    low, high = min(centre - half, mean), max(centre + half, mean)
    return Mean(mean, max(low, 0.0) if values.min() >= 0 else low, min(high, 1.0))


def _chance_of_a_pass(draws: Sequence[StoredScore], k: int) -> float:
    """Return the chance that k random draws hold a right one. This has no bias (Chen et al., 2021)."""
    return 1 - comb(sum(row.score < 1 for row in draws), k) / comb(len(draws), k)


def _ballot(row: StoredScore) -> tuple[str, float]:
    """Return what a reply votes for. Case, an article and a full stop make no other answer, unless they score so."""
    return re.sub(r"^(?:an?|the) |[.!。]+$", "", " ".join((row.prediction or "").casefold().split())), row.score


def _vote(draws: Sequence[StoredScore]) -> float:
    """Return the majority's score. A reply without an answer has no vote, and a tie scores the average."""
    votes = grouped((row for row in draws if row.extracted), _ballot).values()
    most = max(map(len, votes), default=0)
    return fmean(fmean(row.score for row in alike) for alike in votes if len(alike) == most) if votes else 0.0


def _sampling(rows: Scores, scores: Scores) -> Sampling | None:
    """Return pass@k and the score of a majority vote, or None if each question was asked once.

    `scores` are the `rows` that count. While any row waits for its score, neither figure is given.
    """
    is_waiting = any(row.unscored in STILL_TO_SCORE for row in rows)
    prompts = grouped(rows if is_waiting else scores, lambda row: prompt_of(row.sample_id))
    questions, most = len(set(map(question_of, prompts))), max(map(len, prompts.values()), default=0)
    if most < 2:
        return None
    if is_waiting:
        return Sampling(questions, most, {}, None)
    pass_at = {}
    for k in sorted({most, *(2**power for power in range(most.bit_length()))}):
        # Leaving out the questions that have too few replies would change what is measured.
        if all(len(draws) >= k for draws in prompts.values()):
            chances = [Mark(key, _chance_of_a_pass(draws, k)) for key, draws in prompts.items()]
            pass_at[str(k)] = mean_of(chances, of_draws=True)
    has_answers = all(row.prediction is not None for row in scores if row.extracted)  # not under --store-text none
    votes = [Mark(key, _vote(draws)) for key, draws in prompts.items()]
    is_code = scores[0].metric == "pass@1"  # two right programs are seldom the same text
    majority = mean_of(votes, of_draws=True) if has_answers and not is_code else None
    return Sampling(questions, most, pass_at, majority)


def _mean(scores: Scores) -> Mean:
    return mean_of(Mark(row.sample_id, row.score, row.weight) for row in scores)


def _counts(scores: Scores) -> tuple[int, int, int]:
    return sum(row.score >= 1 for row in scores), len(scores), sum(not row.answered for row in scores)


def _subsets(scores: Scores, name_of: Callable[[StoredScore], str | None]) -> list[Subset]:
    groups = grouped(scores, lambda row: name_of(row) or "-") if any(map(name_of, scores)) else {}
    return [Subset(name, *_counts(rows), *astuple(_mean(rows))) for name, rows in sorted(groups.items())]


def _other_scores(rows: Scores) -> dict[str, Mean]:
    marks: dict[str, list[Mark]] = {}
    for row in rows:
        for other in row.other_scores or ():
            marks.setdefault(other["name"], []).append(Mark(row.sample_id, other["score"], other["weight"]))
    return {name: mean_of(of_name) for name, of_name in marks.items()}


def _range(mean: Mean, scores: Scores, requests: Rows) -> tuple[float, float] | None:
    """Return the least and the most that the score could be, if that is further than its interval reaches."""
    in_answer = requests["output_characters"] >= _ENDLESS
    endless = set(requests["seq"][is_looping(requests) & in_answer & (requests["completion_tokens"] >= _ENDLESS)])
    weight = sum(row.weight for row in scores)
    unknown = [row for row in scores if not row.answered or row.timed_out or (row.cut_off and row.seq not in endless)]
    gain = sum((1 - row.score) * row.weight for row in unknown) / weight
    return (mean.score, min(1.0, mean.score + gain)) if gain > (mean.high - mean.low) / 2 else None


def accuracy(rows: Scores, samples: int, requests: Rows) -> Accuracy:
    """Return a run's accuracy, from its score `rows` and the `requests` that they score."""
    counted = [row for row in rows if not row.unscored]
    scores = [row for row in counted if row.metric != PER_TOKEN]  # a log probability is no fraction
    models = dict(zip(requests["seq"].tolist(), requests["reply_model"], strict=True))
    has_several_models = len(set(models.values()) - {None}) > 1
    mean = _mean(scores) if scores else None
    score, low, high = astuple(mean) if mean else (None, None, None)
    return Accuracy(
        (counted or rows)[0].metric if rows else None,
        *_counts(counted),
        no_answer=sum(row.answered and not row.extracted for row in scores),
        cut_off=sum(row.cut_off for row in rows),
        missing=samples - len(rows),
        score=score,
        low=low,
        high=high,
        error_rate=None if score is None else 1 - score,
        by_subset=_subsets(scores, lambda row: row.subset),
        by_variant=_subsets(scores, lambda row: variant_of(row.sample_id)),
        other_scores=_other_scores([row for row in rows if row.metric != PER_TOKEN]),
        sampling=_sampling(rows, scores),
        judge=rows[0].judge if rows else None,
        unscored=sum(row.unscored == NO_VERDICT for row in rows),
        unjudged=sum(row.unscored in STILL_TO_SCORE for row in rows),
        timed_out=sum(bool(row.timed_out) for row in scores),
        range=_range(mean, scores, requests) if mean else None,
        by_reply_model=_subsets(scores, lambda row: models.get(row.seq)) if has_several_models else [],
    )
