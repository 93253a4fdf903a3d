"""Stop rules, on rows with made-up times."""

import math
from types import SimpleNamespace

import pytest

from evalkit.analysis.slo import Slo
from evalkit.run.stop_rules import ServerGone, TooManyErrors
from evalkit.run.stop_rules.base import StopReason
from evalkit.run.stop_rules.early import SloEarlyStop
from evalkit.store.rows import RequestRow


def view(planned=None, in_flight_since=math.inf):
    return SimpleNamespace(planned_requests=planned, has_in_flight=lambda due_before: in_flight_since < due_before)


def ok(ttft=0.1, **more):
    return RequestRow(status="ok", ttft=ttft, send_delay=0.0, **more)


def failed(kind="http", at=0.0, **more):
    return RequestRow(status="failed", error_kind=kind, error="refused", end_time=at, **more)


def stops_at(rule, rows):
    """How many rows it has seen when it first gives a reason."""
    return next((count for count, row in enumerate(rows, 1) if rule.observe(row)), None)


def test_a_server_is_gone_after_five_refusals_over_a_second():
    assert stops_at(ServerGone(view()), [failed("connect", at / 10) for at in range(20)]) == 11
    assert stops_at(ServerGone(view()), [failed("connect", 10.0 * at) for at in range(20)]) == 5


def test_a_reply_or_a_stream_in_flight_shows_that_the_server_lives():
    refusals = [failed("connect", float(at)) for at in range(4)]
    assert stops_at(ServerGone(view()), [*refusals, ok(), *refusals]) is None
    assert stops_at(ServerGone(view(in_flight_since=-1)), refusals * 3) is None


def test_a_run_of_quick_refusals_is_aborted_at_its_end():
    rule = ServerGone(view())
    assert stops_at(rule, [failed("connect")] * 5) is None
    assert rule.conclude() == StopReason("the server is gone (refused)")


@pytest.mark.parametrize(
    ("limit", "planned", "expected"), [(None, 50, None), (0, 50, 1), (3, 50, 4), (0.1, 50, 6), (0.1, None, 11)]
)
def test_max_errors_is_a_count_or_a_fraction(limit, planned, expected):
    assert stops_at(TooManyErrors(limit, view(planned)), [failed()] * 50) == expected


def test_a_fraction_is_judged_on_the_whole_run_at_its_end_without_its_warm_up():
    rule = TooManyErrors(0.1, view())
    assert stops_at(rule, [*[failed(warmup=True)] * 20, *[ok()] * 9, failed()]) is None
    assert rule.conclude() is None
    rule.observe(failed())
    assert "2 of 11" in rule.conclude().text


@pytest.mark.parametrize(
    ("slo", "planned", "expected"),
    [("ttft<=1s", 300, 4), ("ttft.p90<=1s", 100, 12), ("ttft<=1s", None, 4), ("ttft.mean<=1s", 100, None)],
)
def test_a_probe_ends_once_it_cannot_pass(slo, planned, expected):
    assert stops_at(SloEarlyStop([Slo.parse(slo)], 0.99, view(planned)), [ok(2.0)] * 100) == expected


def test_a_class_is_held_to_its_own_requests_and_its_own_part_of_the_run():
    rule = SloEarlyStop([Slo.parse("ttft<=1s")], 0.9, view(100), traffic_class="chat", fraction=0.25)
    assert stops_at(rule, [ok(2.0, traffic_class="batch")] * 50) is None
    assert stops_at(rule, [ok(2.0, traffic_class="chat")] * 50) == 3
    assert rule.observe(ok(2.0, traffic_class="chat")).text.endswith("missed the SLO of chat")
