"""Writes the fixture of the current database format, with a row in every table. A released one is never remade."""

import json
import os
import shutil
import signal
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import evalkit
from evalkit.store import migrations
from tests.support.processes import ROOT, descendants, run
from tests.support.sample import anonymise
from tests.support.scripted import STOP, Reply, Scripted, delta, error, says, text, usage
from tests.support.sources import write_rows

FIXTURE = ROOT / f"tests/store/formats/{migrations.current_version()}.db"


def _stall_the_worker():
    for number in (signal.SIGSTOP, signal.SIGCONT):
        for pid in descendants(os.getpid()):
            os.kill(pid, number)
        time.sleep(0.03)


def make():
    call = delta(tool_calls=[{"index": 0, "function": {"name": "f", "arguments": "{}"}}])
    reply = Reply([0.01, delta(reasoning_content="hm"), 0.01, text("汉字 🙂"), 0.02, call, STOP, usage(3, 8)])
    server = Scripted(lambda _: error(500, "no") if len(server.seen) % 7 == 0 else reply)
    server.pages["/metrics"] = lambda: Reply([b"vllm:num_requests_running 1\n"], content_type="text/plain")
    usual = {"url": server.url, "db": "fixture.db", "no_test_connection": True}
    perf = usual | {"input_tokens": 8, "output_tokens": 3, "slo": "ttft<=1s"}
    evalkit.perf(**perf, name="sweep", parallel=[1, 64], number=[4, 8], tag={"gpu": "none"}, server_metrics=True)
    evalkit.perf(**perf, name="turns", multi_turn=True, min_turns=2, number=2, rate=20)
    evalkit.perf(**perf, name="search", search="parallel", max_level=1, number=2, slo_attainment=0.5)
    server.answer = Reply([_stall_the_worker, text("a"), STOP])
    evalkit.perf(**usual, number=2)
    server.answer = lambda _: error(503, "busy") if len(server.seen) % 7 == 0 else says("#### 2")
    rows = write_rows([{"question": f"{n} + 1?", "answer": n + 1, "subset": "ab"[n % 2]} for n in range(6)])
    evalkit.evaluate(**usual, name="eval", task="gsm8k", dataset_path=rows, parallel=[1, 2])
    server.stop()
    run(
        "import",
        shutil.copytree(ROOT / "tests/support/evalscope", "evalscope"),
        "--name",
        "imported",
        "--db",
        "fixture.db",
    )
    anonymise("fixture.db")
    names = ("sweep", "turns", "search", "eval", "imported")
    return {name: _without_wording(evalkit.show(name, db="fixture.db").to_dict()) for name in names}


def _without_wording(value):
    """A later release may word its messages otherwise, and warn of more."""
    if isinstance(value, dict):
        return {key: _without_wording(item) for key, item in value.items() if key not in ("warnings", "message")}
    return [*map(_without_wording, value)] if isinstance(value, list) else value


if __name__ == "__main__":
    assert not FIXTURE.exists(), f"{FIXTURE} exists"
    FIXTURE.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        FIXTURE.with_suffix(".json").write_text(json.dumps(make(), separators=(",", ":")) + "\n")
        FIXTURE.write_bytes(Path("fixture.db").read_bytes())
