import json
import random
import shutil
from datetime import datetime
from pathlib import Path

import pytest
from pytest import approx  # noqa: PT013

import evalkit
from evalkit.commands.import_ import ImportSettings
from evalkit.commands.import_.sources import import_files
from evalkit.errors import EvalkitError
from evalkit.redact import Redactor
from tests.support.processes import ROOT, gaps, query, run, stored

PEERS = ROOT / "tests/support/peers"
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def documents(name):
    return [json.loads(line) for line in (PEERS / name).read_text().splitlines()]


def write(name, *values):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("\n".join(map(json.dumps, values)))
    return name


def in_ms(statistics):
    return [statistics.mean * 1e3, statistics.p50 * 1e3, statistics.p99 * 1e3]


def stated(result, metric):
    return [result[f"{statistic}_{metric}_ms"] for statistic in ("mean", "median", "p99")]


def test_vllm_runs_have_its_own_statistics():
    done = run("import", PEERS / "vllm.json")
    assert done.stdout == "Imported 2 runs: 1, 2.\n"
    assert done.stderr.count("chunk without text") == 1  # the simulator sends the role at once, and only on chat
    for ours, theirs in zip(evalkit.show(), documents("vllm.json"), strict=True):
        for metric, name in (("ttft", "ttft"), ("latency", "e2el"), ("tpot", "tpot"), ("itl", "itl")):
            assert in_ms(getattr(ours, metric)) == approx(stated(theirs, name), abs=1e-3)
        assert (ours.requests.ok, ours.requests.failed) == (theirs["completed"], theirs["failed"])
        assert ours.duration == approx(theirs["duration"], rel=0.05)
        assert ours.started_at + ours.duration == approx(
            datetime.strptime(theirs["date"], "%Y%m%d-%H%M%S").timestamp(), abs=1e-3
        )
        assert "engine" not in ours.versions
    assert [(made.concurrency, made.rate) for made in evalkit.show()] == [(4, None), (None, 10)]
    assert b"CANARY" not in Path("evalkit.db").read_bytes()


def test_vllm_queue_times_are_waits_in_the_client():
    closed, _ = documents("vllm.json")
    run("import", write("closed.json", closed))
    run("import", write("capped.json", closed | {"request_rate": 100}), "--db", "capped.db")
    waits = [wait for _, wait in sorted(zip(closed["start_times"], closed["queue_times"], strict=True))]
    assert [(row["slot_wait"], row["send_delay"], row["queue_time"]) for row in stored()] == [
        (wait, None, None) for wait in waits
    ]
    capped = stored(db="capped.db")
    assert [row["send_delay"] for row in capped] == waits
    assert [row["start_time"] - row["due_time"] for row in capped] == approx(waits, abs=1e-6)


def test_vllm_without_start_times_or_latencies_gets_none_made_up():
    result = documents("vllm.json")[1]
    run("import", write("old.json", {k: v for k, v in result.items() if k not in ("start_times", "latencies")}))
    (ours,) = evalkit.show()
    assert in_ms(ours.latency) == approx(stated(result, "e2el"), abs=1e-3)
    assert ours.throughput.requests == approx(result["request_throughput"])
    assert {row["start_time"] for row in stored()} == {None}


def test_sglang_runs_have_its_own_statistics_and_no_start_times():
    assert "no start times" in run("import", PEERS / "sglang.jsonl").stderr
    ours, theirs = list(evalkit.show()), documents("sglang.jsonl")
    for made, result in zip(ours, theirs, strict=True):
        assert in_ms(made.latency) == approx(stated(result, "e2e_latency"), abs=0.2)  # theirs runs on to [DONE]
        assert made.throughput.output_tokens == approx(result["output_throughput"])
        assert (made.requests.ok, made.requests.sent, made.duration) == (result["completed"], 24, None)
    for made, result in zip(ours[:2], theirs, strict=False):
        assert in_ms(made.ttft) == approx(stated(result, "ttft"))
        assert in_ms(made.itl) == approx(stated(result, "itl"), abs=1e-3)
    assert (ours[2].ttft, ours[2].tpot) == (None, None)  # it had --disable-stream
    assert ours[1].warnings == []
    assert {(row["start_time"], row["due_time"], row["end_time"]) for row in stored()} == {(None, None, None)}
    assert "None" not in run("show", 2).stdout


def test_sglang_gaps_are_put_back_between_chunks_and_its_server_is_named():
    server = {"mem_fraction_static": 0.8, "version": "0.5.23", "served_model_name": "m", "api_key": "key-CANARY"}
    result = {
        "backend": "sglang",
        "server_info": server,
        "mean_e2e_latency_ms": 900,
        "input_lens": [5, 5, 5],
        "output_lens": [5, 4, 0],
        "ttfts": [0.1, 0.1, 0],
        "itls": [[0.1 / 3] * 3 + [0.0123456789], [0.02] * 3, []],
        "errors": ["", "", 'Traceback (most recent call last):\n  File "/home/me/x.py"\nError: bad key-CANARY\n'],
    }
    assert "186.2 ms here, and 900.0 ms in its summary" in run("import", write("s.jsonl", result)).stderr
    first, rounded, failed = stored()
    assert (gaps(first), gaps(rounded)) == (approx([0.1, 0.0123456789]), approx([0.02] * 3))
    assert failed["error"] == "Error: bad ***"
    assert evalkit.show()[0].versions == {"engine": "sglang", "server": "0.5.23"}
    assert b"CANARY" not in Path("evalkit.db").read_bytes()


def test_aiperf_has_its_own_statistics_without_its_warm_up():
    assert run("import", PEERS / "aiperf").stderr == ""
    (ours,), (theirs,) = evalkit.show(), documents("aiperf/profile_export_aiperf.json")
    names = {"ttft": "time_to_first_token", "latency": "request_latency", "tpot": "inter_token_latency"}
    for metric, name in (names | {"itl": "inter_chunk_latency"}).items():
        assert in_ms(getattr(ours, metric)) == approx([theirs[name][at] for at in ("avg", "p50", "p99")], abs=1e-3)
    assert (ours.requests.ok, ours.requests.failed, ours.warmup_requests) == (21, 3, 3)
    assert (ours.model, ours.url, ours.concurrency, ours.failures[0].http_status) == ("sim", "http://server", 4, 500)
    starts = [row["start_time"] for row in stored()]
    assert starts == sorted(starts)
    alone = shutil.copy(PEERS / "aiperf/profile_export.jsonl", "renamed.jsonl")
    assert "1 had been imported" in run("import", alone).stdout


def test_aiperf_phases_are_runs_and_a_cancelled_request_starts_when_it_was_sent():
    def record(second, phase, kind="profiling", **metadata):
        start = (1_800_000_000 + second) * 10**9
        metadata |= {"request_start_ns": start, "request_end_ns": start + 10**9, "phase_index": phase}
        latency = {"request_latency": {"value": 1e6, "unit": "us"}}
        return {"metadata": metadata | {"benchmark_phase": kind}, "metrics": latency}

    cancelled = record(8, 2, was_cancelled=True, credit_issued_ns=1_800_000_007 * 10**9)
    run("import", write("p.jsonl", record(0, 0), record(3, 1, "warmup"), record(5, 2), cancelled))
    assert [(r["run_id"], r["start_time"] - 1.8e9, r["warmup"], r["status"], r["latency"]) for r in stored()] == [
        (1, 0, 0, "ok", 1),
        (2, 3, 1, "ok", 1),
        (2, 5, 0, "ok", 1),
        (2, 7, 0, "cancelled", None),
    ]


def test_guidellm_has_its_own_statistics_and_no_gaps():
    run("import", PEERS / "guidellm.json")
    (closed, steady), (report,) = evalkit.show(), documents("guidellm.json")
    theirs = [benchmark["metrics"] for benchmark in report["benchmarks"]]
    for ours, metrics in zip((closed, steady), theirs, strict=True):
        totals = metrics["request_totals"]
        assert (ours.requests.ok, ours.requests.failed) == (totals["successful"], totals["errored"])
        assert ours.latency.mean == approx(metrics["request_latency"]["successful"]["mean"])
        assert ours.itl is None
    assert steady.ttft.mean * 1e3 == approx(theirs[1]["time_to_first_token_ms"]["successful"]["mean"])
    assert steady.tpot.mean * 1e3 == approx(theirs[1]["inter_token_latency_ms"]["successful"]["mean"])
    assert [(made.concurrency, made.rate) for made in (closed, steady)] == [(4, None), (None, 10)]
    assert (closed.failures[0].kind, closed.failures[0].http_status) == ("http", 500)
    assert len(stored("status = 'cancelled'")) == 4
    for row in stored("status = 'ok'"):
        assert row["ttft"] - 0.05 < row["queue_time"] + row["prefill_time"] < row["ttft"]


def summaries_only():
    (report,) = documents("guidellm.json")
    for benchmark in report["benchmarks"]:
        del benchmark["requests"]["successful"][5:]
    return {
        "--save-detailed": {k: v for k, v in documents("vllm.json")[0].items() if k not in ("input_lens", "ttfts")},
        "--output-details": {k: v for k, v in documents("sglang.jsonl")[0].items() if not isinstance(v, list)},
        "--export-level records": documents("aiperf/profile_export_aiperf.json")[0],
        "sample_size": report,
    }


def test_summaries_are_refused_with_the_flag_that_saves_requests():
    for number, (flag, document) in enumerate(summaries_only().items()):
        assert flag in run("import", write(f"all/{number}.json", document), status=2).stderr
    assert not Path("evalkit.db").exists()
    shutil.copy(PEERS / "vllm.json", "all")
    write("all/notes.json", {"who": "me"})
    done = run("import", "all")
    assert done.stdout == "Imported 2 runs: 1, 2.\n"
    assert all(word in done.stderr for word in (*summaries_only(), "notes.json"))


@pytest.mark.usefixtures("undrawn")
def test_a_folder_of_every_tool_is_imported_once_and_works_with_every_command():
    assert run("import", PEERS, "--name", "old").stdout.startswith("Imported 8 runs")
    assert run("import", PEERS).stdout == "Imported 0 runs. 8 had been imported before.\n"
    assert len(evalkit.show("old")) == 8
    ids = {json.loads(row["config"])["tool"]: row["id"] for row in query("select * from runs order by id desc")}
    for tool, run_id in ids.items():
        assert "None" not in run("show", run_id).stdout
        warning = "different tools" in run("compare", run_id, ids["aiperf"], status=1).stdout
        assert warning == (tool != "aiperf")
    run("report", "old")
    run("export", "old", "--output", "old.db")
    assert len(stored(db="old.db")) == len(stored())


def test_a_run_above_the_limit_for_a_row_is_read(monkeypatch):
    monkeypatch.setattr("evalkit.files.text.MAX_LINE", 1000)
    assert run("import", PEERS / "guidellm.json").stdout.startswith("Imported 2 runs")


def damaged(value, rng):
    if isinstance(value, dict | list) and value and rng.random() < 0.9:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if rng.random() < 0.15:
            del value[key]
        else:
            value[key] = damaged(value[key], rng)
        return value
    return rng.choice([None, -1, 0, 1e300, float("nan"), "x", [], {}, True, 10**30])


@pytest.mark.parametrize("name", ["vllm.json", "sglang.jsonl", "guidellm.json", "aiperf/profile_export.jsonl"])
def test_a_damaged_file_is_refused_by_name_or_gives_sound_rows(name):
    rng = random.Random(name)
    for number in range(25):
        values = documents(name)
        for _ in range(3):
            values = [damaged(value, rng) if rng.random() < 1 / len(values) else value for value in values]
        path = write(f"{number}.json", *values)
        try:
            import_files(Path(path), "evalkit.db", ImportSettings.build({"source": path}), Redactor(), print)
        except EvalkitError as error:
            assert path in str(error)  # noqa: PT017
    for row in stored("status = 'ok'") if Path("evalkit.db").exists() else ():
        assert 0 <= (row["ttft"] or 0) <= row["latency"] + 1e-3 < 1e9
