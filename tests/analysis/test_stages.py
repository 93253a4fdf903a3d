"""Stages and the recovery from a surge, against the engine model's own queue, arithmetic, and rows that are chosen."""

from random import Random

import numpy as np
import pytest

from evalkit.analysis.capacity import capacity
from evalkit.analysis.comparison.compare import compare
from evalkit.analysis.sizing import Assumed, sizing
from evalkit.config.settings import PerfSettings
from evalkit.errors import EvalkitError
from evalkit.load.schedule import Schedule
from evalkit.load.stages import edges_of, parse_stages
from evalkit.report.overview import overview
from evalkit.run.loads import listed_loads
from evalkit.run.planners.base import each_step
from evalkit_server.engine_model import Profile, Scheduler, Sequence
from tests.support.batching import A, Bench, G, Server
from tests.support.simulated import request, stored, summary, unexplained

SURGE = "60s:2 20s:10 120s:2"
# Sixteen requests at once, of two seconds each, make eight a second.
SLOTS = Server(Profile(step_ms=20, max_sequences=16), (10, 10), (100, 100))


def staged(server, stages, slo=("ttft<=1s",), seed=0, **options):
    bench, settings = Bench(seed), PerfSettings.build({"stages": stages, **options})
    config = {"stages": stages.split(), "slo": list(slo)}
    (data,), _ = bench.follow(each_step(bench.steps(settings), 1), lambda _: server, config)
    return data


def queue_falls_to(length, server, data, after):
    """The truth: the seconds from `after`, into the stages, until the scheduler's own queue is that short."""
    rows, scheduler, now = data.rows.by_due_time(), Scheduler(server.profile), 0.0
    arrivals = list(zip(rows["due_time"], rows["prompt_tokens"], rows["completion_tokens"], strict=True))[::-1]
    after, waiting = after + rows.measured["due_time"].min(), set()
    while now < after or len(waiting) > length:
        now = max(now, arrivals[-1][0]) if scheduler.is_idle else now
        while arrivals and arrivals[-1][0] <= now:
            scheduler.add(sequence := Sequence(*map(int, arrivals.pop()[1:])))
            waiting.add(sequence)
        step = scheduler.step()
        now, waiting = now + step.seconds, waiting - set(step.started)
    return now - after


@pytest.mark.parametrize("shape", [{}, {"arrival": "constant"}, {"burstiness": 0.01}])
def test_each_stage_has_just_its_number_of_arrivals(shape):
    (load,) = listed_loads(PerfSettings.build({"stages": "10s:5,0.7s:30 5s:0 1m:0.26", "warmup_num": 7, **shape}))
    arrivals = list(Schedule(load, 1))
    dues = [arrival.due for arrival in arrivals if not arrival.warmup]
    assert len(arrivals) - len(dues) == 7
    assert dues == sorted(dues)
    assert np.histogram(dues, dues[0] + np.array(edges_of(load.stages)) - 1e-9)[0].tolist() == [50, 21, 0, 16]
    assert (load.number, load.peak_rate, load.seconds) == (87, 30, 75.7)
    run = summary([request(1.8e9 + due) for due in dues], config={"stages": list(map(str, load.stages))}, rate=1)
    assert [stage.requests.sent for stage in run.stages] == [50, 21, 0, 16]


@pytest.mark.parametrize(
    ("slo", "wait"),
    [("ttft<=1s", 1), ("latency<=5s", 3), ("ttft.p90<=1.5s", 1.5), ("ttft.p50<=1s", 1), ("ttft.mean<=1s", 1)],
)
@pytest.mark.parametrize(("surge", "base"), [(12, 4), (16, 6)])
@unexplained()
def test_recovery_and_throughput_follow_from_fluid_arithmetic(slo, wait, surge, base):
    run = staged(SLOTS, f"30s:{base} 20s:{surge} 120s:{base}", [slo], arrival="constant").run
    before, during, after = run.stages
    # The backlog shrinks by what the server has to spare, until it is as long as the SLO allows. It does so in
    # waves of two seconds.
    backlog = 20 * (surge - 8) - (16 - 2 * base)
    assert during.recovery == pytest.approx((backlog - 8 * wait) / (8 - base), abs=0.05 * backlog / (8 - base) + 2)
    assert [stage.recovery_status for stage in run.stages] == [None, "recovered", None]
    assert [(stage.start, stage.requests.ok) for stage in run.stages] == [
        (0, 30 * base),
        (30, 20 * surge),
        (50, 120 * base),
    ]
    assert before.throughput.output_tokens == pytest.approx(100 * base, rel=0.01)
    assert during.throughput.output_tokens == pytest.approx(800, rel=0.02)
    assert after.throughput.requests == pytest.approx(base + 20 * (surge - 8) / 120, rel=0.02)
    assert (before.slo.passed, during.slo.passed) == (True, False)
    assert run.rate == pytest.approx((150 * base + 20 * surge) / 170, rel=1e-3)
    assert (run.achieved_rate, run.throughput.requests) == pytest.approx((run.rate, run.rate), rel=0.005)
    assert (run.slo.queue_growing, run.blockers, run.warnings, run.steady_throughput) == (False, [], [], None)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("slo", ["ttft<=1s", "ttft.p95<=1s"])
@unexplained()
def test_recovery_is_when_the_engines_queue_has_drained(seed, slo):
    data = staged(A, SURGE, [slo], seed)
    # It admits about four requests in the second that the SLO allows. A queue that short may still grow once more.
    truth = queue_falls_to(4, A, data, 80)
    assert truth - 1 < data.run.stages[1].recovery < 1.15 * truth
    assert not data.run.slo.queue_growing


@pytest.mark.parametrize("slo", ["tpot<=30ms", "itl.p90<=35ms", "itl.mean<=28ms"])
def test_a_server_that_admits_everything_recovers_as_its_batch_shrinks(slo):
    run = staged(G, "30s:3 10s:25 60s:3", [slo]).run
    assert run.stages[1].recovery_status == "recovered"
    assert 0 < run.stages[1].recovery < 20
    assert (run.slo.queue_growing, run.blockers) == (False, [])


@pytest.mark.parametrize(
    ("stages", "statuses", "is_left"),
    [
        ("20s:2 20s:4 30s:2", [None, "held", None], False),
        ("20s:4 20s:16 20s:6", [None, "never", None], True),  # it shrinks, but not in time
        ("20s:4 20s:16", [None, None], True),
        ("20s:2 20s:4 30s:5", [None, None, None], False),
        ("20s:4 20s:16 2s:4", [None, "too_few", None], True),
        ("20s:4 20s:16 5s:0", [None, "too_few", None], True),
        ("20s:4 20s:16 40s:0", [None, "too_few", None], False),
        ("20s:4 20s:16 40s:0 20s:4", [None, "in_a_pause", None, None], False),
        ("20s:4 10s:0 20s:4", [None, None, None], False),
        ("20s:4 20s:16 10s:4 5s:16 90s:4", [None, "never", None, "recovered", None], False),
        ("20s:4 10s:16 10s:16 10s:7 70s:4", [None, None, "recovered", "recovered", None], False),
        ("20s:4 10s:16 40s:4 30s:12", [None, "recovered", None, None], True),
        ("20s:4 20s:16 10s:2 70s:4", [None, "recovered", None, None], False),
    ],
)
@unexplained()
def test_what_follows_a_surge_and_whether_a_backlog_is_left(stages, statuses, is_left):
    run = staged(SLOTS, stages).run
    assert [stage.recovery_status for stage in run.stages] == statuses
    assert [stage.recovery is not None for stage in run.stages] == [
        status in ("held", "recovered", "in_a_pause") for status in statuses
    ]
    assert (run.slo.queue_growing, run.blockers) == (is_left, [])
    unjudged = staged(SLOTS, stages, ()).run
    assert unjudged.warns("queue_growing") == is_left
    assert [stage.recovery_status for stage in unjudged.stages] == [status and "no_slo" for status in statuses]


def chosen(is_slow, slo="ttft<=1s", until=130, stages=("10s:5", "10s:10", "110s:5"), more=lambda _: {}, **run):
    """A run whose surge ends at 20 s. `is_slow` is asked of each request, with the seconds since then."""
    parsed = parse_stages(stages)
    dues = [
        round(edge + index / stage.rate, 6)
        for stage, edge in zip(parsed, edges_of(parsed), strict=False)
        for index in range(stage.arrivals)
    ]
    waits = {due: 3.0 if is_slow(round(due - 20, 6)) else 0.1 for due in dues if due < until}
    rows = [request(1.8e9 + due, wait, wait + 0.5, **more(due)) for due, wait in waits.items()]
    return stored(rows, config={"stages": stages, "slo": [slo] if slo else []}, rate=5.4, **run)


@pytest.mark.parametrize("slo", ["ttft<=1s", "ttft.p99<=1s", "ttft.p50<=1s", "ttft.mean<=1s"])
@pytest.mark.parametrize("stray", [(), (32,), (40,), (129.8 - 20,), (60, 60.2, 60.4, 60.8, 61, 61.2, 61.4, 61.6)])
@unexplained()
def test_neither_a_stray_miss_nor_a_lucky_request_moves_the_recovery(slo, stray):
    lucky = (0, 5, 12, 12.2, 12.4, 25)
    run = chosen(lambda at: (-5 < at < 30 and at not in lucky) or at in stray, slo).run
    assert run.stages[1].recovery == pytest.approx(30)
    calm = chosen(lambda at: at in stray, slo).run.stages[1]
    assert (calm.recovery, calm.recovery_status) == (0, "held")


def test_a_backlog_that_only_some_requests_feel_counts_too():
    run = chosen(lambda at: -5 < at < 30 and round(at * 5) % 8 == 0).run
    assert run.stages[1].recovery == pytest.approx(29, abs=5)


@pytest.mark.parametrize("seed", range(10))
def test_misses_that_go_on_are_no_recovery(seed):
    random = Random(seed)
    run = chosen(lambda at: -5 < at < 10 or random.random() < 0.06).run
    assert (run.stages[1].recovery, run.stages[1].recovery_status) == (None, "never")
    assert ("Recovery", "none after stage 2: the SLO did not hold again before the last stage ended") in overview(run)


def test_failed_requests_are_misses():
    run = chosen(lambda _: False, more=lambda due: {"status": "failed"} if 15 < due < 27 else {}).run
    assert run.stages[1].recovery == pytest.approx(7)


def test_each_class_is_held_to_its_own_slo():
    classes = {"chat": {"slo": ["ttft<=1s"]}, "batch": {"slo": ["ttft<=5s"]}}

    def named(due):
        return {"traffic_class": "chat" if round(due * 5) % 2 == 0 else "batch"}

    run = chosen(lambda at: -5 < at < 10 or (at < 40 and round(at * 5) % 2), None, more=named, classes=classes).run
    assert run.stages[1].recovery == pytest.approx(10)
    assert run.stages[1].slo.targets == ["chat: ttft<=1s", "batch: ttft<=5s"]


def test_a_run_that_was_cut_short_tells_only_what_it_saw():
    late, early = (chosen(lambda at: -5 < at < 10, until=until, status="interrupted").run for until in (60, 15))
    assert [stage.complete for stage in late.stages] == [True, True, False]
    assert late.stages[1].recovery == pytest.approx(10)
    assert (late.stages[2].throughput, late.stages[2].slo) == (None, None)
    assert (early.stages[1].recovery, early.stages[1].recovery_status) == (None, "too_few")
    assert early.throughput == early.stages[0].throughput
    assert not any(stage.complete for stage in chosen(bool, until=0, status="interrupted").run.stages)


def test_arrivals_that_never_got_a_slot_are_misses_of_their_stage():
    run = chosen(lambda _: False, until=30, scheduled=700, concurrency=4).run
    assert [stage.unsent_requests for stage in run.stages] == [0, 0, 500]
    assert run.stages[2].slo.attainment == pytest.approx(50 / 550)
    assert run.stages[1].recovery is None


def test_stages_show_no_capacity_and_compare_only_with_the_same():
    one, other = (chosen(lambda _: False, stages=("10s:5", "10s:10", last)) for last in ("110s:5", "111s:5"))
    assert one.run.passed
    assert capacity([one.run]) is None
    assert "--stages shows no capacity" in sizing([one.run], None, Assumed(expected_rate=9), "").message
    assert compare([one], [one]).levels[0].name == "stages 10s:5 10s:10 110s:5"
    with pytest.raises(EvalkitError, match="same --parallel and --stages"):
        compare([one], [other])
