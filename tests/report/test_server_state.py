"""What the server says of itself, on a run's `Server` line and in a sweep's table."""

import pytest
from msgspec.structs import replace

from evalkit.report.cells import aligned
from evalkit.report.overview import overview
from evalkit.report.tables import runs_table
from tests.support.simulated import request, summary

HISTOGRAMS = {"queue_seconds": 6, "queue_requests": 50, "prefill_seconds": 1.8, "prefill_requests": 40}


def run_with(counters=None, gauges=None, run=None, **columns):
    metrics = {name: {"increase": increase} for name, increase in (counters or {}).items()}
    metrics |= {name: {"mean": most and most / 2, "max": most} for name, most in (gauges or {}).items()}
    made = summary([request(start, **columns) for start in range(4)], **{"concurrency": 1} | (run or {}))
    return replace(made, server_metrics=metrics)


@pytest.mark.parametrize(
    ("given", "line"),
    [
        (
            {
                "counters": HISTOGRAMS | {"preemptions": 3, "tokens_in": 900, "prefix_hits": 5, "spec_drafts": 2},
                "gauges": {"requests_running": 8.0, "requests_waiting": 12.0, "cache_usage": 0.94, "gpu_power": 300},
            },
            "up to 8 requests ran and 12 waited; the KV cache was up to 94% full; 3 preemptions; "
            "a request queued for 120.0 ms and was prefilled in 45.0 ms on average",
        ),
        ({"gauges": {"requests_running": 1, "requests_waiting": 0}}, "up to 1 request ran and none was seen waiting"),
        (
            {"gauges": {"requests_waiting": 5, "cache_usage": 0.002}},
            "up to 5 requests waited; the KV cache was under 1% full",
        ),
        ({"prefill_time": 0.05}, "a request was prefilled in 50.0 ms on average"),
        (
            {"counters": HISTOGRAMS, "queue_time": 0.0},
            "a request queued for 0 ms and was prefilled in 45.0 ms on average",
        ),
        (
            {"counters": {"parser_tool_call": 8, "parser_no_tool_call": 1, "parser_error": 1}},
            "the tool parser found a call in 8 of 10 runs and failed in 1",
        ),
        (
            {"counters": {"swaps": 1200, "idle": 0}, "gauges": {"adapters": 3}},
            "swaps rose by 1,200; adapters was up to 3",
        ),
        ({"counters": dict.fromkeys(HISTOGRAMS, 0) | {"tokens_out": 9}, "gauges": {"requests_running": None}}, None),
    ],
)
def test_the_server_line(given, line):
    assert dict(overview(run_with(**given))).get("Server") == line


def columns_of(*runs):
    rows = runs_table([replace(run, id=run.id + place) for place, run in enumerate(runs)], None).rows
    assert max(map(len, aligned(rows))) <= 80
    return {f"{first} {second}": cells for first, second, *cells in zip(*rows, strict=True)}


def test_a_sweep_shows_the_best_that_is_known_of_the_queue():
    waiting = {"requests_waiting": 3}
    told, scraped = run_with(HISTOGRAMS, waiting, queue_time=0.04), run_with(HISTOGRAMS, waiting)
    sampled = run_with({}, waiting, prefill_time=0.05)
    assert columns_of(told, scraped, sampled)["Queue mean ms"] == ["40.0", "120.0", "-"]
    assert columns_of(sampled, run_with())["Waiting mean"] == ["1.50", "-"]
    assert not {"Queue mean ms", "Waiting mean"} & set(columns_of(run_with(), run_with()))


def test_latency_makes_room_for_the_queue():
    def sweep(**columns):
        slow = {"ttft": 120.0, "latency": 150.0} | columns
        run = {"id": 1000, "rate": 12.5, "concurrency": 128, "status": "aborted", "config": {"slo": ["ttft<=1s"]}}
        return columns_of(run_with(run=run, **slow), run_with(run=run, **slow))

    assert "Latency p50 ms" in sweep()
    assert "Latency p50 ms" not in sweep(queue_time=110.0)
    assert sweep(queue_time=110.0)["Queue mean ms"] == ["110,000"] * 2
