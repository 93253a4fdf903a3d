"""The table of capacities, in every output and in the commands that read stored runs."""

import json
import signal
import sqlite3
from contextlib import closing
from pathlib import Path
from threading import Event
from xml.etree import ElementTree

import pytest

import evalkit
from evalkit import EvalkitError
from tests.support.charts import each_chart_once, only_charts
from tests.support.processes import current_run, run, started
from tests.support.scripted import error, faithful, streaming
from tests.support.sources import write_rows

SEARCH = {"search": "parallel", "slo": "ttft<=550ms", "number": 4, "max_level": 2, "output_tokens": 4}


@pytest.fixture
def table(serve, perf):
    """Search on a server that takes only one prompt at a time from `slow_from` tokens up."""

    def make(slow_from=40, **options):
        def answer(seen):
            is_slow = len(seen.prompt.split()) >= slow_from and current_run()["concurrency"] > 1
            return streaming(0.6 if is_slow else 0.01)(seen)

        return perf(serve(answer), **SEARCH | {"input_tokens": [20, 40]} | options)

    return make


@pytest.fixture
def few_charts(undrawn, monkeypatch):
    """Build the charts of the whole table, and none of a single run."""
    only_charts(monkeypatch, "sweep", "pareto")


def shown(*words):
    return json.loads(run("show", *words, "--json", "-").stdout)


def answers(document):
    return [(row["input_tokens"], row["best"], row["best_run"]) for row in document["searches"]]


def test_every_output_has_the_table(table, undrawn, monkeypatch):
    each_chart_once(monkeypatch)
    result = table(gpu_hour_cost=2)
    assert answers(result.to_dict()) == [(20, 2, 2), (40, 1, 3)]
    assert (result.verdict, result.search) == ("pass", None)
    assert shown() == json.loads(json.dumps(result.to_dict()))

    text = run("show", "--markdown", "--junit", "out.xml", "--expected-rate", 5).stdout
    assert "| 20 | 4 | 2 |" in text
    assert "| 40 | 4 | 1 |" in text
    assert "--search rate" in text
    assert "--input-tokens 20 40" in text
    tests = ElementTree.parse("out.xml").iter("testcase")
    assert [test.get("classname") for test in tests] == ["20 tokens in and 4 out", "40 tokens in and 4 out"]

    (chart,) = result.presentation().charts
    assert [[made.id for made in curve.runs] for curve in chart.subject] == [[1, 2], [3, 4]]
    run("report")
    assert "Each of the 2 pairs of lengths" in Path("report.html").read_text()


def test_a_server_that_refuses_every_length_fails_in_every_output(serve, perf, undrawn):
    result = perf(serve(lambda _: error(400, "too long")), **SEARCH, input_tokens=[20, 40], gpus=2)
    assert answers(result.to_dict()) == [(20, None, None), (40, None, None)]
    assert result.verdict == "fail"
    assert "too long" in run("show").stdout
    run("report")


def test_answers_follow_their_runs_to_another_database(table, server, perf):
    perf(server, number=1, parallel=[1, 1, 1], db="other.db")
    table(name="table")
    run("export", "table", "--output", "table.db")
    run("import", "table.db", "--db", "other.db")
    copy = shown("table", "--db", "other.db")
    lengths = {made["id"]: made["input_tokens"] for made in copy["runs"]}
    assert copy["verdict"] == "pass"
    assert answers(copy) == [(20, 2, 5), (40, 1, 6)]
    assert [[lengths[run_id] for run_id in row["runs"]] for row in copy["searches"]] == [[20, 20], [40, 40]]


@pytest.mark.parametrize("deleted", [[3], [4], [3, 4]])
def test_a_search_that_lost_a_run_has_no_answer(table, few_charts, deleted):
    table()
    run("runs", *deleted, "--delete", "--yes")
    assert answers(document := shown()) == [(20, 2, 2), (40, None, None)]
    assert document["verdict"] == "inconclusive"
    assert "some of its runs are gone" in " ".join(run("show").stdout.split())
    run("report")


def test_ctrl_c_keeps_the_finished_searches(serve):
    reached, released = Event(), Event()

    def answer(seen):
        if len(seen.prompt.split()) == 40 and current_run()["concurrency"] == 2:
            reached.set()
            released.wait(60)
        return faithful(seen)

    words = ["--url", serve(answer).url, "--no-test-connection", "--input-tokens", 20, 40, 60, "--json", "out.json"]
    words += ["--search", "parallel", "--slo", "ttft<=30s", "--number", 4, "--max-level", 2, "--output-tokens", 4]
    with started("perf", *words) as process:
        assert reached.wait(60)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    released.set()
    for document in (json.loads(Path("out.json").read_text()), shown()):
        assert answers(document) == [(20, 2, 2), (40, None, None), (60, None, None)]
        assert document["verdict"] == "inconclusive"


def test_stored_tables_are_read_length_by_length(table, few_charts):
    table(name="nightly")
    table(name="nightly", slow_from=20)
    results = evalkit.Results()
    comparison = results.compare("nightly~1", "nightly")
    assert comparison.verdict != "pass"
    assert [text for text in comparison.blockers if text.startswith("At ")] == [
        "At 20 tokens in and 4 out, the highest load that passes went from 2 to 1."
    ]
    assert [(level.baseline_runs, level.candidate_runs) for level in comparison.levels] == [
        ([run_id], [run_id + 4]) for run_id in (1, 2, 3, 4)
    ]
    series = results.history("nightly").series
    assert [[point.runs for point in one.points] for one in series] == [[[at], [at + 4]] for at in (1, 2, 3, 4)]

    explained = " ".join(run("explain").stdout.split())
    assert "Run 6 (nightly): concurrency 2 at 20 tokens in and 4 out" in explained
    assert "Run 8 (nightly): concurrency 2 at 40 tokens in and 4 out" in explained

    assert "not ranked or compared" in " ".join(run("report", "nightly~1", "nightly").stderr.split())
    assert "By goodput" not in Path("report.html").read_text()


def test_a_dry_run_names_each_pair_of_lengths(table):
    assert [step["lengths"] for step in table(dry_run=True).plan["steps"]] == [
        "20 tokens in and 4 out",
        "40 tokens in and 4 out",
    ]


def two_lengths():
    return write_rows({"prompt": f"{at:02}".ljust(size, "x")} for size in (20, 40) for at in range(20))


def test_lengths_that_filter_a_file_label_the_table(server, perf):
    result = perf(server, **SEARCH | {"slo": "ttft<=30s"}, dataset_path=two_lengths(), input_tokens=[20, 40])
    assert answers(result.to_dict()) == [(20, 2, 2), (40, 2, 4)]


def test_lengths_that_filter_a_file_are_compared_each_with_its_own(server, perf):
    for _ in range(2):
        perf(server, dataset_path=two_lengths(), input_tokens=[20, 40], number=4, name="file")
    results = evalkit.Results()
    levels = results.compare("file~1", "file").levels
    assert [(level.baseline_runs, level.candidate_runs) for level in levels] == [([1], [3]), ([2], [4])]
    assert len(results.history("file").series) == 2

    with closing(sqlite3.connect("evalkit.db")) as database, database:
        database.execute("update runs set input_tokens = null")  # as 0.2 stored them
    for words in (["compare", "file~1", "file"], ["history", "file"]):
        assert "cannot be matched" in " ".join(run(*words, status=2).stderr.split())


def test_lengths_that_would_mislabel_a_row_are_refused(server, perf):
    with pytest.raises(EvalkitError, match="only once"):
        perf(server, **SEARCH, input_tokens=[20, 20])
    with pytest.raises(EvalkitError, match="one value for each length"):
        perf(server, sweep=True, input_tokens=[20, 40])
    trace = write_rows({"timestamp": at, "input_tokens": 9, "output_tokens": 3} for at in range(3))
    with pytest.raises(EvalkitError, match="A trace has its own lengths"):
        perf(server, search="speed", slo="ttft<=1s", dataset_path=trace, output_tokens=[4, 8])
    assert not server.seen
