"""The difference between two sets of scores on the same samples, and whether load changed an eval's answers."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean

import numpy as np
from msgspec.structs import replace

from ..store.rows import STILL_TO_SCORE, StoredScore, question_of
from .accuracy import Scores
from .capacity import load_of
from .comparison import NEGLIGIBLE_DROP, Paired, ScoresAtLoad, UnderLoad
from .grouping import grouped
from .perplexity import is_perplexity, perplexity_of
from .run import Run
from .values import Floats

_FLIPS = 2**14  # the ways of flipping signs that are tried: all of them for up to 14 changes, or else random ones
_ROUNDING = 0.001  # of a perplexity; the size of a batch alone moves it, and a paired test would confirm that


def _p_value(changes: Floats) -> float:
    """Return the chance of so large a sum if each change's sign were random. For right and wrong, it is McNemar's."""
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


def _by_question(scores: Scores) -> dict[str, list[StoredScore]]:
    """Return the scores of each question, unless some of its replies still wait for theirs."""
    waiting = {question_of(row.sample_id) for row in scores if row.unscored in STILL_TO_SCORE}
    questions = grouped((row for row in scores if row.weight), lambda row: question_of(row.sample_id))
    return {key: rows for key, rows in questions.items() if key not in waiting}


def _identical(baseline: Scores, candidate: Scores) -> float | None:
    """Return the fraction of the samples that both sides answered whose outputs are all the same."""
    outputs: dict[str, set[str | None]] = {}
    for row in (*baseline, *candidate):
        outputs.setdefault(row.sample_id, set()).add(row.output_hash)
    both = {row.sample_id for row in baseline} & {row.sample_id for row in candidate}
    alike = [len(outputs[key]) == 1 for key in both if None not in outputs[key]]
    return fmean(alike) if alike else None


def added_samples(confidence: float, of_perplexity: bool) -> float:
    """Return how many samples a paired interval adds, of which half got better and half worse.

    It is z², as in Wilson's interval. With fewer, a candidate that loses just too many would often pass by luck. But
    every window of a perplexity moves a little, so none is a rare event.
    """
    return 1 if of_perplexity else NormalDist().inv_cdf((1 + confidence) / 2) ** 2


def paired(baseline: Scores, candidate: Scores, confidence: float) -> Paired | None:
    """Return the change from one set of scores to another, or None if they cannot be paired.

    A question that a side was asked several times counts by its mean.
    """
    sides = _by_question(baseline), _by_question(candidate)
    ids = [key for key in sides[0] if key in sides[1]]
    if not (ids and any(row.answered for row in (*baseline, *candidate))):
        return None
    if sides[0][ids[0]][0].metric != sides[1][ids[0]][0].metric:
        return None
    weights = np.array([sides[0][key][0].weight for key in ids])
    before, after = (np.array([fmean(row.score for row in side[key]) for key in ids]) for side in sides)
    changes = np.where(np.isclose(before, after, 0, 1e-12), 0.0, after - before) * weights / weights.mean()
    z, added = NormalDist().inv_cdf((1 + confidence) / 2), added_samples(confidence, is_perplexity(baseline))
    count, total = len(ids) + added, float(changes.sum())
    # The added samples move as far as any real one did.
    squares = changes @ changes + added * (np.abs(changes).max() or (0 if is_perplexity(baseline) else 1)) ** 2
    half = z * math.sqrt(max(0.0, squares - total**2 / count)) / count
    mean, p_value = total / len(ids), _p_value(changes)
    low, high = mean - half, mean + half
    if p_value < 1 - confidence:
        verdict = "worse" if total < 0 else "better"
        low, high = (low, min(high, 0.0)) if total < 0 else (max(low, 0.0), high)  # the test is exact
    else:
        verdict = "same" if not changes.any() or max(-low, high) <= NEGLIGIBLE_DROP else "inconclusive"
    lost, gained = ([ids[place] for place in np.flatnonzero(moved)] for moved in (changes < 0, changes > 0))
    pair = Paired(
        samples=len(ids),
        baseline=float(np.average(before, weights=weights)),
        candidate=float(np.average(after, weights=weights)),
        change=mean,
        low=low,
        high=high,
        p_value=p_value,
        verdict=verdict,
        lost=lost,
        gained=gained,
        unanswered=sum(not all(row.answered for row in sides[1][key]) for key in lost),
        identical=_identical(baseline, candidate),
    )
    if is_perplexity(baseline):
        return _in_perplexities(pair, dict(zip(ids, (after - before).tolist(), strict=True)))
    return replace(pair, low=min(max(low, -1.0), mean), high=max(min(high, 1.0), mean))


def _in_perplexities(pair: Paired, changes: dict[str, float]) -> Paired:
    """Return a change in mean log probability as one in perplexity. `changes` are those of each window."""
    change, low, high = (perplexity_of(value) - 1 for value in (pair.change, pair.high, pair.low))
    return replace(
        pair,
        baseline=perplexity_of(pair.baseline),
        candidate=perplexity_of(pair.candidate),
        change=change,
        low=low,
        high=high,
        verdict="same" if max(-low, high) <= _ROUNDING else pair.verdict,
        lost=sorted((key for key in changes if changes[key] < -_ROUNDING), key=lambda key: changes[key]),
        gained=sorted((key for key in changes if changes[key] > _ROUNDING), key=lambda key: -changes[key]),
        is_perplexity=True,
    )


def _message(load: ScoresAtLoad) -> str:
    pair, where = load.accuracy, load.name
    if pair.is_perplexity and pair.verdict in ("worse", "better"):
        return f"Load changed the perplexity from {pair.baseline:.4g} to {pair.candidate:.4g} at {where}."
    if pair.is_perplexity and pair.verdict == "same":
        return f"Load did not change the perplexity, to within {max(-pair.low, pair.high, 1e-4):.2%}, up to {where}."
    outcome = f"{pair.candidate:.1%} at {where}"
    if pair.verdict == "worse" and pair.unanswered > len(pair.lost) / 2:
        return f"Load left {pair.unanswered:,} samples unanswered: the score dropped to {outcome}."
    if pair.verdict in ("worse", "better"):
        moved = "dropped" if pair.change < 0 else "rose"
        return f"Load changed the answers: the score {moved} from {pair.baseline:.1%} to {outcome}."
    if pair.identical == 1 and not (pair.lost or pair.gained):
        return f"Load did not change the answers: all {pair.samples:,} are identical up to {where}."
    if pair.verdict == "same":
        what = "outputs differ" if (pair.identical or 0) < 1 else "requests failed"
        return f"Load did not change the score, though some {what} at {where}."
    return f"Load may have changed the score at {where}; more samples would tell."


def under_load(runs: Sequence[tuple[Run, Scores]]) -> UnderLoad | None:
    """Compare each load's scores with the lightest's. Return None unless some workload was scored at two loads."""
    scored = sorted(((run, scores) for run, scores in runs if scores), key=lambda item: load_of(item[0]))
    workloads = grouped(scored, lambda item: (item[0].dataset, item[0].workload_hash))
    has_tasks, pairs = len({task for task, _ in workloads}) > 1, []
    for of_workload in workloads.values():
        lightest, *heavier = grouped(of_workload, lambda item: (item[0].rate, item[0].concurrency)).values()
        pairs += [(lightest, other) for other in heavier]
    loads = []
    for sides in pairs:
        before, after = ([row for _, scores in side for row in scores] for side in sides)
        if pair := paired(before, after, 1 - 0.05 / len(pairs)):
            heavy, ids = sides[1][0][0], [[run.id for run, _ in side] for side in sides]
            task = heavy.dataset if has_tasks else None
            loads.append(ScoresAtLoad(heavy.concurrency, heavy.rate, ids[0], ids[1], pair, task=task))
    if not loads:
        return None
    telling = min(reversed(loads), key=lambda load: _precedence(load.accuracy))
    return UnderLoad(telling.accuracy.verdict, _message(telling), loads)


def _precedence(pair: Paired) -> tuple[int, float, float]:
    """Return a key by which the load that gives the verdict comes first: the worst verdict, and the largest change."""
    order = ("worse", "better", "inconclusive", "same")
    return order.index(pair.verdict), -abs(pair.change), pair.identical or 0
