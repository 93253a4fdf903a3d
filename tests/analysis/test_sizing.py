import msgspec
import pytest

from evalkit.analysis.capacity import first_to_miss
from evalkit.analysis.ranking import DROPPED, FAILED, RANKED, REJECTED, Entry, rank
from evalkit.analysis.searches import from_stored
from evalkit.analysis.sizing import Assumed
from evalkit.analysis.sizing import sizing as sizing_with_command
from evalkit.analysis.slo_result import Search
from evalkit.report.charts.loads import pareto_front
from tests.support.simulated import request, summary

SLO = {"slo": ["ttft<=200ms"]}


def sizing(*arguments):
    return sizing_with_command(*arguments, "evalkit perf --search rate")


def arriving(rate, ttft=0.1, **run):
    """The same requests, in an open loop."""
    return closed(rate, ttft, rate=float(rate), concurrency=None, **run)


def closed(streams, ttft=0.1, **run):
    """Each stream ends a request of 10 tokens every second."""
    starts = sorted(turn + stream / streams for turn in range(40) for stream in range(streams))
    made = [request(start, ttft, 1.0, [(1 - ttft) / 9] * 9) for start in starts]
    return summary(made, **{"concurrency": streams, "id": streams, "step": streams, "config": SLO} | run)


def test_the_arithmetic_at_the_highest_load_that_passed():
    found = sizing([arriving(4), arriving(8), arriving(16, ttft=0.5)], None, Assumed(2, 3.0, 100))
    assert found.runs == [8]
    assert found.tokens_per_gpu == pytest.approx(40, rel=1e-3)
    assert found.cost_per_million_output_tokens == pytest.approx(6 / (80 * 3600) * 1e6, rel=1e-3)
    assert found.cost_per_thousand_requests == pytest.approx(6 / (8 * 3600) * 1e3, rel=1e-3)
    assert (found.replicas_needed, found.gpus_needed, found.cost_per_hour) == (13, 26, 78)
    assert "may take more" not in " ".join(found.assumptions)


def test_a_fixed_concurrency_gives_costs_and_a_command_but_no_number_of_gpus():
    found = sizing([closed(4), closed(8), closed(16, ttft=0.5)], None, Assumed(2, 3.0, 100))
    assert found.tokens_per_gpu == pytest.approx(40, rel=1e-3)
    assert (found.replicas_needed, found.gpus_needed, found.cost_per_hour) == (None, None, None)
    assert found.command == "evalkit perf --search rate"


def test_each_url_is_a_replica():
    found = sizing([arriving(8, url="http://a http://b")], None, Assumed(1, None, 10))
    assert found.gpus_needed == 3
    assert "may take more" in " ".join(found.assumptions)


def test_a_load_passes_only_if_every_repeat_does():
    runs = [closed(4), closed(8), closed(8, ttft=0.5, id=9)]
    assert sizing(runs, None, Assumed(1)).runs == [4]


@pytest.mark.parametrize(
    "runs", [[closed(8, ttft=0.5)], [closed(8, status="interrupted")], [closed(4, input_tokens=1), closed(8)]]
)
def test_no_number_without_a_passing_load_of_one_workload(runs):
    found = sizing(runs, None, Assumed(1, 2.0, 10))
    assert found.message.startswith("There is no sizing")
    assert [found.tokens_per_gpu, found.cost_per_million_output_tokens, found.gpus_needed] == [None] * 3


def test_a_rate_counts_as_offered_only_if_the_server_kept_up():
    kept_up = summary([request(n / 4.99) for n in range(200)], rate=5.0, config=SLO)
    behind = summary([request(n / 5, n / 5 + 0.1, n / 5 + 0.14) for n in range(200)], rate=5.0)
    assert sizing([kept_up], None, Assumed(1, None, 50)).gpus_needed == 10
    assert sizing([behind], None, Assumed(1)).capacity == pytest.approx(2.5, rel=0.02)


def test_a_rate_that_passed_a_short_run_counts_only_as_what_was_completed():
    run = summary([request(n / 19) for n in range(200)], rate=21.0, config=SLO)
    assert sizing([run], None, Assumed(1, None, 105)).gpus_needed == 6


def test_abandoned_requests_count_in_the_cost_as_in_the_capacity():
    made = [request(n / 4, status="abandoned" if n % 2 else "ok") for n in range(200)]
    found = sizing([summary(made, concurrency=4)], None, Assumed(1, 3.6))
    assert found.cost_per_thousand_requests == pytest.approx(1 / found.capacity)


def test_a_load_too_low_to_tell_is_said_to_be():
    assert "All passed the highest load" in rank([entry(name, 5, may_take_more=True) for name in "ab"]).message


def entry(name, goodput, status=RANKED, **more):
    return Entry(name=name, setting={"n": name}, status=status, goodput_per_gpu=goodput, concurrency=4, **more)


def test_only_those_that_qualify_are_ranked():
    found = rank([entry("a", None, FAILED), entry("b", 9, REJECTED), entry("c", 2, DROPPED), entry("d", 6)])
    assert [(own.name, own.rank) for own in found.ranking] == [("d", 1), ("c", 2), ("b", None), ("a", None)]
    assert found.best == {"n": "d"}
    assert "b is 50% faster, but is rejected" in found.message


@pytest.mark.parametrize(("lead", "noise", "tied"), [(1.04, 0.0, ["b"]), (1.1, 0.01, []), (1.1, 0.08, ["b"])])
def test_a_lead_within_the_noise_is_a_tie(lead, noise, tied):
    assert rank([entry("a", lead, noise=noise), entry("b", 1, noise=noise)]).tied == tied


def test_shorter_replies_are_pointed_out():
    short = msgspec.structs.replace(entry("a", 2), output_tokens=20)
    assert "--ignore-eos" in rank([short, entry("b", 1, output_tokens=40)]).message


def test_the_pareto_front():
    assert pareto_front([(1, 9), (2, 5), (2, 6), (3, 6), (4, 1), (0.5, 9)]) == [(1, 9), (3, 6), (4, 1)]


def test_a_setting_that_had_no_goodput_in_its_rematch_is_no_tie():
    ranking = rank([entry("a", 5, rematch=[5, 5.1, 4.9, 5]), entry("b", 0.0, rematch=[0.0] * 4)])
    assert ranking.tied == []
    assert ranking.message == "a wins, with 5 requests/s for each GPU at concurrency 4. No other qualifies."


def test_imported_runs_that_tell_no_load_are_not_averaged_as_repeats():
    light, heavy = (closed(streams, concurrency=None, kind="imported") for streams in (2, 8))
    assert sizing([light, heavy], None, Assumed(1, 1.0, None)).runs == [heavy.id]


def test_a_search_that_has_not_ended_sizes_nothing():
    """A short probe passed at 8, above a longer run that failed."""
    probes, assumed = [arriving(8), arriving(4, ttft=0.5)], Assumed(1, None, 100)
    interrupted, ended = (
        from_stored(Search("rate", 8.0, 8, False, None, limit, "").to_dict()) for limit in (None, "server")
    )
    assert (interrupted.best, ended.best) == (None, 8)
    assert sizing_with_command(probes, None, assumed, "", are_probes=True).gpus_needed is None
    assert sizing(probes, interrupted, assumed).gpus_needed is None
    assert sizing(probes, ended, assumed).gpus_needed == 13


@pytest.mark.parametrize(("calm", "is_growing"), [(0, True), (70, False)])
def test_the_burst_that_ended_a_run_is_no_growing_backlog(calm, is_growing):
    waits = [0.1 + 0.2 * max(0, at - calm) for at in range(100)]
    rows = [request(at / 2, wait, wait + 0.2) for at, wait in enumerate(waits)]
    made = summary(rows, rate=2.0, config=SLO, stop_reason="ended early")
    assert (made.slo.queue_growing, made.passed) == (is_growing, False)


def test_the_lightest_miss_is_explained_though_an_earlier_probe_passed_above_it():
    probes = [arriving(8, id=1), arriving(9, ttft=0.5, id=2), arriving(6, ttft=0.5, id=3)]
    assert first_to_miss(probes).id == 3
    assert first_to_miss([arriving(6, ttft=0.5, id=0), *probes[:2]]).id == 2
