"""A search at each of several lengths, on servers in simulated time."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from evalkit.commands.perf.result import LoadResult
from evalkit.config.settings import PerfSettings
from evalkit.run.planners import choose_planner
from evalkit.run.planners.base import CutShort
from evalkit.run.planners.search import Searcher, search
from tests.support.batching import SLO, Bench, D
from tests.support.simulated import pattern, request, summary


def step_at(tokens_in, tokens_out):
    step = pattern()
    facts = step.workload.facts()._replace(input_tokens=tokens_in, output_tokens=tokens_out)
    return replace(step, workload=SimpleNamespace(**vars(step.workload) | {"facts": lambda: facts}))


def server_of(step):
    facts = step.workload.facts()
    return replace(D, inputs=(facts.input_tokens,) * 2, outputs=(facts.output_tokens,) * 2)


def searched(lengths, variable="parallel", make_searcher=None, **options):
    settings = PerfSettings.build({"search": variable, "slo": SLO})
    planner = search(settings, [step_at(*pair) for pair in lengths], lambda _: None, make_searcher)
    data, conclusion = Bench().follow(planner, server_of, {"slo": settings.slo_texts})
    return LoadResult([one.run for one in data], {}, options, conclusion)


def test_each_answer_is_that_of_a_search_by_itself():
    lengths = [(2048, 16), (512, 16), (2048, 32)]
    result = searched(lengths)
    alone = [searched([pair]) for pair in lengths]
    assert result.verdict == "pass"
    assert [(row.input_tokens, row.output_tokens) for row in result.searches] == lengths
    assert [row.best for row in result.searches] == [one.search.best for one in alone]
    assert len({row.best for row in result.searches}) == 3
    assert [run.step for run in result] == list(range(len(result)))
    assert [run_id for row in result.searches for run_id in row.runs] == [run.id for run in result]
    assert result.to_dict().keys() & {"search", "searches", "knees"} == {"searches"}
    assert alone[0].to_dict().keys() & {"search", "searches"} == {"search"}


def test_each_rate_has_its_own_throughput_and_sizing():
    result = searched([(2048, 16), (512, 32)], "rate", gpus=2, gpu_hour_cost=3, expected_rate=100)
    for row in result.searches:
        assert row.confirmed
        assert row.requests_per_second == pytest.approx(row.best)
        assert row.output_tokens_per_second == pytest.approx(row.best * row.output_tokens, rel=0.03)
        assert row.sizing.gpus_needed == 2 * -(-100 // row.best)
        assert row.sizing.cost_per_thousand_requests == pytest.approx(6 / 3.6 / row.best)
    assert result.sizing.gpus_needed is None


def test_one_pair_without_an_answer_fails_the_whole_and_the_others_go_on():
    result = searched([(16384, 4), (2048, 16)])
    assert (result.verdict, result.judgement.exit_status) == ("fail", 1)
    assert [(reason.where, reason.verdict) for reason in result.judgement.reasons] == [
        ("16,384 tokens in and 4 out", "fail"),
        ("2,048 tokens in and 16 out", "pass"),
    ]
    assert result.searches[0].requests_per_second is None


def test_a_factory_makes_each_searcher_from_its_pattern():
    def make(step):
        start = 8192 // step.workload.facts().input_tokens
        return Searcher(PerfSettings.build({"search": "parallel", "slo": SLO, "parallel": start}), step, print)

    result = searched([(2048, 16), (4096, 16)], make_searcher=make)
    assert [row.its_runs(result)[0].concurrency for row in result.searches] == [4, 2]


def _three_searches():
    settings = PerfSettings.build({"search": "parallel", "slo": "ttft<=1s", "max_level": 2, "number": 10})
    return choose_planner(settings, [step_at(tokens, 8) for tokens in (10, 20, 30)], lambda _: None)


def _run_of(step, ttft=0.1, **more):
    rows = [request(float(at // step.load.concurrency), ttft, 0.9) for at in range(10)]
    place = {"id": step.index + 1, "step": step.index, "concurrency": step.load.concurrency}
    return summary(rows, config={"slo": ["ttft<=1s"]}, **place, **more)


@pytest.mark.parametrize("status", ["interrupted", "aborted", None])
@pytest.mark.parametrize("finished_runs", [2, 3])
def test_after_a_run_is_cut_short_only_the_finished_searches_have_answers(status, finished_runs):
    planner, runs = _three_searches(), []
    step = next(planner)
    for _ in range(finished_runs):
        runs.append(_run_of(step))
        step = planner.send(runs[-1])
    runs += [_run_of(step, status=status)] if status else []
    with pytest.raises(StopIteration) as end:
        planner.throw(CutShort(runs[-1] if status else None))
    result = LoadResult(runs, {}, {}, end.value.value)
    assert [row.best for row in result.searches] == [2, None, None]
    assert result.verdict == ("fail" if status == "aborted" else "inconclusive")


def test_a_search_that_can_judge_no_load_ends_only_itself():
    planner, runs = _three_searches(), []
    step = next(planner)
    try:
        while True:
            runs.append(_run_of(step, ttft=0.1 if runs else None))
            step = planner.send(runs[-1])
    except StopIteration as end:
        result = LoadResult(runs, {}, {}, end.value)
    assert [(row.best, row.limit) for row in result.searches] == [(None, None), (2, "max_level"), (2, "max_level")]
    assert result.verdict != "pass"
