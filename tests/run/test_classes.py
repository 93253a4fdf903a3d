"""Classes of traffic, and users who leave."""

import json
from collections import Counter
from pathlib import Path

import pytest

import evalkit
from evalkit import EvalkitError
from evalkit.report import slo_verdict
from tests.support.processes import current_run, query, run, stored
from tests.support.scripted import Reply, error, faithful, streaming, text

CONFIG = """
classes:
  chat: {weight: 4, input_tokens: 10, output_tokens: 3, slo: ["latency<=5s"], temperature: 0.5}
  batch:
    input_tokens: 40
    output_tokens: 6
    model: big
    headers: {X-Tier: low, X-Api-Key: hunter2hunter2}
    slo: ["latency<=100ms"]
"""


def test_each_class_has_its_own_requests_metrics_and_verdict(serve):
    server = serve(lambda seen: faithful(seen, wait=0.15 * (seen.body["model"] == "big")), models=("m", "big"))
    Path("mix.yaml").write_text(CONFIG)
    words = ["--config", "mix.yaml", "--url", server.url, "--model", "m", "--headers", "X-Tier=usual", "--number", 20]
    words += ["--warmup-num", 0]
    done = run("perf", *words, "--no-test-connection", "--fail-on-slo", "--json", "-", status=1)
    asked = Counter(
        (len(s.prompt.split()), s.body["max_tokens"], s.body["model"], s.headers["x-tier"], s.body["temperature"])
        for s in server.seen
    )
    assert asked == {(10, 3, "m", "usual", 0.5): 16, (40, 6, "big", "low", 0): 4}
    (made,) = json.loads(done.stdout)["runs"]
    chat, batch = made["by_class"]["chat"], made["by_class"]["batch"]
    assert (chat["requests"]["ok"], chat["prompt_tokens"]["mean"], chat["slo"]["attainment"]) == (16, 10, 1)
    assert (batch["requests"]["ok"], batch["prompt_tokens"]["mean"], batch["slo"]["attainment"]) == (4, 40, 0)
    assert not made["slo"]["passed"]
    assert "FAIL: in batch" in run("show").stdout
    assert "hunter2" not in done.stdout + str(query("select * from runs") + query("select * from invocations"))


def test_a_rare_class_cannot_hide_in_the_attainment_of_all(serve, perf):
    server = serve(lambda seen: error(500, "no") if seen.body["max_tokens"] == 2 else faithful(seen))
    classes = {"usual": {"weight": 19, "output_tokens": 1, "slo": "latency<=9s"}, "rare": {"output_tokens": 2}}
    (made,) = perf(server, classes=classes, slo_attainment=0.9, number=40)
    assert made.slo.attainment == 0.95
    assert not made.slo.passed


@pytest.mark.parametrize(
    ("words", "counts"),
    [
        (["--scenario", "code=3", "rag=1"], {"code": 6, "rag": 2}),
        (["--scenario", "code", "rag"], {"code": 4, "rag": 4}),
        (["--scenario", "code", "--scenario", "rag"], {"code": 4, "rag": 4}),
    ],
)
def test_two_scenarios_never_become_one(server, words, counts):
    run("perf", "--url", server.url, *words, "--number", 8, "--warmup-num", 0)
    assert Counter(row["traffic_class"] for row in stored()) == counts


def test_a_stored_config_repeats_the_run(server, perf):
    (first,) = perf(server, classes={"a": {"scenario": "code"}, "b": {"prompt": "hi", "weight": 2}}, number=3)
    (again,) = evalkit.perf(**json.loads(query("select config from runs")[0]["config"]))
    assert again.workload_hash == first.workload_hash
    (other,) = perf(server, classes={"a": {"scenario": "code"}, "b": {"prompt": "hi"}}, number=3)
    assert other.workload_hash != first.workload_hash


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": {"a": {"wieght": 2}}}, "class a: There is no option wieght.*weight"),
        ({"classes": {"a": {"weight": 0}}}, "class a: .*weight"),
        ({"classes": {"a": {"rate": 2}}}, "class a: rate is an option of the whole run"),
        ({"classes": {"a": {"slo": "speed<=1"}}}, "class a: "),
        ({"classes": {"a": {}, "b": {"dataset_path": "missing.txt"}}}, "class b: .*missing.txt"),
        ({"classes": {"a": {"input_tokens": [1, 2]}}}, "one length each"),
        ({"classes": ["a", "b"]}, "classes must map names"),
        ({"classes": {"a": {}}, "scenario": "chat"}, "do not go together"),
        ({"scenario": "chat=x agent=1"}, "class chat: .*weight"),
        ({"scenario": "chat=1 agnet=1"}, "agent"),
        ({"scenario": "chat=1 chat=2"}, "names one twice"),
        ({"abandon": "10%"}, "--abandon-after"),
        ({"abandon_after": 1}, "--abandon"),
        ({"abandon": 10, "abandon_after": 1}, "--abandon"),
        ({"session_header": "a b"}, "--session-header"),
    ],
)
def test_a_fault_is_named_before_any_load(server, perf, options, message):
    with pytest.raises(EvalkitError, match=message):
        perf(server, **options)
    assert not server.seen


@pytest.mark.parametrize("tight", ["chat", "batch"])
def test_a_search_is_limited_by_the_class_with_the_tighter_slo(perf, serve, tight):
    """Above a concurrency of 4, every request waits for 600 ms. Only the tight class minds."""
    classes = {"chat": {"weight": 2, "output_tokens": 11}, "batch": {"output_tokens": 21}}
    for name, settings in classes.items():
        settings["slo"] = "ttft<=550ms" if name == tight else "ttft<=60s"
    server = serve(lambda seen: faithful(seen, 0.6 if current_run()["concurrency"] > 4 else 0.02))
    search = perf(server, classes=classes, search="parallel", slo_attainment=0.8, number=12).search
    assert search.best == 4
    assert search.limited_by == [tight]
    assert f"limited by the class {tight}" in search.message


def test_a_search_does_not_blame_a_class_that_its_probes_are_too_short_to_measure(serve):
    classes = {"chat": {"weight": 1000, "slo": "ttft<=9s"}, "batch": {"slo": "ttft<=9s"}}
    server = serve(streaming(0.01, gap=0.01, tokens=4))
    options = {"model": "m", "output_tokens": 4, "number": 4, "quiet": True}
    found = evalkit.perf(url=server.url, classes=classes, search="parallel", **options).search
    assert (found.best, found.limited_by) == (None, [])
    assert "too short to measure any request of batch" in found.message


def test_users_who_leave_are_neither_failures_nor_samples(serve, perf, transport):
    server = serve(streaming(0.01, gap=0.1, tokens=6))
    options = {"abandon": "25%", "abandon_after": "150ms", "slo": "latency<=9s"}
    (made,) = perf(server, number=8, parallel=8, transport=transport, **options)
    counts = {"sent": 8, "ok": 6, "abandoned": 2, "looped": 6}  # the mock writes one word
    assert made.requests.to_dict() == dict.fromkeys(made.requests.to_dict(), 0) | counts
    assert sum(seen.finished is None for seen in server.seen) == 2
    assert (made.latency.count, made.slo.judged, made.slo.attainment, made.failures) == (6, 6, 1, [])
    assert made.latency.min > 0.5
    assert all(row["end_time"] - row["due_time"] >= 0.149 for row in stored("status = 'abandoned'"))


def test_replies_that_end_before_their_users_leave_cannot_flatter_the_server(serve, perf):
    server = serve(lambda seen: Reply([text("a"), 0.3 * (len(server.seen) % 2), *faithful(seen).steps]))
    (made,) = perf(server, number=16, abandon=0.5, abandon_after=0.15, slo="latency<=200ms")
    assert made.warns("abandoned_slow")
    assert made.slo.judged == 8


def test_a_user_who_leaves_ends_the_conversation(serve, perf):
    (made,) = perf(serve(streaming(0.3)), multi_turn=True, min_turns=3, number=2, abandon="100%", abandon_after=0.05)
    assert (made.requests.sent, made.requests.abandoned, made.status) == (2, 2, "complete")


def test_a_rare_class_that_got_slower_fails_a_comparison(serve, perf):
    classes = {"usual": {"weight": 4, "output_tokens": 2}, "vip": {"output_tokens": 3}}
    for slow in (0.02, 0.2):
        server = serve(lambda seen, slow=slow: faithful(seen, slow if seen.body["max_tokens"] == 3 else 0.02))
        perf(server, classes=classes, number=100, parallel=4)
    found = evalkit.open_results().compare(1, 2, metric="latency.p50", threshold=0.5)
    assert [level.traffic_class for level in found.levels] == [None, "usual", "vip"]
    assert found.message.startswith("FAIL: regression in latency.p50 of vip")


def test_a_classs_own_model_beats_the_runs_mix(server, perf):
    perf(server, model=None, model_mix=["a"], classes={"x": {"model": "b"}, "y": {}}, number=4)
    assert Counter(seen.body["model"] for seen in server.seen) == {"a": 2, "b": 2}


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.yaml", "classes:\n  a: {}\n  a: {weight: 2}\n"), ("a.json", '{"classes": {"a": {}, "a": {"weight": 2}}}')],
)
def test_a_class_that_is_named_twice_is_refused(server, perf, name, text):
    Path(name).write_text(text)
    with pytest.raises(EvalkitError, match="twice"):
        perf(server, config=name)


def test_a_timed_run_that_ends_in_pauses_counts_them(server, perf):
    (made,) = perf(server, multi_turn=True, think_time="1h", duration=1, parallel=4, warmup_num=0)
    assert made.throughput.requests == 4
    assert "0 of 4 conversations ended" in run("show").stdout


@pytest.mark.usefixtures("undrawn")
def test_a_sweep_of_classes_with_slos_has_a_report(server, perf):
    classes = {"chat": {"slo": "ttft<=5s"}, "batch": {"slo": "latency<=9s"}}
    perf(server, classes=classes, slo="latency<=20s", parallel=[1, 2], number=4)
    run("report", "--output", "page.html")
    assert "Latency against throughput" in Path("page.html").read_text()
    panels = evalkit.open_results().plot_sweep().axes
    assert [line.get_ydata()[0] for panel in panels for line in panel.lines if line.get_label() == "SLO"] == [20_000]


def test_the_reasons_of_a_failed_mix_name_the_class_whose_percentile_missed(serve, perf):
    classes = {"chat": {"slo": "ttft.p50<=1ms"}, "batch": {"slo": "ttft.p50<=9s"}}
    (made,) = perf(serve(streaming(0.02)), classes=classes, number=4)
    assert slo_verdict.reasons(made.slo).startswith("in chat, TTFT p50 is ")
