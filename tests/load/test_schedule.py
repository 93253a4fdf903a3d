from dataclasses import replace

import numpy as np
import pytest

from evalkit.load.schedule import Load, Schedule, part_of


def dues(level, count=50_000, seed=0):
    return np.array([arrival.due for arrival in Schedule(replace(level, number=count), seed)])


def test_constant_arrivals_do_not_drift():
    assert dues(Load(None, 3.0, None, None, burstiness=None), 300_001)[-1] == 100_000


@pytest.mark.parametrize("burstiness", [0.25, 1.0, 4.0])
def test_gamma_arrivals_have_the_rate_and_the_spread(burstiness):
    between = np.diff(dues(Load(None, 10.0, None, None, burstiness=burstiness)))
    assert between.mean() == pytest.approx(0.1, rel=0.03)
    assert between.std() / between.mean() == pytest.approx(burstiness**-0.5, rel=0.03)


@pytest.mark.parametrize("seed", range(20))
def test_a_run_has_just_the_arrivals_that_its_rate_gives(seed):
    schedule = Schedule(Load(None, 5.0, None, 20.0, warmup=seed, burstiness=0.25 * (1 + seed)), seed)
    arrivals = list(schedule)
    measured = [arrival.due for arrival in arrivals if not arrival.warmup]
    assert len(measured) == schedule.scheduled() == 100
    assert measured[-1] - measured[0] < 20
    assert [arrival.due for arrival in arrivals] == sorted(arrival.due for arrival in arrivals)


def test_the_seed_decides_the_arrivals():
    level = Load(None, 10.0, None, None)
    assert (dues(level, 9) == dues(level, 9)).all()
    assert (dues(level, 9) != dues(level, 9, seed=1)).any()


def test_a_ramp_rises_evenly_and_the_duration_follows_it():
    schedule = [arrival[:2] for arrival in Schedule(Load(None, 100.0, None, 2.0, ramp_up=4.0, burstiness=None), 0)]
    assert np.histogram([due for due, _ in schedule], range(7))[0].tolist() == [13, 37, 63, 87, 100, 100]
    assert all(warmup == (due < 4) for due, warmup in schedule)


def test_shares_add_up():
    assert [part_of(11, index, 4) for index in range(4)] == [3, 3, 3, 2]
