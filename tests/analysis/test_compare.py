import json

import numpy as np
import pytest

from evalkit import EvalkitError
from evalkit.analysis import intervals
from evalkit.analysis.comparison import Criteria
from evalkit.analysis.comparison.compare import compare
from tests.support.processes import run
from tests.support.scripted import streaming
from tests.support.simulated import request, simulated, stored, unexplained


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.mark.parametrize(("chance", "freedom", "value"), [(0.975, 1, 12.706), (0.995, 4, 4.604), (0.975, 30, 2.042)])
def test_students_t(chance, freedom, value):
    assert intervals.t_quantile(chance, freedom) == pytest.approx(value, abs=0.002)


@unexplained()
def test_intervals_cover_the_truth_although_neighbours_are_alike(random, monkeypatch):
    truths = {"ttft.mean": 0.1, "ttft.p50": 0.1, "itl.p50": 0.1, "throughput.output_tokens": 1 / 1.1 - 1}
    monkeypatch.setattr("evalkit.analysis.comparison.compare._SHOWN", tuple(truths))  # each metric is resampled
    levels = [
        compare([simulated(random)], [simulated(random, 1.1)], Criteria(metrics=["ttft.mean"])).levels[0]
        for _ in range(150)
    ]
    for name, truth in truths.items():
        assert 0.9 <= np.mean([lv.metrics[name].low <= truth <= lv.metrics[name].high for lv in levels]) < 1, name


@pytest.mark.parametrize(
    ("slowdown", "count", "verdict"),
    [
        (1.5, 320, "worse"),
        (0.65, 320, "better"),
        (1.0, 40, "inconclusive"),
        (1.0, 8000, "same"),
        (1.025, 20_000, "same"),
    ],
)
@unexplained()
def test_verdicts(random, slowdown, count, verdict):
    found = compare([simulated(random, count=count)], [simulated(random, slowdown, count)])
    metrics = found.levels[0].metrics
    assert metrics["ttft.p50"].verdict == verdict
    assert metrics["throughput.output_tokens"].verdict == verdict
    assert bool(found.regressions) == (verdict == "worse")
    assert found.levels[0].basis == "within_run"
    assert bool(metrics["ttft.p50"].note) == (verdict == "inconclusive")
    assert (metrics["ttft.p99"].verdict is None) == (count < 500)


def test_with_repeats_the_interval_is_the_spread_between_runs():
    def side(*ttfts):
        return [stored([request(i, ttft) for i in range(20)], concurrency=1) for ttft in ttfts]

    (level,) = compare(side(1.0, 1.0, 1.0), side(1.0, 1.2, 1.44), Criteria(metrics=["ttft.p50"])).levels
    change, half = level.metrics["ttft.p50"], 2.776 * np.log(1.2) / 3**0.5  # pooled, so with four degrees of freedom
    assert level.basis == "between_runs"
    assert change.verdict == "inconclusive"
    assert (change.low + 1, change.high + 1) == pytest.approx(3.64 / 3 * np.exp([-half, half]), rel=1e-3)


@pytest.mark.parametrize(
    ("failing", "verdict"),
    [
        ((), "same"),
        ([5], "same"),
        (range(0, 320, 64), "inconclusive"),
        (range(0, 320, 20), "worse"),
        (range(320), "worse"),
    ],
)
def test_the_share_of_failures(random, failing, verdict):
    found = compare([simulated(random)], [simulated(random, failing=failing)])
    change = found.levels[0].metrics["failure_share"]
    assert change.change == len(failing) / 320
    assert change.verdict == verdict
    assert ("failure_share" in found.regressions) == (verdict == "worse")


def test_levels_are_matched_and_more_of_them_widen_the_intervals(random):
    before = [simulated(random, streams=n, step=n, workload_hash="a", config={"model": "a"}) for n in (1, 2, 4)]
    after = [simulated(random, streams=n, step=n, workload_hash="b", config={"model": "b"}) for n in (4, 2, 8)]
    found = compare(before, after)
    assert [level.concurrency for level in found.levels] == [2, 4]
    assert found.confidence == 1 - 0.05 / 4  # two loads, and TTFT and TPOT
    assert found.settings == {"model": {"baseline": "a", "candidate": "b"}}
    assert "workloads differ" in found.warnings[0]
    assert "Left out" in found.warnings[1]
    with pytest.raises(EvalkitError, match="no load in common"):
        compare(before[:1], after)


def test_the_command(perf, serve):
    perf(serve(streaming(0.05)), name="fast", number=40, parallel=4, model="a|<b>@c")
    perf(serve(streaming(0.25)), name="slow", number=19, parallel=4)
    done = run("compare", "fast", "slow", "--fail-on-regression", "--json", "-", status=1)
    ttft = json.loads(done.stdout)["levels"][0]["metrics"]["ttft.p50"]
    assert ttft["verdict"] == "worse"
    assert ttft["low"] < ttft["change"] < ttft["high"]
    assert all(part in done.stderr for part in ("drift", "model differs", "few_samples", "FAIL: regression in"))
    assert max(map(len, done.stderr.splitlines())) <= 80
    markdown = run("compare", 1, 2, "--markdown", status=1).stdout
    assert "| **worse** |" in markdown
    assert r"a\|&lt;b&gt;@&#8203;c" in markdown
    run("compare", 1, 2, "--fail-on-regression", "--metric", "failure_share")
    assert "cannot pass" in run("compare", 1, 2, "--fail-on-regression", "--metric", "ttft.p99", status=2).stderr
    run("compare", 2, 1, "--fail-on-regression", "--metric", "ttft.p50")
    assert "Did you mean ttft.p50?" in run("compare", 1, 2, "--metric", "ttft_p50", status=2).stderr


@pytest.mark.parametrize(("behind", "is_slower"), [(0.0, False), (0.1, True)])
def test_an_open_loops_throughput_is_not_blurred_by_the_arrivals_that_both_share(random, behind, is_slower):
    dues = random.exponential(0.01, 320).cumsum()

    def side(slip):
        return [
            stored(
                [request(due, 0.01 + slip * due, 0.05 + slip * due + 0.002 * random.random()) for due in dues],
                rate=100.0,
            )
        ]

    change = compare(side(0.0), side(behind)).levels[0].metrics["throughput.output_tokens"]
    assert (change.verdict == "same", change.within_drift) == (not is_slower, is_slower)


@pytest.mark.parametrize("metric", ["ttft", "time_to_answer", "max_itl"])
def test_a_rare_class_is_gated_on_any_metric(metric):
    def side(of_the_rare):
        classes = ["usual" if seq % 10 else "rare" for seq in range(300)]
        waits = {"usual": 0.1, "rare": of_the_rare}
        rows = [request(seq, traffic_class=name) | {metric: waits[name]} for seq, name in enumerate(classes)]
        return [stored(rows, concurrency=1, started_at=of_the_rare)]

    comparison = compare(side(0.1), side(0.5), Criteria(metrics=[f"{metric}.p50"]))
    assert comparison.message == f"FAIL: regression in {metric}.p50 of rare (+400%)."


def test_a_run_that_is_too_short_for_its_slo_is_not_said_to_miss_it():
    short = stored([request(seq / 10) for seq in range(20)], rate=10.0, config={"slo": ["ttft<=1s"]})
    assert short.run.slo.outcome == "inconclusive"
    assert compare([short], [short]).warnings == ["Run 1 has warnings: not_built_up. See `evalkit show 1`."]


def test_a_baseline_that_the_client_held_back_vouches_for_no_candidate():
    def side(send_delay):
        rows = [request(at * 1.3, 0.1, 1.0, [0.1] * 9, send_delay=send_delay) for at in range(200)]
        return [stored(rows, id=1 + bool(send_delay), started_at=send_delay)]

    assert side(0.3)[0].run.warns("client_bound")
    (blocker,) = compare(side(0.3), side(0.0)).blockers
    assert blocker.startswith("The client held run 2 back")
    assert compare(side(0.0), side(0.3)).blockers == []
