"""What several replies to each question tell: pass@k, and the score of a majority vote."""

import re
from collections.abc import Sequence
from math import comb
from statistics import fmean

from ..store.rows import StoredScore, prompt_of, question_of
from .means import Mark, mean_of
from .run import Sampling


def by_prompt(scores: Sequence[StoredScore]) -> dict[str, list[StoredScore]]:
    found: dict[str, list[StoredScore]] = {}
    for row in scores:
        found.setdefault(prompt_of(row.sample_id), []).append(row)
    return found


def _chance_of_a_pass(draws: Sequence[StoredScore], k: int) -> float:
    """That k of them, taken at random, hold a right one. This has no bias (Chen et al., 2021)."""
    return 1 - comb(sum(row.score < 1 for row in draws), k) / comb(len(draws), k)


def _ballot(row: StoredScore) -> tuple[str, float]:
    """Case, an opening article and a closing full stop make no other answer, unless the scorer says that they do."""
    return re.sub(r"^(?:an?|the) |[.!。]+$", "", " ".join((row.prediction or "").casefold().split())), row.score


def _vote(draws: Sequence[StoredScore]) -> float:
    """A reply without an answer has no vote. A tie scores what a choice by lot would on average."""
    votes: dict[tuple[str, float], list[float]] = {}
    for row in draws:
        if row.extracted:
            votes.setdefault(_ballot(row), []).append(row.score)
    most = max(map(len, votes.values()), default=0)
    return fmean(fmean(own) for own in votes.values() if len(own) == most) if votes else 0.0


def sampling(scores: Sequence[StoredScore]) -> Sampling | None:
    """None if each question was asked once."""
    prompts = by_prompt(scores)
    most = max(map(len, prompts.values()), default=0)
    if most < 2:
        return None
    pass_at = {}
    for k in sorted({most, *(2**power for power in range(most.bit_length()))}):
        # Leaving out the questions that have too few replies would change what is measured.
        if all(len(draws) >= k for draws in prompts.values()):
            chances = [Mark(key, _chance_of_a_pass(draws, k)) for key, draws in prompts.items()]
            pass_at[str(k)] = mean_of(chances, of_draws=True)
    has_answers = all(row.prediction is not None for row in scores if row.extracted)  # not under --store-text none
    votes = [Mark(key, _vote(draws)) for key, draws in prompts.items()]
    majority = mean_of(votes, of_draws=True) if has_answers else None
    return Sampling(len(set(map(question_of, prompts))), most, pass_at, majority)
