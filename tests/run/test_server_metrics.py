import time

import pytest

import evalkit
from evalkit.target.scraper import read_page
from evalkit_plugins.apis.json_api import SERVER_METRICS
from tests.support.processes import ROOT, query, run, served
from tests.support.scripted import Reply, faithful


def page(server, offset=1000):
    done = offset + len(server.seen)
    return Reply([f"""# HELP vllm:num_requests_waiting Waiting.
vllm:num_requests_waiting{{engine="0"}} 2
vllm:num_requests_waiting{{engine="1"}} 3
vllm:kv_cache_usage_perc{{engine="0"}} 0.25
vllm:kv_cache_usage_perc{{engine="1"}} 0.75
vllm:num_requests_running NaN
vllm:prefix_cache_hits_total {10 * done}
vllm:prefix_cache_queries_total{{broken 1
vllm:tool_call_parser_invocations_total{{mode="streaming",outcome="tool_call"}} {done}
vllm:tool_call_parser_invocations_total{{mode="non_streaming",outcome="tool_call"}} {done}
vllm:tool_call_parser_invocations_total{{mode="streaming",outcome="no_tool_call"}} 7
""".encode()], content_type="text/plain")  # fmt: skip


def test_counters_are_each_runs_own_increase(server):
    server.pages["/metrics"] = lambda: page(server)
    runs = evalkit.perf(url=f"{server.url}/v1", server_metrics=True, number=[5, 3], parallel=[1, 1], warmup_num=0)
    for made, count in zip(runs, (5, 3), strict=True):
        assert made.server_metrics == {
            "requests_waiting": {"mean": 5, "max": 5},
            "cache_usage": {"mean": 0.5, "max": 0.5},
            "prefix_hits": {"increase": 10 * count},
            "parser_tool_call": {"increase": 2 * count},
            "parser_no_tool_call": {"increase": 0},
        }
    assert "prefix_hits" in [
        line.get_label() for panel in evalkit.open_results().plot_over_time().axes for line in panel.lines
    ]


def test_a_counter_that_restarts(perf, server):
    server.pages["/metrics"] = lambda: page(server, 0 if server.seen else 1000)
    assert perf(server, server_metrics=True, number=4)[0].server_metrics["prefix_hits"] == {"increase": 40}


def test_a_missing_page_is_one_note_and_another_host_gets_no_key(server, serve, closed_port):
    other = serve()
    for where in ([], [f"{other.url}/stats?token=page-secret"], [f"127.0.0.1:{closed_port}"]):
        done = run(
            "perf", "--url", server.url, "--api-key", "the-key", "--headers", "A=b", "-n", 2, "--server-metrics", *where
        )
        assert done.stderr.count("The metrics page") == 1
        assert "2 ok" in done.stdout
    assert {(get.path, get.headers.get("authorization"), get.headers.get("a")) for get in other.gets} == {
        ("/stats?token=page-secret", None, None)
    }
    assert server.gets[1].headers["authorization"] == "Bearer the-key"
    assert "page-secret" not in str(query("select * from runs, invocations"))


def test_llama_cpps_page():
    found = read_page((ROOT / "tests/support/llama_cpp/metrics.txt").read_text(), SERVER_METRICS)
    named = {SERVER_METRICS[name].name: value for (name, _), value in found.items()}
    assert named == {"tokens_in": 74, "tokens_out": 76, "requests_running": 0, "requests_waiting": 0}


def test_our_own_servers_page(perf):
    with served("serve", "--simulate", "--slots", 2, "--gap-ms", 5) as url:
        (made,) = perf(url, model=None, server_metrics=True, parallel=6, number=30, output_tokens=10)
    assert made.server_metrics["tokens_out"] == {"increase": 300}
    assert made.server_metrics["requests_running"]["max"] == 2
    assert made.server_metrics["requests_waiting"]["max"] > 0
    assert made.versions["engine"] == "evalkit"
    for stage, told in (("queue", made.queue_time), ("prefill", made.prefill_time)):
        assert made.server_metrics[f"{stage}_requests"] == {"increase": told.count} == {"increase": 30}
        assert made.server_metrics[f"{stage}_seconds"]["increase"] == pytest.approx(30 * told.mean)
    drawn = [line.get_label() for panel in evalkit.open_results().plot_over_time().axes for line in panel.lines]
    assert "requests_waiting" in drawn
    assert not [label for label in drawn if label.endswith(("_seconds", "_requests"))]


def test_series_that_appear_late_or_under_two_names(perf, server):
    def lazy():
        names = ("vllm:gpu_prefix_cache_hits_total", "vllm:prefix_cache_hits_total") if server.seen else ()
        return Reply(
            [b"up 1\n" + "".join(f"{name} {len(server.seen)}\n" for name in names).encode()], 200, "text/plain"
        )

    server.pages["/metrics"] = lazy
    assert perf(server, server_metrics=True, number=4)[0].server_metrics == {"prefix_hits": {"increase": 4}}


def test_a_gauges_mean_leaves_out_the_idle_samples(perf, serve):
    server = serve(lambda seen: faithful(seen, 1.5))
    server.pages["/metrics"] = lambda: Reply([b"vllm:num_requests_running %d\n" % server.in_flight], 200, "text/plain")
    (made,) = perf(server, parallel=8, number=8, server_metrics=True)
    assert made.server_metrics["requests_running"] == {"mean": 8, "max": 8}


def test_a_gauge_with_a_total_and_its_parts_counts_once():
    lines = [f'sglang:num_running_reqs{{priority="{label}"}} {n}' for label, n in (("", 5), ("0", 2), ("1", 3))]
    assert sum(read_page("\n".join(lines), SERVER_METRICS).values()) == 5


def test_cache_hits_that_usage_lacks_come_from_the_metrics_or_are_called_unreported(perf, server):
    def counters():
        done = len(server.seen)
        lines = f"vllm:prefix_cache_hits_total {3 * done}\nvllm:prefix_cache_queries_total {4 * done}\n"
        return Reply([lines.encode()], 200, "text/plain")

    server.pages["/metrics"] = counters
    (blind,) = perf(server, prefix_length=100, number=4)
    assert "--enable-prompt-tokens-details" in {w.code: w.message for w in blind.warnings}["cache_not_reported"]
    (told,) = perf(server, number=4, server_metrics=True, seed=1)
    assert told.prefix_cache.cached == 0.75
    assert told.warns("cache_hits")


def test_sglangs_speculation_gauges_leave_out_a_rank_that_has_not_reported(perf, server):
    def page():
        ranks = {0: (0.6, 2.8), 1: (0, 0), 2: (0.0, 1.0)} if len(server.seen) else {0: (0, 0)}
        lines = [
            f'sglang:spec_accept_{name}{{dp_rank="{rank}"}} {value}\n'
            for rank, values in ranks.items()
            for name, value in zip(("rate", "length"), values, strict=True)
        ]
        return Reply(["".join(lines).encode()], content_type="text/plain")

    server.pages["/metrics"] = page
    (made,) = perf(server, number=4, server_metrics=True)
    assert (made.speculation.acceptance, made.speculation.tokens_per_step) == pytest.approx((0.3, 1.9))


def dcgm_page(watts, joules):
    """GPU 1 is split into two MIG instances, and GPU 0 is listed for each of two pods."""
    labels = ['gpu="0",pod="a"', 'gpu="0",pod="b"', 'gpu="1",GPU_I_ID="3"', 'gpu="1",GPU_I_ID="4"']
    values = {"POWER_USAGE": watts, "TOTAL_ENERGY_CONSUMPTION": joules and joules * 1e3, "FB_USED": 1024}
    lines = [f"DCGM_FI_DEV_{name}{{{own}}} {value}\n" for name, value in values.items() if value for own in labels]
    return Reply(["".join(lines).encode()], content_type="text/plain")


@pytest.mark.parametrize(("ending", "count", "gibibytes"), [("", 2, 3), ("#gpu=1", 1, 2)])
def test_a_dcgm_page_beside_the_servers(serve, ending, count, gibibytes):
    server, exporter = serve(lambda seen: faithful(seen, 0.1)), serve()
    server.pages["/metrics"] = lambda: page(server)
    exporter.pages["/metrics"] = lambda: dcgm_page(300, 300 * time.monotonic())
    flags = ("--duration", 6.5, "--output-tokens", 10, "--server-metrics", "auto", f"{exporter.url}/metrics{ending}")
    done = run("perf", "--url", server.url, *flags)
    (made,) = evalkit.show()
    assert (made.gpu.count, made.gpu.memory) == (count, gibibytes * 2**30)
    assert made.gpu.watts == pytest.approx(300 * count, rel=0.1)
    assert made.gpu.joules_per_token == pytest.approx(made.gpu.watts * made.duration / (10 * made.requests.ok))
    assert made.server_metrics["requests_waiting"]["max"] == 5
    assert "J for each output token" in done.stdout
    assert ending in run("show", "--config").stdout


def test_a_dcgm_page_that_is_not_refreshed_gives_no_power(perf, serve):
    server = serve(lambda seen: faithful(seen, 0.5))
    server.pages["/gpu"] = lambda: dcgm_page(70, 5000)
    (made,) = perf(server, number=1, server_metrics=f"{server.url}/gpu")
    assert made.gpu.joules_per_token is None
    assert "--collect-interval" in made.gpu.note


@pytest.mark.parametrize("prefix", ["vllm", "llamacpp", "sglang"])
def test_speculative_decodings_acceptance(perf, server, prefix):
    def counters():
        counts = {"drafts": 10, "draft_tokens": 40, "accepted_tokens": 30}
        lines = [f"{prefix}:spec_decode_num_{name}_total {7 + n * len(server.seen)}\n" for name, n in counts.items()]
        gauges = ["sglang:spec_accept_rate 0.75\nsglang:spec_accept_length 4\n"]
        return Reply(["".join(gauges if prefix == "sglang" else lines).encode()], content_type="text/plain")

    server.pages["/metrics"] = counters
    (made,) = perf(server, number=3, server_metrics=True)
    assert made.speculation.to_dict() == {"acceptance": 0.75, "tokens_per_step": 4}
