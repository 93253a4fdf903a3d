"""Default runs, searches and gates on servers that batch, in simulated time. The truth is the scheduler's long run."""

import math
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from evalkit.analysis import capacity
from evalkit.analysis import capacity as sweeps
from evalkit.analysis.comparison.compare import compare
from evalkit.analysis.ranking import RANKED, Entry, close_leaders, rank
from evalkit.analysis.sizing import Assumed, sizing
from evalkit.commands.ab.alternation import Alternation, BlockLimits
from evalkit.commands.tune.rematch import rematch
from evalkit.config.settings import PerfSettings
from tests.support.batching import SLO, A, Bench, D, G, K, long_run
from tests.support.simulated import unexplained

SATURATION = {A: 4.24, K: 5.35, G: 9.83}
CAPACITY = {A: 3.1, K: 4.45}  # within the SLO
NAMES = {A: "A", K: "K", G: "G"}.get


@cache
def medians_of_the_long_run(server, rate, concurrency):
    truth = long_run(server, rate, concurrency, 4000)
    return [np.median(truth.ttft), np.median(truth.tpot), truth.throughput]


@unexplained()
def one_run(server, seed=0, **options):
    return Bench(seed).perf(server, **options)[0][0].run


@pytest.mark.parametrize("rate", [5, 8])
@pytest.mark.parametrize("size", [{}, {"number": 20}, {"duration": 5}], ids=str)
def test_an_overload_passes_no_slo_whatever_the_size(rate, size):
    assert not one_run(A, rate=rate, slo="ttft<=1s", **size).slo.passed


@pytest.mark.parametrize("server", SATURATION, ids=NAMES)
def test_a_slight_overload_fails_an_slo_that_no_request_misses(server):
    for seed in range(3):
        run = one_run(server, seed, rate=1.2 * SATURATION[server], slo="ttft<=600s")
        assert (run.slo.attainment, run.slo.queue_growing, run.slo.passed) == (1, True, False)
        assert run.throughput.requests == pytest.approx(SATURATION[server], rel=0.05)


def test_a_run_too_short_to_show_a_backlog_passes_nothing():
    run = one_run(A, rate=8, number=20, warmup_num=0, slo="ttft<=1s")
    assert (run.slo.attainment, run.slo.passed, run.slo.blockers) == (1, False, ["not_built_up"])
    assert run.warns("not_built_up")
    assert sizing([run], None, Assumed(1, None, 100), "").gpus_needed is None


@pytest.mark.parametrize("server", SATURATION, ids=NAMES)
@pytest.mark.parametrize("tokens_per_chunk", [1, 8])
@pytest.mark.parametrize("load", [0.5, 0.7, None])
def test_a_default_run_is_near_the_long_run(server, tokens_per_chunk, load):
    rate, concurrency = (load * SATURATION[server], None) if load else (None, 32)
    chunked = server.changed(tokens_per_chunk=tokens_per_chunk)
    runs = [one_run(chunked, seed, rate=rate, parallel=concurrency, slo="ttft<=600s") for seed in range(3)]
    measured = np.median([(run.ttft.p50, run.tpot.p50, run.throughput.requests) for run in runs], axis=0)
    assert measured == pytest.approx(medians_of_the_long_run(server, rate, concurrency), rel=0.1)
    assert all(run.slo.passed and not run.warnings for run in runs)


@pytest.mark.parametrize("size", [{}, {"number": 500}, {"number": 40}, {"duration": 20}], ids=str)
@pytest.mark.parametrize("tokens_per_chunk", [1, 3, 8])
def test_slots_stay_apart_whatever_the_size_and_the_chunks(size, tokens_per_chunk):
    run = one_run(D.changed(tokens_per_chunk=tokens_per_chunk), parallel=32, **size)
    assert (run.ttft.p50, run.ttft.max) == pytest.approx((0.146, 0.224), rel=0.02)
    assert run.tpot.min == pytest.approx(0.0725, rel=0.02)  # the last ones did not run on an emptying server
    assert run.throughput.requests == pytest.approx(6.79, rel=0.02)


def test_a_batch_that_is_only_filling_is_no_backlog_and_a_full_one_is():
    for seed in range(4):
        filling = one_run(G, seed, rate=8, duration=30, slo=SLO)
        assert (filling.slo.queue_growing, filling.slo.passed) == (False, True)
        assert not one_run(G, seed, rate=8, duration=30, warmup_num=0, slo=SLO).slo.queue_growing
        assert one_run(G, seed, rate=11, duration=60, slo=SLO).slo.queue_growing


@pytest.mark.parametrize("rate", [0.02, 1])
def test_a_short_run_that_kept_up_has_the_throughput_of_its_rate(rate):
    measured = [one_run(A, seed, rate=rate, number=20).throughput.requests for seed in range(10)]
    assert measured == [pytest.approx(rate)] * 10


def test_each_repeat_has_arrivals_of_its_own():
    first, second = (own.rows.measured["due_time"] for own in Bench().perf(A, rate=2, number=20, repeat=2)[0])
    assert not np.allclose(np.diff(first), np.diff(second))


@pytest.mark.parametrize("server", CAPACITY, ids=NAMES)
@unexplained()
def test_a_searched_rate_is_a_little_below_the_truth(server):
    found = [Bench(seed).perf(server, search="rate", slo=SLO)[1] for seed in range(8)]
    assert all(own.confirmed and own.best <= CAPACITY[server] for own in found)
    assert np.median([own.best for own in found]) >= 0.85 * CAPACITY[server]
    assert not any("confidence" in own.message for own in found)


@unexplained()
def test_a_search_of_the_users_size_is_not_confirmed():
    _, found = Bench().perf(A, search="rate", slo=SLO, number=300)
    assert not found.confirmed
    assert "leave out --number" in found.message


def test_a_run_just_beyond_the_capacity_claims_no_confidence():
    runs = [one_run(A, seed, rate=3.15, number=400, slo=SLO) for seed in range(10)]
    assert sum(run.slo.attainment == 1 for run in runs) >= 3
    assert max(run.slo.confidence or 0 for run in runs) < 0.5


@pytest.mark.parametrize("tokens_per_chunk", [1, 8])
def test_a_search_for_the_concurrency_finds_the_slots(tokens_per_chunk):
    _, found = Bench().perf(A.changed(tokens_per_chunk=tokens_per_chunk), search="parallel", slo=SLO)
    assert (found.best, found.confirmed) == (32, True)


def test_a_tiny_number_still_reaches_each_load_and_finds_no_false_knee():
    runs = [own.run for own in Bench().perf(A, parallel=[2, 4, 8, 16], number=4)[0]]
    assert [run.peak_in_flight for run in runs] == [2, 4, 8, 16]
    assert runs[-1].throughput.output_tokens == pytest.approx(150 * long_run(A, None, 16, 2000).throughput, rel=0.1)
    assert sweeps.knees(runs) == []
    unwarmed = [own.run for own in Bench().perf(A, parallel=[2, 4, 8, 16], number=4, warmup_num=0)[0]]
    assert sweeps.knees(unwarmed) == []
    assert capacity.capacity(unwarmed).runs[0].concurrency <= 4


def test_a_sweep_its_table_and_its_capacity_agree_on_where_it_saturates():
    runs = [own.run for own in Bench().perf(A, sweep=True)[0]]
    assert [run.concurrency for run in runs[-2:]] == [32, 64]
    assert sweeps.knees(runs) == [capacity.capacity(runs).runs[0].id] == [runs[-2].id]


def ab(baseline, candidate, **options):
    bench, settings = Bench(), PerfSettings.build(options)
    pairs = [tuple(replace(step, tags={"side": side}) for side in "ab") for step in bench.steps(settings)]

    def compared(one, other):
        return compare([bench.data[one[0]]], [bench.data[other[0]]])

    alternation = Alternation(pairs, BlockLimits(600, None, None), compared, lambda _: None, lambda: bench.now)
    servers = {"a": baseline, "b": candidate}
    runs, _ = bench.follow(alternation.plan(), lambda step: servers[step.tags["side"]], {"interleaved": "x"})
    return alternation.comparison(), [own.run for own in runs]


def test_ab_does_not_fail_an_equal_engine_for_its_chunks():
    found, _ = ab(D, D.changed(tokens_per_chunk=8), parallel=32)
    metrics = found.levels[0].metrics
    assert [metrics[name].verdict for name in ("ttft.p50", "tpot.p50", "throughput.output_tokens")] == ["same"] * 3
    assert found.verdict == "pass"


@pytest.mark.parametrize("repeat", [1, 3])
def test_equal_servers_pass_at_a_rate_since_the_luck_of_their_arrivals_cancels(repeat):
    bench = Bench(speed=lambda now: 1 + 0.002 * math.sin(now))
    assert compare(*(bench.perf(D, rate=4, repeat=repeat)[0] for _ in range(2))).verdict == "pass"


def test_an_overload_without_an_slo_gives_no_number_of_gpus():
    found = sizing([one_run(A, rate=6)], None, Assumed(1, None, 100), "search")
    assert (found.capacity, found.gpus_needed, found.command) == (pytest.approx(4.24, rel=0.05), None, "search")


def test_ab_shows_one_throughput_and_the_change_of_what_it_shows():
    found, (a, b) = ab(D, D.slower(1.1), parallel=8)
    change = found.levels[0].metrics["throughput.output_tokens"]
    assert found.verdict == "fail"
    assert (change.baseline, change.candidate) == (a.throughput.output_tokens, b.throughput.output_tokens)
    assert (
        change.change == pytest.approx(change.candidate / change.baseline - 1) == pytest.approx(1 / 1.1 - 1, abs=0.005)
    )
    assert a.throughput.requests == pytest.approx(long_run(D, None, 8, 500).throughput, rel=0.01)


def test_ab_passes_no_candidate_whose_replies_are_shorter():
    found, _ = ab(D, replace(D, outputs=(32, 32)), parallel=8)
    assert found.verdict != "pass"
    assert "32 tokens on average, against 64" in found.blockers[0]


@pytest.mark.parametrize(
    ("slowdown", "verdict"), [(1.0, "pass"), (1.06, "inconclusive"), (1.2, "inconclusive"), (2, "fail")]
)
@unexplained()
def test_compare_leaves_to_ab_what_a_restart_could_explain(slowdown, verdict):
    bench = Bench()
    found = compare(*(bench.perf(server, parallel=8, repeat=3)[0] for server in (D, D.slower(slowdown))))
    assert found.verdict == verdict
    assert ("`evalkit ab`" in found.message) == (verdict == "inconclusive")


@pytest.mark.parametrize(("slowdown", "winner"), [(1.0, None), (1.12, "a")])
@unexplained()
def test_drift_does_not_pick_a_tunings_winner(slowdown, winner):
    """The machine is a quarter slower while `a` is first measured, and wanders afterwards."""
    bench = Bench(speed=lambda now: 1.25 if now < 35 else 1 + 0.03 * math.sin(now / 200))
    servers = {"a": D, "b": D.slower(slowdown)}

    def visit(own, concurrencies):
        return [stored.run for stored in bench.perf(servers[own.name], parallel=list(concurrencies))[0]]

    entries = [Entry(name=name, setting={"name": name}, status=RANKED, concurrency=8) for name in servers]
    firsts = [visit(own, [8])[0] for own in entries]
    entries = [
        Entry(**own.to_dict() | {"goodput_per_gpu": run.throughput.requests, "run": run.id})
        for own, run in zip(entries, firsts, strict=True)
    ]
    assert (rank(entries).best, rank(entries).tied) == ({"name": "b"}, [])
    again = rank(rematch(close_leaders(entries), firsts, visit))
    assert (None if again.tied else again.best["name"]) == winner
