"""A database that a release wrote opens whole, and its runs can be compared and resumed."""

import json
import os
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import evalkit
from evalkit import EvalkitError
from evalkit.store import migrations
from evalkit.store.store import Store
from tests.support.charts import each_chart_once
from tests.support.processes import EVALKIT, ROOT, query, run
from tests.support.scripted import Reply, says
from tests.support.sources import write_rows
from tests.test_identities import QUESTIONS

FORMATS = sorted(ROOT.glob("tests/store/formats/*.db"))
each_format = pytest.mark.parametrize("fixture", FORMATS, ids=lambda path: path.name)


def change(script):
    with closing(sqlite3.connect("evalkit.db")) as connection:
        connection.executescript(script)


def contents(path):
    with closing(sqlite3.connect(path)) as db:
        tables = [name for (name,) in db.execute("select name from sqlite_master where type = 'table'")]
    return {table: query(f"select * from {table} order by rowid", path) for table in tables}


def within(old, new):
    """Whether all of `old` is in `new`, which may have more keys."""
    if isinstance(old, dict):
        return isinstance(new, dict) and all(key in new and within(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(within, old, new))
    return new == (pytest.approx(old, rel=1e-9) if isinstance(old, float) else old)


def without_rates(run):
    """Takes out of a released run's JSON what rests on its throughput, and returns that throughput."""
    for group in (*run["by_turn"], *run["by_model"], *run["by_label"], *run.get("by_class", {}).values()):
        del group["throughput"]
        group.pop("goodput", None)
    del run["steady_throughput"], run["goodput"]
    return run.pop("throughput")


def test_every_format_has_its_fixture():
    assert [int(path.stem) for path in FORMATS] == list(range(1, migrations.current_version() + 1))


@each_format
@pytest.mark.usefixtures("undrawn")
def test_a_released_database_opens_whole(fixture, perf, server, monkeypatch):
    each_chart_once(monkeypatch)
    before = contents(shutil.copy(fixture, "evalkit.db"))
    assert all(before.values())
    for name, shown in json.loads(fixture.with_suffix(".json").read_text()).items():
        for made in shown["runs"] if int(fixture.stem) < 3 else ():
            now = evalkit.show(made["id"])[0]
            # Their `throughput` had each run's start and end in it. The same is still there, by the counts.
            if overall := without_rates(made)["requests"]:
                assert now.requests.ok / now.duration == pytest.approx(overall)
        if int(fixture.stem) < 3:
            shown.pop("knees", None)  # they found one in runs that were too short to have a throughput
            for load in shown.get("under_load", {}).get("levels", ()):
                # Theirs was too narrow. This is Wilson's bound for none of six.
                load["accuracy"] |= {"low": pytest.approx(-0.3903, abs=1e-4), "high": pytest.approx(0.3903, abs=1e-4)}
        assert within(shown, evalkit.show(name).to_dict()), name
    run("report", "sweep", "eval", "imported")
    assert Path("evalkit.db").read_bytes() == fixture.read_bytes(), "reading must not migrate"
    Store("evalkit.db", create=True).close()
    for row in before["invocations"] if int(fixture.stem) < 3 else ():
        row["search"] = row["search"] and row["search"].replace(" (run 4)", "")  # which `best_run` holds
    assert within(before, contents("evalkit.db"))
    assert "0 of 12 scores changed" in run("eval", "--rescore", "eval").stderr
    assert perf(server, number=2)[0].id == len(before["runs"]) + 1

    def shape(path):
        tables = (
            'select m.name as t, c.name, c.type, c."notnull", c.pk from sqlite_master m, pragma_table_info(m.name) c'
        )
        # An older file keeps this column, so that nothing is lost. Nothing reads it.
        return sorted(str(column) for column in query(tables, path) if column["name"] != "former_workload_hash")

    perf(server, number=1, db="new.db")
    assert shape("evalkit.db") == shape("new.db"), "a change of the schema needs a migration"


def test_format_1_is_compared_in_a_read_only_folder_and_resumed_from_it(serve):
    folder = Path("released")
    folder.mkdir()
    for file in (FORMATS[0], ROOT / "tests/store/released/interrupted_eval.db"):
        Path(shutil.copy(file, folder)).chmod(0o444)
    folder.chmod(0o555)
    before = {file.name: file.read_bytes() for file in folder.iterdir()}

    def as_a_user(*words, status=0):
        if os.geteuid() != 0:
            return run(*words, status=status)
        # Root would write there anyway, so it gives that right up.
        return run("--bounding-set", "-dac_override", EVALKIT, *words, program="setpriv", status=status)

    assert as_a_user("compare", 6, 7, "--no-strict", "--db", "released/1.db").stdout.startswith("Pass")
    server = ("--url", serve(says("#### 0")).url, "--no-test-connection")
    for where in (("stopped", "--db", "released/interrupted_eval.db"), ("released/interrupted_eval.db:stopped",)):
        refusal = " ".join(as_a_user("eval", *server, "--resume", *where, status=2).stderr.split())
        assert re.search(r"`evalkit import \S*released/interrupted_eval.db`", refusal)
    write_rows(QUESTIONS)
    as_a_user("import", "released/interrupted_eval.db")
    run("eval", *server, "--resume", "stopped")
    assert [(made.status, made.accuracy.total) for made in evalkit.show("stopped")] == [("complete", 8)] * 2
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == before


@each_format
def test_a_released_run_is_compared_with_a_new_one(fixture, perf, serve):
    shutil.copy(fixture, "evalkit.db")
    server, usual = serve(says("a")), {"input_tokens": 8, "number": 4, "server_metrics": True}
    server.pages["/metrics"] = lambda: Reply([b"vllm:num_requests_running 1\n"], content_type="text/plain")
    (same,), (other,) = perf(server, **usual, output_tokens=3), perf(server, **usual, output_tokens=4)
    results = evalkit.open_results()
    alike, unlike = results.compare(1, same.id), results.compare(1, other.id)
    assert alike.levels
    assert "server_metrics" not in alike.settings
    assert "workloads differ" not in str(alike.to_dict())
    assert unlike.verdict != "pass"
    assert "workloads differ" in str(unlike.blockers)
    assert results.compare(6, 7).levels[0].accuracy


@each_format
def test_a_released_eval_is_resumed(fixture, serve):
    shutil.copy(fixture, "evalkit.db")
    change(
        "delete from scores where run_id = 7 and seq > 2; delete from requests where run_id = 7 and seq > 2;"
        "update runs set status = 'interrupted' where id = 7"
    )
    write_rows([{"question": f"{n} + 1?", "answer": n + 1, "subset": "ab"[n % 2]} for n in range(6)])
    kept = query("select * from scores where run_id = 7")
    server = serve(says("#### 2"))
    resumed = evalkit.evaluate(resume="eval", task="gsm8k", url=server.url, no_test_connection=True)
    assert [(made.id, made.accuracy.total, made.accuracy.correct) for made in resumed] == [(6, 6, 1), (7, 6, 1)]
    assert len(server.seen) == 6 - len(kept) > 0
    assert resumed[1].status == "complete"


def test_a_length_that_format_1_forced_is_not_taken_for_a_free_one(perf, serve):
    shutil.copy(FORMATS[0], "evalkit.db")
    change("update runs set api = 'local' where id = 5")
    read_as = evalkit.show(5)[0].workload_hash
    (free,) = perf(serve(says("a")), number=2)
    assert read_as == evalkit.show(5)[0].workload_hash == f"{free.workload_hash}-forced"
    comparison = evalkit.open_results().compare(5, free.id)
    assert comparison.verdict != "pass"
    assert "cannot be shown to be the same" in str(comparison.blockers)


def test_a_reply_that_format_1_may_have_masked_is_not_scored_again():
    def rescored(headers):
        shutil.copy(FORMATS[0], "evalkit.db")
        change("update requests set output = '#### ***' where run_id = 6 and status = 'ok'")
        change(f"update runs set config = json_set(config, '$.headers', json('{json.dumps(headers)}'))")
        return evalkit.evaluate(rescore=6)[0]

    assert rescored({}).accuracy.correct == 0
    with pytest.raises(EvalkitError, match="cannot be scored in a new way"):
        rescored({"X-Team": "***"})


@pytest.mark.parametrize("fixture", FORMATS[:2], ids=lambda path: path.name)
def test_a_released_search_names_no_stale_run_once_it_is_copied(fixture, perf, server):
    perf(server, number=1, repeat=5)
    run("import", f"{shutil.copy(fixture, 'old.db')}:search")
    search = evalkit.show("search").search
    assert search.best_run == 6
    assert "run 4" not in search.message
    assert "2 of 2 requests met" in search.message
