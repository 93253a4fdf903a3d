"""From a run's scores to its accuracy, and from two sets of scores to their difference."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean

import numpy as np

from ..store.rows import StoredScore
from . import intervals
from .changes import NEGLIGIBLE_DROP, Paired
from .run import Accuracy, Subset
from .values import Floats

Scores = Sequence[StoredScore]
_FLIPS = 2**14


def _mean(scores: Scores) -> tuple[float, float, float]:
    """The mean score and its 95% interval: Wilson's for right and wrong, and Student's for graded scores."""
    values, weights = np.array([(row.score, row.weight) for row in scores], float).T
    mean, count = float(values @ weights / weights.sum()), len(values)
    if np.isin(values, (0, 1)).all() or np.ptp(values) == 0:
        _, low, high = intervals.fraction_bounds(np.array([max(mean, 0) * count]), np.array([count], float), 0.95)
        return mean, min(max(low, 0.0), mean), max(min(high, 1.0), mean)
    error = float(((values - mean) * weights / weights.mean()).std(ddof=1)) / math.sqrt(count)
    half = intervals.t_quantile(0.975, count - 1) * error
    return mean, max(mean - half, 0.0) if values.min() >= 0 else mean - half, min(mean + half, 1.0)


def _counts(scores: Scores) -> tuple[int, int, int]:
    return sum(row.score >= 1 for row in scores), len(scores), sum(not row.answered for row in scores)


def accuracy(scores: Scores, samples: int) -> Accuracy:
    subsets: dict[str, list[StoredScore]] = {}
    for row in scores if any(row.subset for row in scores) else ():
        subsets.setdefault(row.subset or "-", []).append(row)
    score, low, high = _mean(scores) if scores else (None, None, None)
    return Accuracy(
        scores[0].metric if scores else None,
        *_counts(scores),
        no_answer=sum(row.answered and not row.extracted for row in scores),
        cut_off=sum(row.cut_off for row in scores),
        missing=samples - len(scores),
        score=score,
        low=low,
        high=high,
        error_rate=None if score is None else 1 - score,
        by_subset=[Subset(name, *_counts(rows), *_mean(rows)) for name, rows in sorted(subsets.items())],
    )


def _p_value(changes: Floats) -> float:
    """The chance of so large a sum if each change's sign were a coin's toss. For right and wrong, this is McNemar's."""
    changes = changes[changes != 0]
    if not (count := len(changes)):
        return 1.0
    if np.ptp(np.abs(changes)) < 1e-12:
        fewer = int(min((changes > 0).sum(), (changes < 0).sum()))
        ways = total = 1
        for taken in range(fewer):
            ways = ways * (count - taken) // (taken + 1)
            total += ways
        return min(1.0, float(2 * total / 2**count))
    seen = abs(changes.sum()) - 1e-9
    if 2**count <= _FLIPS:
        signs = (np.arange(2**count)[:, None] >> np.arange(count) & 1) * 2 - 1
        return float((np.abs(signs @ changes) >= seen).mean())
    random = np.random.default_rng(0)
    sums = (random.choice((-1.0, 1.0), (256, count)) @ changes for _ in range(_FLIPS // 256))
    return (1 + sum(int((np.abs(part) >= seen).sum()) for part in sums)) / (1 + _FLIPS)


def _by_sample(scores: Scores) -> dict[str, list[StoredScore]]:
    found: dict[str, list[StoredScore]] = {}
    for row in scores:
        found.setdefault(row.sample_id, []).append(row)
    return found


def paired(baseline: Scores, candidate: Scores, confidence: float) -> Paired | None:
    """A sample that a side has several times, from repeats, counts by its mean. None if they cannot be paired."""
    sides = _by_sample(baseline), _by_sample(candidate)
    ids = [key for key in sides[0] if key in sides[1]]
    if not (ids and any(row.answered for row in (*baseline, *candidate))) or baseline[0].metric != candidate[0].metric:
        return None
    weights = np.array([sides[0][key][0].weight for key in ids])
    before, after = (np.array([fmean(row.score for row in side[key]) for key in ids]) for side in sides)
    changes = np.where(np.isclose(before, after, 0, 1e-12), 0.0, after - before) * weights / weights.mean()
    # Agresti and Min's interval: half a sample is added that got better, half that got worse, and one unchanged.
    # For graded scores, those move as far as any real one did.
    count, total = len(ids) + 2, float(changes.sum())
    squares = changes @ changes + (np.abs(changes).max() or 1) ** 2
    half = NormalDist().inv_cdf((1 + confidence) / 2) * math.sqrt(squares - total**2 / count) / count
    low, high, p_value = total / count - half, total / count + half, _p_value(changes)
    if p_value < 1 - confidence:
        verdict = "worse" if total < 0 else "better"
    else:
        verdict = "same" if not changes.any() or max(-low, high) <= NEGLIGIBLE_DROP else "inconclusive"
    outputs = [{row.output_hash for side in sides for row in side[key]} for key in ids]
    alike = [len(hashes) == 1 for hashes in outputs if None not in hashes]
    return Paired(
        samples=len(ids),
        baseline=float(np.average(before, weights=weights)),
        candidate=float(np.average(after, weights=weights)),
        change=total / len(ids),
        low=min(max(low, -1.0), total / len(ids)),
        high=max(min(high, 1.0), total / len(ids)),
        p_value=p_value,
        verdict=verdict,
        lost=[key for key, change in zip(ids, changes, strict=True) if change < 0],
        gained=[key for key, change in zip(ids, changes, strict=True) if change > 0],
        unanswered=sum(
            change < 0 and not all(row.answered for row in sides[1][key])
            for key, change in zip(ids, changes.tolist(), strict=True)
        ),
        identical=fmean(alike) if alike else None,
    )
