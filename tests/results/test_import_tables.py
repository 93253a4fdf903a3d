import csv
import json
import random
from datetime import UTC, datetime, timedelta, timezone
from pathlib import Path

import openpyxl
import pytest
from pytest import approx  # noqa: PT013

import evalkit
from tests.support.processes import gaps, query, run, stored

START = 1_790_000_000
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def write(name, rows, separator=","):
    def cells(row):
        return [json.dumps(cell) if isinstance(cell, list) else cell for cell in row.values()]

    if name.endswith(".xlsx"):
        book = openpyxl.Workbook()
        for line in [list(rows[0]), *map(cells, rows)]:
            book.active.append(line)
        book.save(name)
    elif name.endswith(".csv"):
        with open(name, "w", newline="") as file:
            csv.writer(file, delimiter=separator).writerows([list(rows[0]), *map(cells, rows)])
    else:
        Path(name).write_text(json.dumps(rows) if name.endswith(".json") else "\n".join(map(json.dumps, rows)))
    return name


def request(**changes):
    return {"start_time": START + 0.5, "ttft": 0.25, "latency": 1.0, "completion_tokens": 4} | changes


def test_what_follows_from_a_row_is_derived_and_the_rest_stays_null():
    later = request(start_time=START + 3, inter_token_latencies=[0.25, 0.5], send_delay=1, queue_time=0.125, pod="a")
    assert "not imported: pod" in run("import", write("log.jsonl", [later, request()])).stderr
    names = ("seq", "due_time", "end_time", "tpot", "mean_itl", "max_itl", "output_events", "queue_time", "send_delay")
    assert [[row[name] for name in names] for row in stored()] == [
        [0, START + 0.5, START + 1.5, 0.25, None, None, None, None, None],
        [1, START + 2, START + 4, 0.25, 0.375, 0.5, 3, 0.125, 1],
    ]
    assert stored()[0]["inter_token_latencies"] is None
    assert evalkit.show()[0].started_at == START + 0.5


@pytest.mark.parametrize("seed", range(12))
def test_the_same_requests_are_the_same_run_however_they_are_written(seed):
    rng, truth = random.Random(seed), []
    for start in sorted(rng.sample(range(10**5), 20)):
        waits = [rng.randint(1, 300) for _ in range(rng.randint(2, 9))]  # in ms
        truth.append((START + start / 1e3, waits, rng.randint(1, 5000)))
    zone = timezone(timedelta(hours=rng.randint(-11, 11)))
    stamps = [
        lambda at: round(at * 1e3),
        lambda at: round(at * 1e3) * 10**6,
        lambda at: datetime.fromtimestamp(at, zone).isoformat(),
        lambda at: f"{datetime.fromtimestamp(at, UTC):%Y-%m-%d %H:%M:%S.%f}",
    ]

    def table(stamp, size, first_gap):
        return [
            {"start_time": stamp(start), "ttft": waits[0] / size, "latency": sum(waits) / size, "prompt_tokens": tokens}
            | {"completion_tokens": len(waits), "inter_token_latencies": [wait / size for wait in waits[first_gap:]]}
            for start, waits, tokens in rng.sample(truth, len(truth))
        ]

    unit, size = rng.choice([("s", 1e3), ("ms", 1), ("us", 1e-3)])
    name = ("a.csv", "a.xlsx", "a.json")[seed % 3]
    run(
        "import", write(name, table(stamps[seed % 4], size, rng.randint(0, 1)), rng.choice(",;\t")), "--time-unit", unit
    )
    for row, (start, waits, tokens) in zip(stored(), truth, strict=True):
        assert (row["start_time"], row["prompt_tokens"]) == (approx(start, abs=1e-6), tokens)
        assert [row["ttft"], *gaps(row)] == approx([wait / 1e3 for wait in waits])
        assert row["tpot"] == approx(row["mean_itl"])
    assert "1 had been imported" in run("import", write("plain.jsonl", table(float, 1e3, 1))).stdout


@pytest.mark.parametrize("name", ["requests.csv", "requests.jsonl", "requests.parquet"])
def test_an_export_of_requests_comes_back_as_it_was(server, perf, name):
    perf(server, parallel=[1, 2], number=6)
    run("export", "latest", "--table", "requests", "--output", name)
    assert run("import", name, "--db", "again.db").stderr == ""
    for ours, again in zip(evalkit.show(), evalkit.show(db="again.db"), strict=True):
        for metric in ("ttft", "itl", "tpot", "latency", "send_delay", "requests", "warmup_requests", "duration"):
            assert getattr(again, metric) == getattr(ours, metric)

    def contents(rows):
        rows.sort(key=lambda row: row["start_time"])
        return [{key: v.strip() if isinstance(v, str) else v for key, v in row.items()} | {"seq": 0} for row in rows]

    assert contents(stored(db="again.db")) == contents(stored())


def test_a_gateways_log_has_its_failures_and_none_of_its_keys():
    Path("log.csv").write_text(
        "Start Time;end_time;ttft;status;replica;model;completion_tokens;error;api_key\n"
        "2026-02-03T09:00:00.5Z;2026-02-03T09:00:02Z;0,5;200;pod-b;m;1.001;;key-CANARY\n"
        "2026-02-03T09:00:01Z;2026-02-03T09:00:02Z;0;success;pod-a;m;5;;key-CANARY\n"
        "2026-02-03T09:00:02Z;2026-02-03T09:00:03Z;NaN;401;pod-b;m;;key-CANARY is wrong;key-CANARY\n"
        "2026-02-03T09:00:03Z;;;;;m;;https://u:CANARY@h/v1?k=CANARY Bearer CANARY123 sk-CANARYCANARYCANARY;\n"
    )
    run("import", "log.csv")
    names = ("status", "http_status", "ttft", "latency", "tpot", "replica", "error")
    assert [[row[name] for name in names] for row in stored()] == [
        ["ok", 200, 0.5, 1.5, 0.001, 0, None],
        ["ok", None, None, 1, None, 1, None],
        ["failed", 401, None, None, None, 0, "*** is wrong"],
        ["failed", None, None, None, None, None, "https://***@h/v1?k=*** Bearer *** ***"],
    ]
    assert evalkit.show()[0].model == "m"
    assert b"CANARY" not in Path("evalkit.db").read_bytes()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"latency": -1}, "'latency' is -1, which is negative"),
        ({"latency": float("nan")}, "it has no 'latency'"),
        ({"latency": float("inf")}, "'latency', inf, is not a plain number"),
        ({"latency": "1,250"}, "decimal comma or thousands"),
        ({"ttft": 250}, "'ttft', 250 s, is longer than its 'latency'"),
        ({"ttft": START + 0.75}, "out of range"),
        ({"latency": 1000, "end_time": START + 1.5}, "--time-unit ms"),
        ({"inter_token_latencies": [250, 500]}, "gaps add up to 750 s"),
        ({"inter_token_latencies": [0.1, -0.1]}, "gaps is negative"),
        ({"inter_token_latencies": [0.1, float("nan")]}, "is no number"),
        ({"inter_token_latencies": "0.1 0.2"}, "is not a list such as"),
        ({"start_time": "02/03/2026 09:00"}, "nor a date such as"),
        ({"start_time": 3.5}, "unlike the first row's"),
        ({"start_time": None}, "no 'start_time'"),
        ({"completion_tokens": 2.5}, "is not a count"),
        ({"status": "fine"}, "'status', fine, is not ok"),
    ],
)
def test_a_bad_row_is_named_with_its_cause(changes, message):
    error = run("import", write("log.jsonl", [request(), request(**changes)]), status=2).stderr
    assert all(part in " ".join(error.split()) for part in ("log.jsonl, line 2", message, "--skip-bad-rows"))
    assert not Path("evalkit.db").exists()
    assert "Skipped 1 bad row of 2" in run("import", "log.jsonl", "--skip-bad-rows").stderr


def test_a_doubtful_unit_must_be_named():
    write("ms.csv", [request(start_time=START + at, ttft=250, latency=1000) for at in range(3)])
    assert "--time-unit ms" in run("import", "ms.csv", status=2).stderr
    assert "whole seconds" in run("import", "ms.csv", "--time-unit", "ms").stderr
    assert {row["latency"] for row in stored()} == {1}
    run("import", write("overloaded.csv", [request(ttft=200, latency=260, completion_tokens=500)]))
    write("days.csv", [request(start_time=46000.5 + at / 86400) for at in range(3)])
    assert "spreadsheet's dates" in run("import", "days.csv", status=2).stderr


def test_a_table_of_summaries_is_refused():
    error = run("import", write("s.csv", [{"load": 1, "mean_ttft": 2}]), status=2).stderr
    assert all(part in error for part in ("'latency' is missing", "mean_ttft", "--save-detailed"))


@pytest.mark.usefixtures("undrawn")
@pytest.mark.parametrize("columns", [("latency",), ("start_time", "latency"), ("ttft", "inter_token_latencies")])
def test_the_barest_tables_work_with_every_command(columns):
    rows = [
        request(start_time=at / 2, latency=1 + at / 100, inter_token_latencies=[0.75 + at / 100]) for at in range(30)
    ]
    run("import", write("bare.csv", [{name: row[name] for name in columns} for row in rows]))
    (made,) = evalkit.show()
    assert (made.latency.mean, made.tokens_per_chunk, made.throughput.output_tokens) == (approx(1.145), None, None)
    assert not {"nan", "None"} & set(run("show").stdout.split())
    run("compare", 1, 1, status=1)
    run("report", 1)
    assert len(query("select * from runs")) == 1
