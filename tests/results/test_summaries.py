"""Summaries are stored by writers, and never outlive what they were computed from."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import evalkit
from evalkit.analysis import summary
from evalkit.cli import main
from evalkit.results.summaries import analysis_version
from tests.support.processes import query
from tests.support.scripted import says
from tests.support.sources import write_rows


def change(statement):
    with closing(sqlite3.connect("evalkit.db")) as connection:
        connection.executescript(statement)


@pytest.fixture
def computed(monkeypatch):
    """The ids of the runs whose summaries were computed."""
    ids, summarize = [], summary.summarize
    monkeypatch.setattr(summary, "summarize", lambda run, *rest: ids.append(run.id) or summarize(run, *rest))
    return ids


def test_reading_recomputes_only_a_stale_summary_and_stores_nothing(perf, server, computed):
    runs = perf(server, number=3, repeat=3, slo="ttft.p99<=60s")
    computed.clear()
    for command in ("runs", "show", "export", "compare 1 2 --no-strict"):
        assert main(command.split()) == 0
    assert evalkit.show() == runs
    assert computed == []

    change("update runs set summary = '{}', summary_version = 'older' where id = 2")
    before = Path("evalkit.db").read_bytes()
    assert evalkit.show() == runs
    assert computed == [2]
    assert Path("evalkit.db").read_bytes() == before

    perf(server, number=1)
    assert len(query("select distinct summary_version from runs")) == 1


def test_a_rescore_and_changes_by_sql_show(serve):
    rows = write_rows([{"question": "Q", "answer": "Paris"}])
    evalkit.evaluate(url=serve(says("It is Paris")).url, task="qa", dataset_path=rows)
    assert evalkit.show()[0].accuracy.score == 0
    evalkit.evaluate(rescore=1, match="contains")
    change("update runs set name = 'renamed'")
    assert evalkit.show()[0].accuracy.score == 1
    assert evalkit.show()[0].name == "renamed"
    evalkit.evaluate(rescore=1)
    change("update requests set ttft = 7")
    assert evalkit.show()[0].ttft.max == 7
    assert query("select * from run_metrics") == []


def test_a_correction_to_what_counts_as_a_surge_makes_summaries_stale(monkeypatch):
    before, read = analysis_version(), Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read(path) + b"#" * path.match("load/stages.py"))
    assert analysis_version.__wrapped__() != before
