"""Searches and throughput on a queue whose capacity is plain arithmetic. No time passes here."""

import heapq
from array import array
from itertools import count
from random import Random

import pytest

from evalkit.analysis import capacity as sweeps
from evalkit.config.settings import PerfSettings
from evalkit.load.messages import Started
from evalkit.load.record import Choice, Record
from evalkit.load.schedule import Pause, Schedule
from evalkit.report import slo_verdict
from evalkit.run.loads import listed_loads, load_for
from evalkit.run.planners.search import search
from tests.support.simulated import pattern, request, summary, unexplained


class Queue:
    """A server that has so many slots, each taking `ttft` and then `gap` for every later token."""

    def __init__(self, slots, ttft, gap, tokens, turns=1, think=0.0, **options):
        self.settings = PerfSettings.build({"arrival": "constant", "multi_turn": turns > 1} | options)
        self.slots, self.ttft, self.gaps, self.turns, self.think = slots, ttft, [gap] * (tokens - 1), turns, think
        self.service = ttft + sum(self.gaps)
        self.capacity = slots / self.service / turns
        self.runs, self.longest_waits = [], []

    def follow(self, planner):
        try:
            step = next(planner)
            while True:
                step = planner.send(self.run(step.load))
        except StopIteration as end:
            return end.value

    def run(self, level):
        schedule, waiting, ending, free, rows = Schedule(level, 0), [], [], [0.0] * self.slots, []
        deadline = float("inf")

        def serve_until(now):
            while waiting and waiting[0][0] < min(now, deadline):
                due, job, turn, warmup = heapq.heappop(waiting)
                wait = max(0.0, free[0] - due)
                heapq.heapreplace(free, end := due + wait + self.service)
                about = {"turn": turn, "turns": self.turns, "think_time": self.think, "warmup": warmup}
                tokens = len(self.gaps) + 1
                rows.append(request(due, wait + self.ttft, end - due, self.gaps, completion_tokens=tokens, **about))
                if schedule.filling:
                    schedule.filling.started(Started(job, True, due, turn, 0))
                    heapq.heappush(ending, (end, job, self._record(job, due, wait, turn)))
                if turn + 1 < self.turns and (level.fills or not warmup):
                    is_early = schedule.measured_from is None or end + self.think < schedule.measured_from
                    heapq.heappush(waiting, (end + self.think, job, turn + 1, warmup and is_early))
            while schedule.filling and ending and ending[0][0] < now:
                schedule.filling.ended(heapq.heappop(ending)[2])

        jobs = count()
        for arrival in schedule:
            if isinstance(arrival, Pause):
                serve_until(arrival.until)
            else:
                heapq.heappush(waiting, (arrival.due, next(jobs), 0, arrival.warmup))
                deadline = arrival.deadline or deadline
        deadline = deadline if self.turns > 1 else float("inf")
        serve_until(deadline)
        self.longest_waits.append((level.rate, max(row["ttft"] for row in rows) - self.ttft))
        config = {"slo": self.settings.slo_texts}
        self.runs.append(summary(rows, id=len(self.runs), rate=level.rate, config=config))
        return self.runs[-1]

    def _record(self, job, due, wait, turn):
        times = array("d", [wait + self.ttft]).tobytes()
        choice = Choice(times, None, None, "length", "", 0, "", [], [], {}, [], None, False)
        ended, usage = due + wait + self.service, {"completion": len(self.gaps) + 1}
        is_last = turn + 1 == self.turns
        return Record(job, True, due, ended, written=due, streamed=True, choices=[choice], usage=usage, last=is_last)


# These seeds draw each two of the choices together, as do those of the next test.
@pytest.mark.parametrize("seed", [0, 2, 3, 4, 6, 9, 10, 11, 13, 14, 21, 27, 29, 31, 37, 38, 46, 49, 52, 58])
@unexplained()
def test_a_search_answers_just_below_the_capacity(seed):
    random = Random(seed)
    server = [random.choice([2, 4, 16]), random.choice([0.02, 0.15, 1.0]), 0.005, random.choice([4, 32, 256])]
    turns, think = random.choice([(1, 0), (1, 0), (2, 0), (3, 2), (6, 0.5)])
    slo = random.choice([f"ttft<={server[1] + 0.3}s", f"ttft.p99<={server[1] + 0.65}s", "latency<=600s"])
    size = random.choice([{}, {"duration": 2}, {"number": 10}])
    queue = Queue(*server, turns, think, search="rate", rate=random.uniform(0.5, 6), slo=slo, **size)
    found = queue.follow(search(queue.settings, [pattern()], lambda _: None))
    # With few slots, the turns of different conversations collide, and miss a tight SLO at a rate below the capacity.
    late = [rate for rate, wait in queue.longest_waits if turns > 1 and "ttft" in slo and wait > 0.3]
    assert 0.85 * min([queue.capacity, *late]) <= found.best <= queue.capacity
    assert found.rate_unit == ("conversations" if turns > 1 else "requests")
    assert found.request_rate == pytest.approx(found.best * turns)
    assert len(queue.runs) < 25


@pytest.mark.parametrize("seed", [0, 1, 2, 4, 7, 8, 10, 12, 18, 24, 35, 41, 51])
def test_no_throughput_passes_the_ceiling(seed):
    random = Random(seed)
    server = [random.choice([1, 4, 16]), random.choice([0.02, 0.5]), 0.05, random.choice([2, 8, 64])]
    queue = Queue(*server, rate=1)
    overload, number = random.choice([1.5, 4, 50]), server[0] * random.choice([4, 5, 20])
    level = load_for(queue.settings, None, overload * queue.capacity, number)
    made = queue.run(level)
    ceiling = queue.capacity * server[3]
    assert made.throughput == made.steady_throughput
    assert made.throughput.output_tokens == pytest.approx(ceiling, rel=0.02)
    assert made.steady_throughput.requests == pytest.approx(queue.capacity, rel=0.02)


def test_a_short_run_of_conversations_says_that_they_had_not_built_up():
    def run_for(duration, **options):
        queue = Queue(16, 0.15, 0.005, 256, 4, 2, rate=2, duration=duration, **options)
        return queue.run(listed_loads(queue.settings)[0])

    assert run_for(10, warmup_num=0).warns("not_built_up")
    for made in (run_for(48, warmup_num=0), run_for(10), run_for(None)):
        assert not made.warns("not_built_up")
        assert made.throughput.requests == pytest.approx(2 * 4, rel=0.02)


@pytest.mark.parametrize(
    ("rate", "seconds", "growing"), [(5, 10, False), (9, 20, False), (13, 10, True), (20, 8, True)]
)
def test_an_overload_shows_on_a_server_that_batches_every_request(rate, seconds, growing):
    """A step takes 2.5 ms for each request in it, so 40 steps each give a capacity of 10 requests a second."""
    waiting, running, rows, now = [index / rate for index in range(rate * seconds)], {}, [], 0.0
    while waiting or running:
        while waiting and waiting[0] <= now:
            running[waiting.pop(0)] = 40
        now += max(0.01, 0.0025 * len(running))
        rows += [request(due, 0.02, now - due) for due, left in running.items() if left == 1]
        running = {due: left - 1 for due, left in running.items() if left > 1}
    assert summary(rows, rate=rate, config={"slo": ["ttft<=1s"]}).slo.queue_growing == growing


def test_a_few_milliseconds_more_on_short_replies_are_no_backlog():
    rows = [request(n / 20, 0.01, 0.02 + n / 4000) for n in range(200)]
    assert summary(rows, rate=20.0, config={"slo": ["ttft<=1s"]}).slo.passed


@unexplained()
def test_noise_is_seldom_taken_for_a_backlog():
    def growing(random):
        rows = [request(float(at), 0.1, random.lognormvariate(0, 0.5)) for at in range(12)]
        return summary(rows, rate=1.0, config={"slo": ["ttft<=1s"]}).slo.queue_growing

    assert sum(growing(Random(seed)) for seed in range(300)) <= 3


def test_a_burst_that_drained_is_no_backlog():
    """These are a probe's times on the bundled server, at two thirds of the rate at which it saturates."""
    due = [0, 5, 6, 116, 140, 143, 165, 195, 276, 294, 297, 297, 502, 528, 555, 559, 588, 619, 674, 704, 726, 860]
    latencies = [97, 101, 100, 88, 98, 105, 92, 78, 98, 90, 97, 98, 98, 110, 108, 116, 117, 149, 145, 142, 129, 77]
    rows = [request(at / 100, 0.2, latency / 100) for at, latency in zip(due, latencies, strict=True)]
    rows[:12] = [row | {"warmup": 1} for row in rows[:12]]
    made = summary(rows, rate=2.0, config={"slo": ["ttft<=2s"]})
    assert (made.slo.passed, made.throughput.requests) == (True, pytest.approx(2))


def test_the_knee_is_the_lowest_load_with_nearly_all_the_throughput():
    def level(streams, latency):
        made = [request(turn * latency, latency=latency) for turn in range(5) for _ in range(streams)]
        return summary(made, id=streams, concurrency=streams)

    latencies = {1: 1.455, 2: 2.374, 4: 3.317, 8: 4.297, 16: 8.386}  # of the bundled server with eight slots
    assert sweeps.knees([level(*item) for item in latencies.items()]) == [8]


@pytest.mark.parametrize("slo", ["ttft.p99<=800ms", "itl.p90<=30ms"])
def test_a_missed_statistic_shows_in_attainment_goodput_and_the_verdict(slo):
    rows = [request(float(i), 3.87, 4, [3.87] * 2) if i % 2 else request(float(i)) for i in range(100)]
    made = summary(rows, config={"slo": [slo]})
    assert made.slo.attainment == 0.5
    assert made.slo.passed is False
    assert made.goodput == pytest.approx(made.throughput.requests / 2)
    assert made.slo.measured == {slo: pytest.approx(3.87)}
    assert slo_verdict.verdict(made).startswith("FAIL: ")
    assert " is 3,870 ms; the SLO is " in slo_verdict.verdict(made)


def test_the_clients_stall_is_known_by_the_misses_that_it_caused():
    rows = [request(at / 4, send_delay=max(0.0, 101.5 - at / 4) * (at >= 400)) for at in range(100, 1300)]
    rows = [row | {"end_time": row["end_time"] + row["send_delay"]} for row in rows]
    usual = {"rate": 4.0, "config": {"slo": ["ttft<=200ms"], "slo_attainment": 1}}
    assert summary(rows, [(0, 100.0, 1.5)], **usual).warns("client_bound")
    assert not summary(rows, [(0, 200.0, 1.5)], **usual).warns("client_bound")


def test_a_failed_requests_time_is_not_idle():
    rows = [request(at / 100, 0.001, 0.01, send_delay=0.015) for at in range(5)]
    rows += [request(0.1, None, None, status="failed", error_kind="timeout", end_time=3.1), request(3.1, 0.001, 0.01)]
    assert not summary(rows).warns("client_bound")


@pytest.mark.parametrize(("wait", "growing"), [(0.0, False), (0.1, True)])
def test_replies_that_grow_longer_are_no_backlog(wait, growing):
    rows = [
        request(n / 4, 0.07 + wait * n, 0.07 + wait * n + 0.01 * (20 + 2 * n), completion_tokens=20 + 2 * n)
        for n in range(200)
    ]
    assert summary(rows, rate=4, config={"slo": ["ttft<=60s"]}).slo.queue_growing == growing
