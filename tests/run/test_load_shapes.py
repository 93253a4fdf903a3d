import asyncio
import json
import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest

import evalkit
from tests.support.processes import gaps, query, run, started, stored, wait_for
from tests.support.scripted import AB, DONE, STOP, Reply, faithful, streaming, text, usage


def slow(seconds):
    return lambda seen: faithful(seen, seconds)


def test_the_defaults(serve):
    server = serve(streaming(0.01, tokens=64))
    (made,) = evalkit.perf(url=server.url)
    probe, *load = server.seen
    assert probe.body["max_tokens"] == 1
    assert made.model == "m"
    assert made.requests.ok == 20
    assert made.warmup_requests == 1
    assert {(len(seen.prompt.split()), seen.body["max_tokens"]) for seen in load} == {(128, 64)}
    assert made.warnings == []
    assert evalkit.show() == [made]
    metrics = {(row["metric"], row["stat"]): row["value"] for row in query("select * from run_metrics")}
    assert metrics["ttft", "p99"] == made.ttft.p99
    assert metrics["requests", "ok"] == 20


def test_stored_times_agree_with_the_servers_own_record(perf, serve):
    marks = []

    def mark():
        marks.append(time.time())

    perf(serve(Reply([0.2, mark, text("a"), mark, 0.3, mark, text("b") + STOP, mark, 0.3, usage(2), DONE])), number=1)
    (row,) = stored()
    assert marks[0] - 0.005 < row["start_time"] + row["ttft"] < marks[1] + 0.005
    assert marks[2] - 0.005 < row["start_time"] + row["latency"] < marks[3] + 0.005
    assert gaps(row) == pytest.approx([row["tpot"]], abs=1e-6)


def test_without_a_tokenizer_the_probe_measures_the_template(serve):
    server = serve(lambda seen: Reply([text("a"), STOP, usage(1, len(seen.prompt.split()) + 30)]))
    (made,) = evalkit.perf(url=server.url, output_tokens=1)
    assert made.prompt_tokens.min == 128
    assert made.prompt_tokens.max == 128
    assert made.warnings == []


def test_counts_fall_back_on_the_tokenizer(perf, serve, smol):
    server = serve(Reply([text("one two three"), STOP]))
    (made,) = perf(server, number=1, tokenizer_path=smol)
    perf(server, number=1, tokenizer_path=smol, dataset="random_vl")
    counts = query("select prompt_tokens, prompt_token_source, completion_tokens, token_source from requests")
    assert [list(row.values()) for row in counts] == [
        [128, "tokenizer", 3, "tokenizer"],
        [192, "estimate", 3, "tokenizer"],
    ]
    assert made.warns("tokens_estimated")
    assert json.loads(stored()[1]["prompt"])[0]["content"][1].keys() == {"type", "bytes", "sha256"}


@pytest.mark.parametrize(("mode", "size"), [("head", 2000), ("full", 3000), ("none", None)])
def test_store_text(perf, serve, mode, size):
    perf(serve(Reply([text("o" * 3000), STOP])), prompt="p" * 3000, number=1, store_text=mode)
    assert query("select length(prompt) as p, length(output) as o from requests") == [{"p": size, "o": size}]


@pytest.mark.parametrize(("warmup_num", "expected"), [(None, 1), (0, 0), (3, 3), (0.2, 2)])
def test_warm_up_is_extra(perf, server, warmup_num, expected):
    (made,) = perf(server, number=10, warmup_num=warmup_num)
    assert made.requests.sent == 10
    assert len(server.seen) == 10 + expected


def test_an_open_loop_keeps_its_schedule_whatever_the_server_does(perf, serve):
    server = serve(lambda _: Reply([lambda: wait_for(lambda: len(server.seen) == 30), AB]))
    (made,) = perf(server, rate=50, arrival="constant", number=30)
    assert np.diff([row["due_time"] for row in stored()]) == pytest.approx(0.02, abs=1e-6)
    assert all(row["start_time"] >= row["due_time"] for row in stored())
    assert made.peak_in_flight == 30
    assert made.concurrency is None
    assert made.rate == 50


def test_waiting_for_a_slot_is_in_send_delay_and_is_not_the_clients_fault(perf, serve):
    server = serve(slow(0.3))
    (made,) = perf(server, rate=100, parallel=2, number=10, slo="latency<=1s")
    assert server.peak == 2
    assert made.send_delay.max > 1
    assert made.achieved_rate < 10
    assert sum(row["slot_wait"] > 0.25 for row in stored()) >= 6  # which the analysis does not hold against it
    assert made.slo.passed is False


@pytest.mark.parametrize("load", [{"parallel": 4}, {"rate": 40}, {"parallel": 4, "workers": 2}])
def test_a_ramp_is_not_measured(perf, serve, load):
    (made,) = perf(serve(slow(0.05)), ramp_up=0.8, number=12, **load)
    warm, measured = ([row["due_time"] for row in stored(where)] for where in ("warmup", "not warmup"))
    assert made.requests.ok == 12
    assert len(warm) > 3
    assert max(warm) < min(measured)


def test_a_sweep_never_repeats_text_and_always_repeats_lengths(perf, server):
    lengths = {"min_prompt_length": 10, "max_prompt_length": 90}
    first = perf(server, parallel=[1, 2], output_tokens="3,4", repeat=2, number=5, name="s", **lengths)
    again = perf(server, output_tokens=3, number=5, **lengths)
    assert [(r.step, r.repeat, r.concurrency, r.output_tokens) for r in first] == [
        (step, repeat, *load) for step, load in enumerate([(1, 3), (2, 3), (1, 4), (2, 4)]) for repeat in (0, 1)
    ]
    assert len(set(server.prompts)) == 45
    assert len({made.prompt_tokens for made in first + again}) == 1
    assert [made.workload_hash == again[0].workload_hash for made in first] == [True] * 4 + [False] * 4
    assert evalkit.show("s") == first
    assert evalkit.show(2) == [first[1]]
    assert evalkit.show() == again


def test_steps_go_on_through_a_file_and_mark_what_they_send_again(perf, server):
    Path("p.txt").write_text("\n".join(f"p{i}" for i in range(7)))
    runs = perf(server, dataset_path="p.txt", repeat=3, number=3, max_tokens=1, seed=42)
    assert server.prompts == [*(f"p{i}" for i in range(7)), "[3042] p0", "[3042] p1"]
    assert not any(made.warns("prompts_reused") for made in runs)


def test_prompts_built_but_not_sent_are_kept_for_the_next_step(perf, serve):
    server = serve(slow(0.02))
    Path("p.txt").write_text("\n".join(map(str, range(2000))))
    perf(server, dataset_path="p.txt", repeat=2, duration=0.2, max_tokens=1)
    measured = [row["prompt"] for row in stored("not warmup")]
    assert measured == list(map(str, range(len(measured))))
    assert len(set(server.prompts)) == len(server.seen) == len(measured) + 2


@pytest.mark.parametrize("load", [{"parallel": 5}, {"rate": 200}])
def test_a_seed_gives_the_same_requests_for_any_number_of_workers(perf, serve, load):
    sent = []
    for workers in (1, 3):
        server = serve(slow(0.02))
        perf(server, seed=7, number=40, max_tokens=[1, 9], workers=workers, **load)
        sent.append(sorted(json.dumps(seen.body) for seen in server.seen))
        assert server.peak <= load.get("parallel", 40)
    assert sent[0] == sent[1]
    assert {row["worker"] for row in stored("run_id = 2")} == {0, 1, 2}


def test_several_urls_share_the_load(serve):
    replicas = [serve(), serve(), serve()]
    evalkit.perf(url=[replica.url for replica in replicas], number=12, parallel=2)
    assert [len(replica.seen) for replica in replicas] == [1 + (4 + 12 + 2) / 3] * 3


def test_it_works_inside_a_running_event_loop(server):
    async def notebook():
        return evalkit.perf(url=server.url, number=2)

    assert asyncio.run(notebook())[0].requests.ok == 2


@pytest.mark.parametrize("load", [("--parallel", 8), ("--rate", 30)])
def test_a_client_that_is_stopped_now_and_then_says_so(serve, load):
    server = serve(Reply([*[0.02, text("a")] * 10, STOP]))
    flags = ("--prompt", "hi", "--duration", 2.5, "--warmup-num", 0, "--json", "-")
    with started("perf", "--url", server.url, *flags, *load) as client:
        wait_for(lambda: len(server.seen) > 12)
        for _ in range(3):
            os.killpg(client.pid, signal.SIGSTOP)
            time.sleep(0.2)
            os.killpg(client.pid, signal.SIGCONT)
            time.sleep(0.4)
        (made,) = json.loads(client.communicate()[0])["runs"]
    assert "the client stalled" in {w["code"]: w["message"] for w in made["warnings"]}["client_bound"]


def test_a_gate_on_targets(serve):
    flags = ("perf", "--url", serve(slow(0.05)).url, "-n", 3)
    assert "FAIL" in run(*flags, "--slo", "ttft<=10ms", "--no-fail-on-slo").stdout
    assert "does not meet" in run(*flags, "--slo", "ttft<=10ms", status=1).stderr
    assert "pass" in run(*flags, "--slo", "ttft<=20s", "--slo", "latency<=20s", "--fail-on-slo").stdout
    assert "cannot be judged" in run(*flags, "--slo", "tpot<=1s", "--output-tokens", 1, status=2).stderr


def test_a_search_and_a_sweep_run_their_steps_and_keep_their_answers(perf, server):
    runs = perf(server, search="parallel", slo="ttft<=30s", number=20, max_level=2)
    assert [(made.step, made.concurrency) for made in runs] == [(0, 1), (1, 2)]
    assert runs.search.best == 2
    assert evalkit.show().search == runs.search
    assert [made.concurrency for made in perf(server, sweep=True, max_level=2, output_tokens=1)] == [1, 2]


def test_a_probe_that_cannot_pass_ends_early(perf, serve):
    runs = perf(serve(slow(0.1)), search="parallel", slo="ttft<=1ms", number=500)
    assert runs.search.best is None
    assert runs.search.best_run is None
    assert len(runs) == 1
    assert runs[0].requests.sent < 30
    assert "No load passes" in runs.search.message


def test_requests_that_fell_due_and_were_never_sent_miss_the_targets(perf, serve):
    server = serve(lambda seen: faithful(seen, 3.0 if len(server.seen) > 10 else 0))
    load = {"rate": 20, "arrival": "constant", "parallel": 2, "duration": 2, "warmup_num": 0}
    (made,) = perf(server, **load, slo="ttft<=60s")
    assert made.requests.ok == 12
    assert made.unsent_requests == 28
    assert made.achieved_rate == 6
    assert made.slo.attainment == 0.3
    assert made.slo.passed is False
    assert made.warns("level_not_reached")


def test_too_few_requests_for_the_streams(perf, server):
    assert perf(server, parallel=64, number=20)[0].warns("level_not_reached")


def test_the_servers_delay_in_ending_its_body_is_not_the_clients(perf, serve):
    perf(serve(Reply([text("a"), STOP, 0.6, usage(1), 0.2])), number=2)
    first, second = stored()
    assert second["due_time"] - first["end_time"] > 0.15


def test_slots_that_wait_for_a_stream_without_an_end_marker_pass_nothing(perf, serve):
    (made,) = perf(serve(Reply([text("a"), STOP, 0.3])), number=2, parallel=2, slo="ttft<=60s")
    assert (made.requests.ok, made.blockers, made.passed) == (2, ["level_not_reached"], False)


def test_a_stream_without_an_end_marker_ends_a_sweep_but_spares_a_rate_with_slots_to_spare(perf, serve):
    server = serve(Reply([text("a"), STOP, 0.2]))
    assert len(perf(server, sweep=True, number=4, max_level=4)) == 1
    assert not perf(server, rate=20, parallel=50, number=3)[0].warns("level_not_reached")


def test_a_stream_left_open_after_its_finish_reason_is_ok(perf, serve):
    assert perf(serve(Reply([text("a"), STOP, *[0.1, b":\n\n"] * 9999])), number=1, read_timeout=1)[0].requests.ok == 1


def test_every_worker_uses_every_replica(perf, serve):
    perf([serve().url, serve().url], workers=2, parallel=2, number=8)
    assert len({(row["worker"], row["replica"]) for row in stored()}) == 4


def test_a_worker_without_a_measured_request_does_not_hold_the_run(perf, serve):
    (made,) = perf(serve(slow(0.3)), parallel=3, workers=2, warmup_num=2, number=2, duration=0.1)
    assert made.status == "complete"


def test_an_open_loops_warm_up_does_not_follow_its_cap(perf, server):
    assert perf(server, rate=2, parallel=256, duration=1)[0].warmup_requests < 10
