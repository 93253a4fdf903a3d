"""Runs that travel between files, and the words that name them."""

import json
import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest

import evalkit
from evalkit import EvalkitError, postgres_url
from evalkit.cli import main
from tests.support.charts import each_chart_once
from tests.support.processes import ROOT, query, run
from tests.support.scripted import error, says, streaming, whole
from tests.support.sources import write_rows


def ids(word, db=None):
    return [made.id for made in evalkit.show(word, db=db)]


def test_the_words_for_runs(server, perf):
    for name, commit in [("n", "a"), ("other", "a"), ("n", "b"), ("n", "c=d")]:
        perf(server, name=name, tag={"commit": commit}, number=1, repeat=1 + (commit == "b"))
    words = {"n": [5], "n~0": [5], "n~1": [3, 4], "n~2": [1], "n~1..9": [1, 3, 4], "latest~2": [2]}
    words |= {"tag:commit=a": [2], "tag:commit=a~1": [1], "tag:commit=c=d": [5], "evalkit.db:n~1": [3, 4]}
    assert {word: ids(word) for word in words} == words
    for word, message in [("n~3", "only 3 commands"), ("tag:commit", "KEY=VALUE"), ("gone.db", "no run or file")]:
        with pytest.raises(EvalkitError, match=message):
            ids(word)
    assert "commit=c=d" in run("runs").stdout
    for name in ("n~1", "tag:commit=a", "evalkit.db"):
        (made,) = perf(server, name=name, number=1)
        perf(server, number=1)
        assert ids(name) == [made.id]
    run("runs", "n", "--delete", "--yes")
    assert ids("n") == [3, 4]


def test_an_exported_file_is_whole_and_is_imported_once(server, perf):
    perf(server, number=30)
    found = perf(server, name="cap", search="parallel", slo="latency<=9s", max_level=2, number=4)
    run("export", "cap", "--output", "out/cap.db")
    assert [path.name for path in Path("out").iterdir()] == ["cap.db"]
    assert evalkit.show("out/cap.db", db="none.db").to_dict() == found.to_dict()
    perf(server, number=1, repeat=4, db="team.db")
    assert "Imported 2 runs: 5, 6." in run("import", "out/cap.db", "--db", "team.db").stdout
    assert "Imported 0 runs. 2 had been" in run("import", "evalkit.db:cap", "--db", "team.db").stdout
    moved = evalkit.show("cap", db="team.db")
    assert moved.search.best_run == 6
    assert moved.search.message == found.search.message
    assert ids("latest", "team.db") == [1, 2, 3, 4]
    assert query("select distinct run_id from run_metrics where run_id > 4", "team.db") == [
        {"run_id": 5},
        {"run_id": 6},
    ]


@pytest.mark.usefixtures("undrawn")
def test_runs_of_two_machines_are_compared_although_their_ids_are_equal(serve, perf, monkeypatch):
    each_chart_once(monkeypatch)
    for db, wait in (("one.db", 0.01), ("two.db", 0.1)):
        perf(serve(streaming(wait)), name="ci", number=20, parallel=4, db=db)
    found = json.loads(run("compare", "one.db", "two.db:ci", "--strict", "--json", "-", status=1).stdout)
    assert (found["verdict"], found["blockers"], found["candidate"]) == ("fail", [], "two.db:ci")
    run("report", "one.db", "two.db")
    assert len(run("export", "one.db", "two.db").stdout.splitlines()) == 3
    assert not Path("evalkit.db").exists()
    run("export", "one.db", "--output", "copy.db")
    assert "on both sides" in run("compare", "one.db", "copy.db", "--fail-on-regression", status=2).stderr


def test_a_run_that_was_scored_again_replaces_its_copy(serve):
    rows = write_rows([{"question": "Q", "answer": "Paris"}])
    evalkit.evaluate(url=serve(says("It is in Paris, I think")).url, task="qa", dataset_path=rows, name="e")
    run("export", "--output", "copy.db")
    assert evalkit.show("copy.db")[0].accuracy.score == 0
    run("eval", "--rescore", "e", "--match", "contains")
    assert "Brought up to date: run 1" in run("export", "--output", "copy.db").stderr
    assert [made.accuracy.score for made in evalkit.show("copy.db")] == [1]


@pytest.fixture
def copied_eval(serve):
    """Store an eval in evalkit.db and in copy.db, and return a function that has a judge grade it in one of them."""
    rows = write_rows([{"question": f"Q{n}", "answer": "Paris"} for n in range(3)])
    evalkit.evaluate(url=serve(says("It is in Paris, I think")).url, task="qa", dataset_path=rows, name="e")
    assert main(["export", "--output", "copy.db"]) == 0
    return lambda db, model: evalkit.evaluate(
        rescore="e", db=db, judge_url=serve(says(f"Says {model}.\nVERDICT: PASS")).url, judge_model=model
    )


def judges_in(db):
    return {row["judge"] and row["judge"].split()[0] for row in query("select judge from scores", db)}


@pytest.mark.parametrize("has_revisions", [True, False])
@pytest.mark.parametrize("order", [1, -1])
def test_a_run_that_changed_on_both_sides_is_refused(copied_eval, order, has_revisions, capsys):
    for change in [lambda: copied_eval("copy.db", "theirs"), lambda: evalkit.evaluate(rescore="e", match="contains")][
        ::order
    ]:
        change()
    for db in () if has_revisions else ("evalkit.db", "copy.db"):
        with closing(sqlite3.connect(db)) as connection, connection:
            connection.execute("update runs set revisions = null")
    assert main(["import", "evalkit.db", "--db", "copy.db"]) == main(["import", "copy.db"]) == 2
    assert (judges_in("copy.db"), judges_in("evalkit.db")) == ({"theirs"}, {None})
    cure = capsys.readouterr().err.rpartition("`evalkit ")[2].partition("`")[0]
    assert main([*cure.split(), "--yes"]) == main(["import", "copy.db"]) == 0
    assert judges_in("evalkit.db") == {"theirs"}


def test_a_run_that_changed_on_one_side_at_a_time_travels_both_ways(copied_eval):
    for db, other, model in [("copy.db", "evalkit.db", "first"), ("evalkit.db", "copy.db", "second")]:
        copied_eval(db, "passing")
        copied_eval(db, model)
        assert main(["import", other, "--db", db]) == main(["import", db, "--db", other]) == 0
        assert judges_in(db) == judges_in(other) == {model}


def test_a_tuning_that_was_resumed_on_both_sides_is_refused(monkeypatch, capsys):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    options = {"command": [sys.executable, "-m", "tests.support.tunable", "{port}", "A"], "parallel": 1, "number": 2}
    evalkit.tune(**options, grid={"gpus": [1]})
    assert main(["export", "--output", "copy.db"]) == 0
    for db, gpus in (("evalkit.db", 4), ("copy.db", 8)):
        evalkit.tune(**options, grid={"gpus": [1, gpus]}, db=db, resume=True)
    assert main(["import", "copy.db"]) == 2
    assert "changed on both sides" in capsys.readouterr().err
    assert [entry.gpus for entry in evalkit.show().tune.ranking] == [1, 4]


def test_a_whole_file_travels_with_its_failed_attempts(server, serve, perf, capsys):
    for name in ("base", "nightly"):
        perf(server, name=name, number=2)
    with pytest.raises(EvalkitError, match="probe"):
        evalkit.perf(url=serve(error(404, "no")).url, name="nightly")
    assert main(["export", "nightly", "--output", "copy.db"]) == 2
    for _ in range(2):
        assert (
            main(["export", "evalkit.db", "--output", "copy.db"]) == main(["import", "copy.db", "--db", "team.db"]) == 0
        )
    assert len(query("select id from invocations", "team.db")) == 3
    capsys.readouterr()
    assert main(["compare", "team.db:base", "team.db:nightly"]) == 1
    assert "made none" in " ".join(capsys.readouterr().out.split())


def test_a_fault_names_the_database_that_has_it(server, perf, capsys):
    perf(server, number=1)
    perf(server, number=1, db="full.db")
    with closing(sqlite3.connect("full.db")) as connection, connection:
        connection.execute("create trigger no before insert on requests begin select raise(abort, 'no room'); end")
    assert main(["export", "--output", "full.db"]) == 2
    assert "The database full.db cannot be used: no room" in capsys.readouterr().err


def test_format_1_is_read_without_being_changed():
    fixture = ROOT / "tests/store/formats/1.db"
    shutil.copy(fixture, "old")
    run("import", "old")
    assert Path("old").read_bytes() == fixture.read_bytes()
    assert evalkit.show("sweep").to_dict() == evalkit.show("sweep", db="old").to_dict()


def test_nothing_is_overwritten(server, perf):
    perf(server, number=1)
    Path("notes.db").write_text("my notes " * 20)
    run("export", "--output", "notes.db", status=2)
    assert Path("notes.db").read_text() == "my notes " * 20
    assert "already" in run("export", "--output", "evalkit.db", status=2).stderr


@pytest.mark.parametrize(("page", "field"), [("/version", "version"), ("/props", "build_info"), ("/none", "version")])
def test_a_run_records_the_servers_version(server, page, field):
    server.pages[page] = lambda: whole({field: "1.2.3"})
    (made,) = evalkit.perf(url=f"{server.url}/v1", number=1, quiet=True)
    assert made.versions.get("server") == (None if page == "/none" else "1.2.3")
    assert made.versions["evalkit"] == evalkit.__version__
    assert made.machine["cpus"] > 0


@pytest.mark.parametrize(
    "location",
    ["host=h password=s3cr3t", "postgresql:/u:s3cr3t@h/a.db", " postgresql://u:s3cr3t@h/d", "jdbc:postgresql://h"],
)
def test_a_garbled_connection_string_is_not_taken_for_a_file(server, perf, location):
    perf(server, number=1)
    for words in (["runs", "--db"], ["export", "--output"], ["perf", "--url", server.url, "--db"]):
        assert "s3cr3t" not in run(*words, location, status=2).stderr
    assert not list(Path().rglob("*s3cr3t*"))


@pytest.mark.parametrize(
    ("url", "public", "password"),
    [
        ("postgresql://u:12/a=b@h:5/d", "u@h:5/d", "12/a=b"),
        ("postgres://h:5/d?user=a@b&password=x&y&sslmode=require", "h:5/d?user=a@b&sslmode=require", "x&y"),
        ("postgresql+psycopg://u:p%40@h/d", "u@h/d", "p@"),
    ],
)
def test_a_password_is_taken_out_of_its_url(url, public, password):
    assert postgres_url.split(url) == (f"postgresql://{public}", {"password": password})
