"""Signals, deaths and failures, with the stored rows held against the server's own count."""

import json
import os
import pty
import signal
import sqlite3
import subprocess
import sys
import threading
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest

import evalkit
from evalkit import EvalkitError
from evalkit.store import sqlite
from evalkit.target.launch import free_port
from tests.support.processes import EVALKIT, descendants, is_running, run, started, stored, wait_for
from tests.support.scripted import Reply, error, faithful, says, text

LOAD = ("--parallel", 4, "-n", 1000, "--warmup-num", 0, "--no-test-connection", "--json", "-")


@pytest.fixture
def hanging(serve):
    """Finishes 30 requests, and leaves the rest in mid-reply."""
    server = serve(lambda seen: faithful(seen) if len(server.seen) <= 30 else Reply([text("a"), 600]))
    return server


def statuses():
    return Counter(row["status"] for row in stored())


@pytest.mark.parametrize(
    ("number", "kill"),
    [(signal.SIGINT, os.killpg), (signal.SIGTERM, os.killpg), (signal.SIGHUP, os.killpg), (signal.SIGTERM, os.kill)],
)
def test_a_signal_keeps_every_request(hanging, number, kill):
    with started("perf", "--url", hanging.url, *LOAD, "--workers", 2, "--repeat", 2) as client:
        wait_for(lambda: len(hanging.seen) == 34)
        children = descendants(client.pid)
        kill(client.pid, number)
        out, err = client.communicate()
    (made,) = json.loads(out)["runs"]
    assert client.returncode == 130
    assert made["status"] == "interrupted"
    assert evalkit.show()[0].status == "interrupted"
    assert statuses() == {"ok": 30, "cancelled": 4}
    assert "30 ok" in err
    assert "Traceback" not in err
    assert len(children) == 2
    assert not any(map(is_running, children))


def test_kill_9_loses_a_second_at_most_and_leaves_no_child(hanging):
    """Rows are written on a timer, and not once there are enough of them."""
    assert sqlite._FLUSH_EVERY <= 0.5
    with started("perf", "--url", hanging.url, *LOAD) as client:
        wait_for(lambda: len(hanging.seen) == 34 and len(stored()) == 30)
        assert evalkit.show()[0].status == "running"
        children = descendants(client.pid)
        client.kill()
        wait_for(lambda: not any(map(is_running, [client.pid, *children])))
    (made,) = evalkit.show()
    assert (made.status, made.requests.ok) == ("interrupted", 30)
    assert "interrupted" in run("runs").stdout
    assert {row["prompt"] for row in stored()} == set(hanging.prompts[:30])


def test_a_second_ctrl_c_leaves_though_the_first_cannot_finish(hanging):
    with started("perf", "--url", hanging.url, *LOAD) as client:
        wait_for(lambda: len(hanging.seen) == 34)
        with closing(sqlite3.connect(os.environ["EVALKIT_DB"], timeout=30)) as holder:
            holder.execute("begin immediate")
            client.send_signal(signal.SIGINT)
            assert any("is locked" in line for line in client.stderr)
            client.send_signal(signal.SIGINT)
            assert client.wait(25) == 130
        err = client.stderr.read()
    assert f"{34 - len(stored())} finished requests of run 1 were not stored" in err


def test_after_a_second_ctrl_c_python_has_an_interrupted_run(hanging):
    program = f"""
import evalkit, sys
try:
    evalkit.perf(url={hanging.url!r}, parallel=4, number=1000, warmup_num=0, no_test_connection=True)
except KeyboardInterrupt:
    print(evalkit.show()[0].status, flush=True)
    sys.stdin.read()
"""
    with started("-c", program, program=sys.executable, stdin=subprocess.PIPE) as client:
        wait_for(lambda: len(hanging.seen) == 34)
        with closing(sqlite3.connect(os.environ["EVALKIT_DB"], timeout=30)) as holder:
            holder.execute("begin immediate")
            client.send_signal(signal.SIGINT)
            assert any("is locked" in line for line in client.stderr)
            client.send_signal(signal.SIGINT)
            assert client.stdout.readline() == "interrupted\n"
        wait_for(lambda: evalkit.show()[0].status == "interrupted")
        assert client.poll() is None


def test_a_detached_sweep_outlives_its_terminal(serve):
    server, (ours, theirs) = serve(lambda seen: faithful(seen, 0.02)), pty.openpty()
    flags = ("perf", "--url", server.url, "--parallel", 1, 2, "-n", 30, "--json", "r.json")
    with started(
        *flags, stdout=theirs, stderr=theirs, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)
    ) as client:
        wait_for(lambda: len(server.seen) > 5)
        os.close(ours)
        os.killpg(client.pid, signal.SIGHUP)
        assert client.wait() == 0
    os.close(theirs)
    assert [made["requests"]["ok"] for made in json.loads(Path("r.json").read_text())["runs"]] == [30, 30]


@pytest.mark.parametrize("console", [">&- 2>&-", *[">/dev/full 2>/dev/full"] * os.path.exists("/dev/full")])
def test_a_console_that_cannot_be_written_stops_nothing(server, console):
    for words in (f"perf --url {server.url} -n 3 --json r.json", "export -o r.csv"):
        run("-c", f"{EVALKIT} {words} {console}", program="sh")
    assert json.loads(Path("r.json").read_text())["runs"][0]["requests"]["ok"] == 3
    assert len(Path("r.csv").read_text().splitlines()) == 2


def test_export_writes_utf8_whatever_the_console(perf, serve):
    perf(serve(says("m² 🙂")), number=1)
    assert "m² 🙂" in run("export", "--table", "requests", env=os.environ | {"PYTHONIOENCODING": "gbk"}).stdout


def test_a_worker_that_dies_leaves_cancelled_requests(hanging):
    with started("perf", "--url", hanging.url, *LOAD, "--workers", 2) as client:
        wait_for(lambda: len(hanging.seen) == 34)
        os.kill(descendants(client.pid)[1], signal.SIGKILL)
        err = client.communicate()[1]
    assert client.returncode == 1
    assert evalkit.show()[0].status == "aborted"
    assert "worker 1 died" in err
    assert statuses() == {"ok": 30, "cancelled": 4}


@pytest.mark.parametrize(
    ("transport", "load"),
    [("native", ("--rate", 40)), *((name, ("--parallel", 4)) for name in ("native", "python", "aiohttp"))],
    indirect=["transport"],
)
def test_a_server_that_dies_aborts_the_run_and_keeps_earlier_steps(serve, transport, load):
    server = serve(lambda seen: faithful(seen, 0.02))
    flags = (*load, load[1], load[1], "-n", 5, 100_000, 5, "--warmup-num", 0, "--transport", transport)
    with started("perf", "--url", server.url, *flags) as client:
        wait_for(lambda: len(server.seen) > 30)
        server.stop()
        err = client.communicate()[1]
    first, second = evalkit.show()
    assert client.returncode == 1
    assert first.status == "complete"
    assert second.status == "aborted"
    assert second.requests.ok > 15
    assert second.requests.failed < 500
    assert "the server is gone" in err


@pytest.mark.parametrize(("limit", "status"), [(None, 0), (4, 0), (3, 1), ("20%", 0), ("19%", 1), (0.1, 1), (0, 1)])
def test_max_errors(perf, serve, limit, status):
    server = serve(lambda seen: error(500, "no") if len(server.seen) % 5 == 0 else faithful(seen))
    runs = perf(server, number=20, max_errors=limit)
    assert bool(runs.problems) == status
    assert runs[0].status == ["complete", "aborted"][status]
    assert runs[0].warns("failures")


def test_no_success_is_status_1(serve):
    done = run("perf", "--url", serve(error(500, "boom")).url, "--no-test-connection", "-n", 3, status=1)
    assert "3 x http: HTTP 500: boom" in done.stdout


@pytest.mark.parametrize(
    ("answer", "options", "message"),
    [
        (error(401, "bad key"), {}, "bad key\nGive --api-key or OPENAI_API_KEY"),
        (error(404, "unknown"), {"model": "typo"}, "no model typo. Give --model one of: m, other"),
        (error(404, "Not Found"), {}, "Check the path in --url"),
        (Reply([], 308, headers={"Location": "https://new.example/v1"}), {}, "redirected to https://new.example/v1"),
        (Reply([b"<html>\n" * 900]), {}, "Check the path in --url"),
    ],
)
def test_the_probe_names_the_cure(serve, answer, options, message):
    server = serve(answer, models=["m", "other"])
    with pytest.raises(EvalkitError, match=message) as caught:
        evalkit.perf(url=server.url, **options)
    assert len(server.seen) == 1
    assert len(str(caught.value).splitlines()) == 2


@pytest.mark.parametrize("model", [None, "m"])
def test_a_closed_port_fails_the_probe(closed_port, model):
    with pytest.raises(EvalkitError, match=r"connection refused\n.*--wait"):
        evalkit.perf(url=f"127.0.0.1:{closed_port}", model=model)


def test_the_probe_does_not_suggest_a_wait_that_was_given(closed_port):
    with pytest.raises(EvalkitError, match=r"it was not ready within --wait 0\.2"):
        evalkit.perf(url=f"127.0.0.1:{closed_port}", wait=0.2)


def test_waiting_for_a_server_that_is_starting(serve):
    port, answers = free_port(), iter([error(503, "loading")] * 2)
    threading.Timer(0.6, lambda: serve(lambda seen: next(answers, None) or faithful(seen), port=port)).start()
    assert evalkit.perf(url=f"http://127.0.0.1:{port}", wait=60, number=2)[0].requests.ok == 2


def test_a_server_that_streams_to_some_and_drops_the_rest_is_not_gone(perf, serve):
    server = serve(lambda seen: faithful(seen, 2.5) if len(server.seen) <= 2 else Reply([], framing="raw"))
    (made,) = perf(server, parallel=6, duration=2, warmup_num=0)
    assert made.status == "complete"
    assert made.requests.ok == 2
    assert made.requests.failed > 10
