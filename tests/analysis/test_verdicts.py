"""The one verdict of a comparison, on runs whose truth is known."""

import re
from dataclasses import replace

import numpy as np
import pytest

from evalkit.analysis import intervals
from evalkit.analysis.comparison import Criteria
from evalkit.analysis.comparison.compare import compare
from evalkit.analysis.comparison.shifts import change_points
from evalkit.commands.compare.result import ComparisonResult
from evalkit.report.presentation import as_text
from evalkit.store.rows import StoredScore
from tests.support.drifting import Machine
from tests.support.simulated import request, simulated, stored, unexplained


@pytest.fixture
def random():
    return np.random.default_rng(0)


@unexplained()
def runs(random, factors, **more):
    return [simulated(random, factor, repeat=n, **more) for n, factor in enumerate(factors)]


@pytest.mark.parametrize(
    ("slowdown", "count", "verdict"),
    [(1.3, 320, "fail"), (0.7, 40, "pass"), (1.0, 4000, "pass"), (1.0, 40, "inconclusive"), (1.0, 6, "inconclusive")],
)
@unexplained()
def test_only_what_is_shown_passes(random, slowdown, count, verdict):
    found = compare([simulated(random, count=count)], [simulated(random, slowdown, count)])
    assert found.verdict == verdict
    assert found.message.lower().startswith(verdict)
    assert next(iter(found.to_dict())) == "verdict"


def test_the_table_of_a_pass_leaves_nothing_open(random):
    baseline, candidate = ([simulated(random, speed, id=id, count=2000)] for id, speed in ((1, 1.0), (2, 0.965)))
    found = compare(baseline, candidate)
    assert (found.verdict, found.levels[0].metrics["tpot.p50"].verdict) == ("pass", "inconclusive")
    text = as_text(ComparisonResult((), found).presentation())
    gated = text.partition("Not gated")[0].partition("Verdict\n")[2].splitlines()
    assert gated[3].split()[::6] == ["tpot.p50", "passes"]
    assert not any("inconclusive" in line for line in gated)
    assert "settle" not in text


@unexplained()
def test_the_advice_is_about_enough(random):
    found = compare([simulated(random)], [simulated(random)], Criteria(0.1, ["ttft.p50"]))
    while found.verdict == "pass" or abs(found.levels[0].metrics["ttft.p50"].change) > 0.03:
        found = compare([simulated(random, count=100)], [simulated(random, count=100)], Criteria(0.1, ["ttft.p50"]))
    assert f"About {found.more_needed:,} more requests" in found.message
    assert 20 <= found.more_needed <= 1000


@unexplained()
def steady_side(ttft, slow=(), run_ids=(1, 2, 3), count=64):
    """Three repeats at concurrency 1, in which the requests at the places `slow` wait four times as long."""
    waits = [ttft * (4 if place in slow else 1 + place % 5 / 1000) for place in range(count)]
    made = [request(float(place), wait, 1.0, max_itl=wait) for place, wait in enumerate(waits)]
    return [stored(made, id=run_id, started_at=ttft + len(slow), repeat=run_id, concurrency=1) for run_id in run_ids]


@pytest.mark.parametrize(("slow", "verdict"), [(range(0, 64, 30), "inconclusive"), (range(0, 64, 8), "fail")])
def test_a_tail_that_grew_passes_no_gate(slow, verdict):
    found = compare(steady_side(0.1), steady_side(0.1, slow))
    assert found.levels[0].metrics["ttft.p50"].verdict == "same"
    assert found.verdict == verdict
    assert "ttft.p9" in found.message


def test_the_longest_gap_can_be_gated():
    assert compare(steady_side(0.1), steady_side(0.2), criteria=Criteria(metrics=["max_itl.p50"])).verdict == "fail"


def test_a_millisecond_of_ttft_blocks_nothing():
    assert compare(steady_side(0.004), steady_side(0.005)).verdict == "pass"
    assert compare(steady_side(0.004), steady_side(0.02)).verdict == "fail"


@pytest.mark.parametrize("seed", range(30))
def test_advice_is_never_to_repeat_more_than_ten_times(seed):
    random = np.random.default_rng(seed)
    found = compare(*(runs(random, np.exp(0.02 * random.normal(size=3))) for _ in range(2)))
    assert all(int(count) <= 10 for count in re.findall(r"--repeat (\d+)", found.message))
    assert found.verdict != "fail"


def test_noisy_repeats_of_a_doubling_are_caught(random):
    assert compare(runs(random, [1, 1.03, 0.98]), runs(random, [1.8, 2.5, 1.9])).verdict == "fail"
    assert compare(runs(random, [1, 1.05]), runs(random, [2.0, 2.14])).verdict == "fail"


def test_a_noisy_load_does_not_borrow_the_calm_of_the_others(random):
    calm = [run for streams in (1, 2, 4) for run in runs(random, [1, 1, 1], streams=streams)]
    again = [run for streams in (1, 2, 4) for run in runs(random, [1, 1, 1], streams=streams)]
    found = compare(calm + runs(random, [0.8, 1.0, 1.2]), again + runs(random, [1.0, 1.2, 1.45]))
    assert found.verdict == "inconclusive"
    assert "evalkit ab" in found.message


def test_a_baseline_of_several_commands_lends_its_spread_to_one_run(random):
    nights = [simulated(random, factor, invocation_id=n) for n, factor in enumerate([0.9, 1.1, 1.0, 0.92, 1.08])]
    found = {factor: compare(nights, [simulated(random, factor, invocation_id=9)]) for factor in (1.15, 1.8)}
    assert [own.verdict for own in found.values()] == ["inconclusive", "fail"]
    assert found[1.8].levels[0].basis == "between_runs"


@pytest.mark.parametrize(("before", "after", "verdict"), [(0, 0, "pass"), (3, 0, "pass"), (0, 2, "inconclusive")])
def test_failures(random, before, after, verdict):
    sides = [[simulated(random, count=40, failing=range(0, 10 * count, 10))] for count in (before, after)]
    assert compare(*sides, criteria=Criteria(metrics=["failure_share"])).verdict == verdict


def scored(random, count, wrong):
    fields = {"weight": 1, "answered": True, "extracted": True, "cut_off": False, "metric": "m", "scorer": "s/1"}
    scores = [StoredScore(sample_id=str(n), seq=n, score=float(n >= wrong), **fields) for n in range(count)]
    return [replace(simulated(random, count=20, kind="eval"), scores=scores)]


@pytest.mark.parametrize(
    ("count", "lost", "max_drop", "verdict"),
    [
        (20, 0, 0.02, "inconclusive"),
        (200, 0, 0.02, "pass"),
        (200, 3, 0.02, "inconclusive"),
        (200, 30, 0.02, "fail"),
        (2000, 10, 0.02, "pass"),
        (2000, 10, 0.001, "fail"),
    ],
)
def test_a_score_must_be_shown_within_max_drop(random, count, lost, max_drop, verdict):
    found = compare(scored(random, count, 0), scored(random, count, lost), Criteria(max_drop=max_drop))
    assert found.verdict == verdict
    assert bool(found.regressions) == (lost >= 10)
    if (count, lost) == (20, 0):
        enough = count + found.more_needed
        assert compare(scored(random, enough, 0), scored(random, enough, 0)).verdict == "pass"


def test_an_interval_holds_however_often_it_is_looked_at(random):
    def ever_wrong(values):
        halves = ((n, intervals.half_width_at_any_time(values[:n], 0.9)) for n in range(1, len(values)))
        return any(half is not None and abs(values[:n].mean()) > half for n, half in halves)

    assert 0.01 < np.mean([ever_wrong(random.normal(size=100)) for _ in range(400)]) <= 0.1


def test_ab_sees_through_drift(random):
    found, sent = Machine(random).ab(1.2)
    change = found.levels[0].metrics["latency.p50"]
    assert (found.verdict, found.levels[0].basis) == ("fail", "paired")
    assert change.low < 0.2 < change.high
    assert sent < 600


@pytest.mark.parametrize("seed", range(20))
def test_a_lasting_change_is_found_where_it_began(seed):
    random = np.random.default_rng(seed)
    before, during = random.integers(6, 20, 2)
    values = np.concatenate([np.zeros(before), np.full(during, 0.25), np.zeros(8 * (seed % 2))])
    values += random.normal(0, 0.02, len(values))
    values[2] += 0.7  # one bad night
    assert change_points(values, 0.05, 0.01) == [before, before + during][: 1 + seed % 2]


def test_noise_a_spike_and_a_change_of_two_runs_are_not_lasting(random):
    assert np.mean([bool(change_points(random.normal(0, 0.1, 30), 0.05, 0.05)) for _ in range(100)]) <= 0.05
    for ending in ([0.5, 0, 0, 0], [0.5, 0.5], [0.03] * 6):
        assert (
            change_points(np.append(np.zeros(9), ending) + random.normal(0, 0.002, 9 + len(ending)), 0.05, 0.05) == []
        )


def test_the_requests_in_flight_at_a_stop_do_not_change_its_precision(random):
    ok = simulated(random, count=140).rows.ok
    order = np.argsort(ok["end_time"])
    at_the_look, later = (
        {name: ok[name][order[:count]] for name in intervals.PRECISION_COLUMNS} for count in (126, 140)
    )
    assert intervals.next_look(105) == 126
    assert (
        intervals.relative_half_widths(at_the_look, open_loop=False)
        == intervals.relative_half_widths(later, open_loop=False)
        != {}
    )
