import math

import numpy as np
import pytest

from evalkit.analysis.accuracy import accuracy
from evalkit.analysis.paired_scores import paired
from evalkit.analysis.perplexity import PER_TOKEN
from evalkit.analysis.rows import Rows
from evalkit.store.rows import StoredScore

NO_REQUESTS = Rows.of(0, [])


def scores(values, weights=None, metric="accuracy"):
    usual = {"answered": True, "extracted": True, "cut_off": False, "scorer": "qa/1", "metric": metric}
    return [
        StoredScore(
            sample_id=str(n), seq=n, score=value, weight=weights[n] if weights else 1, output_hash=str(value), **usual
        )
        for n, value in enumerate(values)
    ]


@pytest.mark.parametrize(
    ("right", "total", "low", "high"), [(81, 263, 0.2553, 0.3662), (0, 20, 0, 0.1611), (1, 29, 0.0061, 0.1718)]
)
def test_the_interval_is_wilsons(right, total, low, high):
    """The examples are from Newcombe, Statistics in Medicine 17 (1998), 857."""
    found = accuracy(scores([1] * right + [0] * (total - right)), total, NO_REQUESTS)
    assert (found.correct, found.score, found.low, found.high) == pytest.approx(
        (right, right / total, low, high), abs=1e-4
    )


def test_graded_scores_are_weighted_and_their_interval_covers():
    assert accuracy(scores([1, 0.5], [1, 3]), 2, NO_REQUESTS).score == 0.625
    random = np.random.default_rng(0)
    found = [
        accuracy(scores(random.beta(3, 1, 60).tolist(), random.integers(1, 9, 60).tolist()), 60, NO_REQUESTS)
        for _ in range(1000)
    ]
    assert 0.92 < np.mean([one.low < 0.75 < one.high for one in found]) < 0.97


@pytest.mark.parametrize(
    ("lost", "gained", "p_value", "verdict"),
    [(0, 0, 1, "same"), (5, 0, 2 / 32, "inconclusive"), (6, 0, 2 / 64, "worse"), (2, 10, 158 / 4096, "better")],
)
def test_the_paired_test_is_exact(lost, gained, p_value, verdict):
    found = paired(scores([1] * lost + [0] * gained + [1] * 88), scores([0] * lost + [1] * gained + [1] * 88), 0.95)
    total = lost + gained + 88
    assert (found.p_value, found.change, found.identical) == pytest.approx(
        (p_value, (gained - lost) / total, 88 / total)
    )
    assert found.verdict == verdict
    assert len(found.lost) == lost
    assert len(found.gained) == gained
    assert found.low < found.change < found.high


@pytest.mark.parametrize("count", [40, 75, 120, 200, 400])
@pytest.mark.parametrize("drop", [0.02, 0.05])
def test_a_drop_of_just_the_limit_seldom_passes(count, drop):
    """The candidate loses each sample by this chance and gains none, so the binomial law gives the truth."""
    passing = [
        lost
        for lost in range(25)
        if -paired(scores([1] * count), scores([0] * lost + [1] * (count - lost)), 0.95).low <= drop
    ]
    assert sum(math.comb(count, lost) * drop**lost * (1 - drop) ** (count - lost) for lost in passing) < 0.04


@pytest.mark.parametrize("windows", [8, 20, 100])
def test_the_interval_of_a_change_in_perplexity_covers(windows):
    """Each window's mean log probability falls by 0.02 on average, with heavy tails."""
    random, covered = np.random.default_rng(windows), 0
    for _ in range(300):
        before = random.normal(-3, 0.5, windows)
        sides = before, before - 0.02 + 0.03 * random.standard_t(5, windows)
        pair = paired(*(scores(side, metric=PER_TOKEN) for side in sides), 0.95)
        assert pair.is_perplexity
        covered += pair.low <= math.expm1(0.02) <= pair.high
    assert covered >= 0.93 * 300


def test_graded_changes_count_by_their_size():
    before, after = [0.5] * 60, [0.501] * 40 + [0.0] * 20
    assert paired(scores(before), scores(after), 0.95).verdict == "worse"
    small = paired(scores([0.9] * 50), scores([0.9, 0.85] * 25), 0.95)
    assert (small.low, small.high) == pytest.approx((-0.032, -0.018), abs=0.002)
    assert paired(scores([1] * 4), scores([0.9, 0.8, 0.7, 0.6]), 0.95).p_value == 2 / 16


def test_noise_is_seldom_called_a_drop():
    random = np.random.default_rng(0)
    chance = random.beta(2, 1, 200)
    pairs = [paired(*(scores((random.random(200) < chance) * 1.0) for _ in range(2)), 0.95) for _ in range(400)]
    assert np.mean([pair.verdict in ("worse", "better") for pair in pairs]) <= 0.05
    assert np.mean([pair.low < 0 < pair.high for pair in pairs]) > 0.92
