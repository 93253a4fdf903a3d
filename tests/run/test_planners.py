"""Planners, on servers that are only arithmetic. No time passes here."""

import pytest

from evalkit.analysis import capacity as sweeps
from evalkit.commands.perf.result import LoadResult
from evalkit.config.settings import PerfSettings
from evalkit.report.presentation import as_text
from evalkit.run.loads import listed_loads
from evalkit.run.planners import choose_planner
from evalkit.run.planners.base import CutShort
from tests.support.batching import A, Bench
from tests.support.simulated import pattern, request, summary


def follow(answer, **options):
    """`answer(load)` gives a request's TTFT at that load, or None if it fails. Returns the runs and the conclusion."""
    settings, runs, notes = PerfSettings.build(options), [], []
    steps = [pattern(load, index) for index, load in enumerate(listed_loads(settings))]
    planner = choose_planner(settings, steps, notes.append)
    try:
        step = next(planner)
        while True:
            load, rows = step.load, []
            ttft = answer(load)
            for seq in range(load.number):
                start = seq / load.rate if load.rate else seq // load.concurrency * (ttft or 1)
                rows.append(request(start, ttft, ttft) if ttft else request(start, None, None, status="failed"))
            place = {"id": len(runs) + 1, "step": step.index, "repeat": step.repeat, "model": "m"}
            config = {"slo": settings.slo_texts}
            runs.append(summary(rows, concurrency=load.concurrency, rate=load.rate, config=config, **place))
            step = planner.send(runs[-1])
    except StopIteration as end:
        return runs, end.value or notes


def test_listed_loads_run_in_order_with_their_repeats():
    runs, _ = follow(lambda load: 0.1, parallel=[4, 1], repeat=2)
    assert [(run.step, run.repeat, run.concurrency) for run in runs] == [(0, 0, 4), (0, 1, 4), (1, 0, 1), (1, 1, 1)]


def test_a_search_finds_the_highest_concurrency_and_confirms_it():
    runs, found = follow(lambda load: 0.1 if load.concurrency <= 11 else None, search="parallel", slo="ttft<=1s")
    assert [run.concurrency for run in runs] == [1, 2, 4, 8, 16, 12, 10, 11, 11, 12]
    assert runs[-2].requests.ok == 300
    assert found.best == 11
    assert found.best_run == runs[-2].id
    assert found.confirmed


@pytest.mark.parametrize(("variable", "least"), [("parallel", 11), ("rate", 6.5)])
def test_a_search_outlasts_a_disturbance_that_fails_its_probes(variable, least):
    tried = set()

    def disturbed(load):
        value = load.rate or load.concurrency
        is_first_try = value not in tried
        tried.add(value)
        return None if value > 11 or (2 < value <= 4 and is_first_try) else 0.1

    _, found = follow(disturbed, search=variable, slo="ttft<=1s")
    assert least <= found.best <= 11  # a rate keeps a wide margin, with one request in flight
    assert found.confirmed


def test_a_probe_that_the_client_failed_is_run_again_at_once():
    def run_at(concurrency, stalls=()):
        rows = [request(float(at), 2.0 if stalls else 0.1, 2.0) for at in range(10)]
        return summary(rows, stalls, concurrency=concurrency, config={"slo": ["ttft<=1s"]})

    planner = choose_planner(PerfSettings.build({"search": "parallel", "slo": "ttft<=1s"}), [pattern()], print)
    next(planner)
    assert planner.send(run_at(1)).load.concurrency == 2
    assert planner.send(run_at(2, [(0, 1.0, 8.0)])).load.concurrency == 2
    assert planner.send(run_at(2)).load.concurrency == 4


def test_a_retry_that_passes_by_luck_leaves_the_confirmed_answer():
    tries = []

    def lucky(load):
        tries.append(load.concurrency)
        return 0.1 if load.concurrency <= 3 or (load.concurrency == 4 and tries.count(4) == 2) else None

    runs, found = follow(lucky, search="parallel", slo="ttft<=1s")
    assert tries == [1, 2, 4, 3, 3, 4, 8, 6, 5, 4]
    assert (found.best, found.best_run, found.confirmed) == (3, runs[4].id, True)


def test_a_load_that_fails_its_confirmation_is_given_up():
    def tiring(load):
        return None if load.concurrency > 3 and load.number > 16 else 0.1

    runs, found = follow(tiring, search="parallel", slo="ttft<=1s", max_level=4)
    assert [(run.concurrency, run.slo.passed) for run in runs[2:]] == [(4, True), (4, False), (3, True), (3, True)]
    assert found.best == 3


def test_a_short_search_says_how_sure_it_is():
    _, found = follow(lambda load: 0.1, search="parallel", slo="ttft<=1s", number=20, max_level=2)
    assert found.best == 2
    assert found.limit == "max_level"
    assert not found.confirmed
    assert "18% confidence" in found.message


def test_a_rate_probe_outlasts_its_replies_whatever_the_number():
    runs, found = Bench().perf(A, search="rate", rate=16, arrival="constant", number=8, slo="ttft<=60s")
    assert not runs[0].run.slo.passed
    assert 3.6 <= found.best <= 4.24  # where it saturates


def test_a_search_that_is_cut_short_has_no_answer():
    settings = PerfSettings.build({"search": "parallel", "slo": "ttft<=1s"})
    planner = choose_planner(settings, [pattern()], print)
    next(planner)
    planner.send(summary([request(0.0)], concurrency=1, config={"slo": ["ttft<=1s"]}))
    with pytest.raises(StopIteration) as end:
        planner.throw(CutShort(None))
    assert (end.value.value.best, end.value.value.best_run, end.value.value.limit) == (None, None, None)


def test_a_sweep_goes_one_past_the_knee_and_marks_it():
    runs, notes = follow(lambda load: 0.15 * max(1, load.concurrency / 4), sweep=True)
    assert [run.concurrency for run in runs] == [1, 2, 4, 8]
    assert sweeps.knees(runs) == [3]
    assert [
        line.split()[:2]
        for line in as_text(LoadResult(runs, {}, {}).presentation()).splitlines()
        if line.endswith("knee")
    ] == [["3", "4"]]
    assert "throughput had stopped growing" in notes[0]


def test_a_sweep_stops_at_failures():
    runs, notes = follow(lambda load: 0.1 if load.concurrency < 4 else None, sweep=True)
    assert runs[-1].concurrency == 4
    assert "requests failed" in notes[0]
