"""The real libraries, offline."""

import json
import os
import struct
from pathlib import Path

import pytest

import evalkit
from evalkit import EvalkitError
from evalkit.tracking import trackers
from tests.support.processes import descendants, is_running, run, started, stored, wait_for
from tests.support.scripted import STOP, Reply, error, faithful, says, text, usage
from tests.support.sources import write_rows


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path, closed_port):
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("WANDB_MODE", "SWANLAB_MODE"):
        monkeypatch.setenv(name, "offline")
    for name in ("WANDB_BASE_URL", "SWANLAB_API_HOST"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{closed_port}")


def wandb_records(folder):
    from wandb.proto.wandb_internal_pb2 import Record

    (file,) = Path(folder).glob("wandb/offline-run-*/*.wandb")
    data, at, whole = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := 32768 - at % 32768) < 7:
            at += left
            continue
        _, size, kind = struct.unpack_from("<IHB", data, at)
        whole, at = whole + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # a whole record, or the last part of one
            yield Record.FromString(whole)
            whole = b""


def wandb_history(folder):
    items = (record.history.item for record in wandb_records(folder) if record.HasField("history"))
    return [{item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in row} for row in items]


def everything(folder="."):
    return b"".join(
        path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and ".git" not in path.parts
    )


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
def test_scores_are_sent_and_no_text_of_the_task(serve):
    rows = write_rows([{"question": f"private-{n}", "answer": f"private-{n % 4}"} for n in range(8)])
    options = {"task": "qa", "dataset_path": rows, "prompt_template": "private- {question}", "db": "out/r.db"}
    evalkit.evaluate(url=serve(says("private-1")).url, visualizer=["wandb", "swanlab"], **options)
    assert [row["accuracy.score"] for row in wandb_history("out") if "run_id" in row] == [0.25]
    assert b"accuracy.score" in everything("out/swanlog")
    assert list(Path("out/wandb").rglob("accuracy*.png"))
    assert b"private-" not in everything("out/wandb") + everything("out/swanlog")


@pytest.mark.slow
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
def test_a_tracker_that_fails_later_costs_no_run(perf, server, monkeypatch, capsys, fault, message):
    monkeypatch.setattr(trackers, "PATIENCE", 5.0)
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
