"""The real libraries, offline."""

import csv
import os
import re
import struct
import time
from pathlib import Path

import pytest

import evalkit
from evalkit import EvalkitError
from evalkit.tracking import trackers
from tests.support.charts import only_charts
from tests.support.processes import descendants, is_running, run, started, stored, wait_for
from tests.support.scripted import STOP, Reply, error, faithful, says, text, usage
from tests.support.sources import write_rows
from tests.support.trackers import everything, wandb_history, wandb_records


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path, closed_port):
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("WANDB_MODE", "SWANLAB_MODE"):
        monkeypatch.setenv(name, "offline")
    for name in ("WANDB_BASE_URL", "SWANLAB_API_HOST"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{closed_port}")


@pytest.mark.slow
def test_the_figures_are_in_their_files_and_no_canary_is(serve, monkeypatch):
    for words in (["init"], ["remote", "add", "origin", "https://me:remote-CANARY@example.com/r.git"]):
        run(*words, program="git")
    for name in ("HF_TOKEN", "DATABASE_PASSWORD", "WANDB_API_KEY"):
        monkeypatch.setenv(name, f"{name}-CANARY".ljust(40, "0"))
    answer = Reply([0.1, text("private-output"), 0.05, text("b"), STOP, usage(2)])
    server = serve(lambda seen: error(500, str((seen.path, seen.headers))) if len(server.seen) == 3 else answer)
    run(
        *("perf", "--url", f"{server.url}/v1?k=url-CANARY", "--api-key", "flag-CANARY", "--headers", "X=header-CANARY"),
        *("--prompt", "private-prompt", "--parallel", 1, 2, "-n", 16, "--db", "out/r.db", "--name", "both", "--debug"),
        *("--visualizer", "wandb", "--wandb-project", "ours", "--swanlab-api-key", "swanlab-CANARY"),
        apart=True,
    )
    runs, history = evalkit.show(db="out/r.db"), wandb_history("out")
    steps = [
        (row["concurrency"], row["ttft.p50"], row["throughput.output_tokens"]) for row in history if "run_id" in row
    ]
    assert steps == [(made.concurrency, made.ttft.p50, made.throughput.output_tokens) for made in runs]
    assert 2 <= sum("live/seconds" in row for row in history) <= sum(made.duration for made in runs) + 2
    first = next(record.run for record in wandb_records("out") if record.HasField("run"))
    assert first.project == "ours"
    assert first.display_name == "both"
    assert "***" in str(first.config)
    (table,) = Path("out/wandb").glob("offline-*/files/media/table/*.json")
    assert repr(runs[1].ttft.p99) in table.read_text()
    assert (
        len(list(Path("out/wandb").glob("offline-*/files/**/*.png")))
        == len(list(Path("out/swanlog").rglob("*.png")))
        == 4
    )
    swanlab = everything("out/swanlog")
    assert all(struct.pack("<d", made.ttft.p50) in swanlab for made in runs)
    assert all(word in swanlab for word in (b"ttft.p50", b"live/seconds", b"by_concurrency/", b"percentiles"))
    assert b"CANARY" not in everything()
    assert b"private-" not in everything("out/wandb") + swanlab
    assert {path.name for path in Path().iterdir()} == {".git", "home", "out"}


@pytest.mark.slow
@pytest.mark.usefixtures("unarranged")
def test_scores_are_sent_and_no_text_of_the_task(serve):
    rows = write_rows([{"question": f"private-{n}", "answer": f"private-{n % 4}"} for n in range(8)])
    options = {"task": "qa", "dataset_path": rows, "prompt_template": "private- {question}", "db": "out/r.db"}
    evalkit.evaluate(url=serve(says("private-1")).url, visualizer=["wandb", "swanlab"], **options)
    assert [row["accuracy.score"] for row in wandb_history("out") if "run_id" in row] == [0.25]
    assert b"accuracy.score" in everything("out/swanlog")
    assert list(Path("out/wandb").rglob("accuracy*.png"))
    assert b"private-" not in everything("out/wandb") + everything("out/swanlog")


@pytest.mark.slow
@pytest.mark.usefixtures("unarranged")
def test_stored_runs_are_sent_afterwards(perf, server, monkeypatch):
    (made,) = perf(server, number=5)
    monkeypatch.setenv("SWANLAB_PROJ_NAME", "from-the-environment")
    monkeypatch.delenv("SWANLAB_MODE")
    run("export", 1, "--visualizer", "wandb", "--swanlab-api-key", "local")
    history = wandb_history(".")
    assert [row["latency.p50"] for row in history if "run_id" in row] == [made.latency.p50]
    assert any("live/in_flight" in row for row in history)
    assert b"from-the-environment" in Path("swanlog/runs.swanlab").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["wandb", "swanlab"])
def test_a_tracker_without_its_key_is_reported_before_the_load(perf, server, name):
    with pytest.raises(EvalkitError, match=f"{name} cannot start(?s:.*)--{name}-mode offline"):
        perf(server, visualizer=name, **{f"{name}_mode": "online"})
    assert server.seen == []


def tracker(body):
    lines = ["import json, os, time", "from evalkit.plugin import *", "@register('mine')", "class Mine(Tracker):"]
    Path("mine.py").write_text("\n".join([*lines, f"    {body}"]))
    return {"plugin": "mine.py", "visualizer": "mine"}


def test_a_missing_library_is_reported_before_the_load(perf, server):
    missing = "from evalkit_plugins import extras; extras.require('absent', 'absent')"
    with pytest.raises(EvalkitError, match=r'absent is not installed.*pip install "\.\[absent\]"'):
        perf(server, **tracker(f"def start(self, **_): {missing}"))
    assert server.seen == []


@pytest.mark.usefixtures("undrawn")
def test_a_tracker_sees_no_other_secret(perf, server, monkeypatch):
    monkeypatch.setenv("ANY_THING", "CANARY")
    seen = "[given, dict(os.environ), open('/proc/self/cmdline').read()]"
    options = tracker(f"def start(self, **given): json.dump({seen}, open('seen', 'w'), default=str)")
    perf(server, number=1, api_key="key-CANARY", **options)
    assert '"api_key": "***"' in Path("seen").read_text()
    assert "CANARY" not in Path("seen").read_text()


@pytest.mark.parametrize(
    ("fault", "message"),
    [("time.sleep(999)", "did not answer"), ("1 / 0", "ZeroDivisionError"), ("os._exit(1)", "ended")],
)
@pytest.mark.usefixtures("undrawn")
def test_a_tracker_that_fails_later_costs_no_run(perf, serve, monkeypatch, capsys, fault, message):
    def answer(seen):
        if "sleep" in fault:  # only now that the tracker has started, which may take any time
            monkeypatch.setattr(trackers, "PATIENCE", 0.1)
        return faithful(seen)

    server = serve(answer)
    before = set(descendants(os.getpid()))
    runs = perf(server, repeat=2, number=3, **tracker(f"def summary(self, **_): {fault}"))
    assert runs.problems == []
    assert len(stored("status = 'ok'")) == 6
    assert message in capsys.readouterr().err
    assert set(descendants(os.getpid())) <= before


def test_a_hung_tracker_does_not_outlive_its_parent(serve):
    tracker("def live(self, **_): open('hung', 'w'); time.sleep(999)")
    server = serve(lambda seen: faithful(seen, 0.02))
    with started(
        "perf", "--url", server.url, "--duration", 200, "--plugin", "mine.py", "--visualizer", "mine"
    ) as client:
        wait_for(Path("hung").exists)
        sent = len(server.seen)
        wait_for(lambda: len(server.seen) > sent + 20)
        children = descendants(client.pid)
        client.kill()
        wait_for(lambda: not any(map(is_running, children)), 10)


@pytest.mark.slow
@pytest.mark.usefixtures("unarranged")
def test_a_stall_in_a_soak_is_in_the_report_the_windows_and_both_trackers(serve, monkeypatch):
    def is_stalled():
        return bool(server.seen) and 0 <= time.time() - began[0] - 8 < 3

    def wait():
        while is_stalled():
            time.sleep(0.01)

    def answer(_):
        began.append(time.time())
        return Reply([0.05, *[wait, text("a"), 0.03] * 20, STOP, usage(20)])

    began, server = [], serve(answer)
    server.pages["/metrics"] = lambda: Reply(
        [b"vllm:num_requests_waiting %d\nvllm:num_preemptions_total %d\n" % (30 * is_stalled(), len(began))],
        content_type="text/plain",
    )
    options = {"parallel": 4, "duration": 18, "server_metrics": True, "no_test_connection": True}
    evalkit.perf(url=server.url, visualizer=["wandb", "swanlab"], **options)
    planted = began[0] + 8 - min(row["start_time"] for row in stored())

    only_charts(monkeypatch)
    run("report")
    opening = Path("report.html").read_text().partition("<h2>")[0]
    spikes = re.findall(r"A spike at (\d+) s into the run.*", opening)
    assert any(abs(int(start) - planted) <= 1.1 for start in spikes)
    assert "That time went to a stall of the server (" in opening

    frame = evalkit.open_results().windows()
    assert abs(frame.seconds[frame["itl.max"].idxmax()] - planted) <= 1.1
    exported = list(csv.DictReader(run("export", "--table", "windows").stdout.splitlines()))
    assert [float(row["seconds"]) for row in exported] == list(frame.seconds)

    live = [row for row in wandb_history(".") if "live/seconds" in row]
    worst = max(live, key=lambda row: row.get("live/itl.max", 0))
    assert worst["live/itl.max"] == pytest.approx(frame["itl.max"].max(), rel=1e-5)
    assert min(row["live/throughput.output_tokens"] for row in live) == 0
    assert max(row.get("live/server.requests_waiting", 0) for row in live) == 30
    assert any("live/server.preemptions_per_second" in row for row in live)
    assert struct.pack("<d", worst["live/itl.max"]) in everything("swanlog")
