import base64
import json
import os
import pickle
import shutil
import sqlite3
from contextlib import closing
from datetime import datetime
from pathlib import Path

import pytest

import evalkit
from tests.support.processes import ROOT, gaps, query, run, stored

SAMPLE = ROOT / "tests/support/evalscope"


@pytest.mark.usefixtures("undrawn")
def test_the_sample_has_evalscopes_own_figures_and_is_imported_once():
    assert run("import", SAMPLE, "--name", "old").stdout == "Imported 1 run: 1.\n"
    assert "1 had been imported" in run("import", shutil.copytree(SAMPLE, "moved")).stdout
    (made,), theirs = evalkit.show("old"), json.loads((SAMPLE / "benchmark_summary.json").read_text())
    assert round(made.ttft.mean * 1e3, 2) == theirs["Avg TTFT (ms)"]
    overall = made.completion_tokens.mean * made.requests.ok / made.duration  # theirs has the start and the end in it
    assert round(overall, 4) == theirs["Output Throughput (tok/s)"]
    assert round(made.tpot.mean * 1e3, 2) == theirs["Avg TPOT (ms)"]
    assert made.concurrency == 2
    assert made.rate is None
    assert made.model == "smol"
    assert made.warnings == []
    assert len(stored()) == 20
    run("report", 1, "old")
    assert "ttft.p50" in run("compare", 1, 1, status=1).stdout


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def old_layout(folder, offset):
    folder.mkdir(parents=True)
    trap = base64.b64encode(pickle.dumps(Trap())).decode()
    with closing(sqlite3.connect(folder / "benchmark_data.db")) as db, db:
        db.execute(
            "create table result(request, start_time, chunk_times, success, response_messages, completed_time, "
            "latency, first_chunk_latency, n_chunks, chunk_time, prompt_tokens, completion_tokens)"
        )
        rows = [
            (
                trap,
                offset,
                json.dumps([offset + t for t in (0.5, 0.75, 1.5)]),
                1,
                trap,
                offset + 1.5,
                1.5,
                0.5,
                3,
                1,
                9,
                3,
            ),
            (trap, offset + 1, "[]", 0, trap, offset + 2, *[None] * 6),
        ]
        db.executemany(f"insert into result values ({', '.join('?' * 12)})", rows)
    secrets = {"api_key": "key-CANARY", "headers": {"X": "header-CANARY"}, "url": "http://h/v1?k=url-CANARY"}
    (folder / "benchmark_args.json").write_text(json.dumps({"model": "m", "parallel": [2, 10], **secrets}))


def test_an_old_layout_is_read_without_unpickling():
    for level in (10, 2):
        old_layout(Path(f"outputs/20240102_030405/m/parallel_{level}_number_2"), 100.0 * level)
    run("import", "outputs")
    runs, first = evalkit.show(), stored()[0]
    assert [(r.concurrency, r.step, r.requests.ok, r.requests.failed) for r in runs] == [(2, 0, 1, 1), (10, 1, 1, 1)]
    assert gaps(first) == [0.25, 0.75]
    assert first["tpot"] == 0.5
    assert first["prompt"] is None
    assert first["start_time"] == datetime(2024, 1, 2, 3, 4, 5).timestamp()
    assert runs[0].duration == 2
    assert not Path("unpickled").exists()
    assert b"CANARY" not in Path("evalkit.db").read_bytes()
    assert "1 x unknown" in run("show").stdout


@pytest.mark.parametrize(("file", "content"), [("benchmark_data.db", "text"), ("benchmark_args.json", "[1")])
def test_one_bad_folder_imports_nothing(file, content):
    run("import", SAMPLE)
    for name in ("a", "b"):
        old_layout(Path("outputs", name), ord(name))
    Path("outputs/b", file).write_text(content)
    assert "outputs/b" in run("import", "outputs", status=2).stderr
    assert len(query("select id from runs")) == 1
    assert "nowhere does not exist" in run("import", "nowhere", status=2).stderr


def test_a_name_covers_every_folder():
    for name in ("a", "b"):
        old_layout(Path("outputs", name), ord(name))
    run("import", "outputs", "--name", "both")
    assert len(evalkit.show("both")) == 2
