import csv
import json
from datetime import date, timedelta
from pathlib import Path

import pyarrow.parquet
import pytest

from tests.support.processes import gaps, query, run, stored
from tests.support.scripted import STOP, Reply, error, text

FORMULAS = ["=1+1", "+1", "-1", "@SUM(A1)", " \n=1", "\tx", "＝1"]


def read(name):
    if name.endswith("parquet"):
        return pyarrow.parquet.read_table(name).to_pylist()
    with open(name, newline="") as file:
        return list(csv.DictReader(file) if name.endswith("csv") else map(json.loads, file))


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet"])
def test_runs_and_requests(perf, serve, kind):
    replies = iter([error(500, "no"), *(Reply([text(formula), 0.01, text(";=2"), STOP]) for formula in FORMULAS)])
    failed, made = perf(serve(lambda _: next(replies)), parallel=[1, 1], number=[1, 7], name="=cmd()")
    run("export", "--output", f"runs.{kind}")
    run("export", 2, "latest", "--table", "requests", "--output", f"requests.{kind}")
    runs, requests, guard = read(f"runs.{kind}"), read(f"requests.{kind}")[:7], "'" if kind == "csv" else ""
    assert [row["name"] for row in runs] == [guard + "=cmd()"] * 2
    assert (runs[0]["ttft.p50"] or None) == failed.ttft
    assert float(runs[1]["ttft.p50"]) == made.ttft.p50
    assert [row["output"] for row in requests] == [f"{guard}{formula};=2" for formula in FORMULAS]
    exported = requests[0]["inter_token_latencies"]
    assert (json.loads(exported) if kind == "csv" else exported) == gaps(stored("run_id = 2")[0])
    assert len(read(f"requests.{kind}")) == 8
    if kind == "csv":
        assert '"\'=1+1;=2"' in Path("requests.csv").read_text()
        assert run("export").stdout == Path("runs.csv").read_text()


def test_what_cannot_be_written(perf, server):
    perf(server, number=1)
    assert "--format" in run("export", "--output", "runs.xlsx", status=2).stderr
    assert "overwrite a database" in run("report", "--output", "evalkit.db", status=2).stderr


def test_listing_and_deleting(perf, server):
    perf(server, number=1, name="nightly-a", model="Big-7B", tag={"gpu": "h100"})
    perf(server, number=1, name="nightly-b", parallel=[1, 2])

    def listed(*flags):
        return [int(line.split()[0]) for line in run("runs", *flags).stdout.splitlines()[1:]]

    today = date.fromtimestamp(query("select started_at from runs")[2]["started_at"])
    assert listed("--name", "nightly-*") == listed("--until", today) == [1, 2, 3]
    assert listed("--model", "big") == listed("--tag", "gpu=h100") == listed("--name", "nightly-a") == [1]
    assert listed("--since", today + timedelta(days=1)) == []
    assert "takes a date" in run("runs", "--since", "01/02/2026", status=2).stderr
    assert "is empty" in run("runs", "--model", "", "--delete", "--yes", status=2).stderr
    run("runs", "--delete", input="n\n")
    assert "--yes" in run("runs", "--delete", input="", status=2).stderr
    assert listed() == [1, 2, 3]
    run("runs", "--tag", "gpu=h100", "--delete", input="y\n")
    run("runs", 3, "--delete", "--yes")
    left = query("select run_id from requests union select run_id from run_metrics union select id from invocations")
    assert listed() == [2]
    assert left == [{"run_id": 2}]
