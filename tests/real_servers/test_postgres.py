"""A team's database, on a real PostgreSQL."""

import json
import os
import re
import shlex
import shutil
import signal
import uuid
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import quote

import kubernetes_validate
import psycopg
import pytest
from ruamel.yaml import YAML

import evalkit
from evalkit.store.store import Store
from tests.support import real_servers
from tests.support.processes import ROOT, query, run, started, wait_for
from tests.support.scripted import Reply, faithful, says, text
from tests.support.sources import write_rows
from tests.support.viewing import crawl, viewer, words_of

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("postgres")]
PASSWORD = "s3cr@t/pa:ss#w0rd"
TABLES = ("invocations", "requests", "scores", "stalls", "server_samples")


@pytest.fixture(scope="module")
def port():
    with real_servers.postgres(PASSWORD) as number:
        yield number


@pytest.fixture
def team(port):
    """The URL of a new database."""
    name, server = f"d{uuid.uuid4().hex}", f"postgresql://team:{quote(PASSWORD, safe='')}@127.0.0.1:{port}"
    with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    return f"{server}/{name}"


def ask(url, sql):
    with psycopg.connect(url) as connection:
        return connection.execute(sql).fetchall()


def shown(db, names):
    return [json.dumps(evalkit.show(name, db=db).to_dict()) for name in names]


@pytest.mark.parametrize("number", [1, 2])
def test_a_released_database_goes_there_and_back(team, number):
    fixture = ROOT / f"tests/store/formats/{number}.db"
    shutil.copy(fixture, "old.db")
    names = list(json.loads(fixture.with_suffix(".json").read_text()))
    run("import", "old.db", "--db", team)
    run("export", "latest~0..99", "--db", team, "--output", "back.db")
    assert shown("old.db", names) == shown(team, names) == shown("back.db", names)
    assert Path("old.db").read_bytes() == fixture.read_bytes()
    for table in TABLES:
        before, after = (query(f"select * from {table} order by 1, 2, 3", db) for db in ("old.db", "back.db"))
        assert len(before) == len(after)
        for old, new in zip(before, after, strict=True):
            if old.get("search"):
                old["search"] = old["search"].replace(" (run 4)", "")  # which `best_run` holds
            assert all(new[name] == value or json.loads(new[name]) == json.loads(value) for name, value in old.items())
    assert "Imported 0 runs" in run("import", "back.db", "--db", team).stdout


def test_format_2_is_read_there_without_being_changed(team):
    fixture = ROOT / "tests/store/formats/2.db"
    shutil.copy(fixture, "old.db")
    run("import", "old.db", "--db", team)
    with psycopg.connect(team) as connection:
        for table in ("runs", *TABLES):
            released = {column["name"] for column in query(f"pragma table_info({table})", "old.db")}
            for name in {column.name for column in connection.execute(f"SELECT * FROM {table}").description} - released:
                connection.execute(f"ALTER TABLE {table} DROP COLUMN {name}")
        connection.execute("DROP TABLE images")
        connection.execute("ALTER TABLE runs ADD COLUMN former_workload_hash TEXT")
        connection.execute("UPDATE invocations SET search = replace(search::text, ': 2 of', ' (run 4): 2 of')::json")
        connection.execute("UPDATE evalkit_format SET version = 2")
    names = list(json.loads(fixture.with_suffix(".json").read_text()))
    expected = shown("old.db", names)
    assert shown(team, names) == expected
    run("export", "eval", "--db", team, "--output", "back.db")
    assert ask(team, "SELECT version FROM evalkit_format") == [(2,)]
    Store(team, create=True).add_invocation({})
    assert ask(team, "SELECT version FROM evalkit_format") == [(3,)]
    assert shown(team, names) == expected


@pytest.mark.usefixtures("undrawn")
def test_every_reader_works_on_it(team, serve, perf):
    server = serve(says("nul \0 and \ufdd00 and ü"))
    for _ in range(2):
        perf(server, name="night", number=12, tag={"a": "\0"})
        run("export", "night", "--output", team)
    evalkit.evaluate(url=server.url, task="qa", dataset_path=write_rows([{"question": "Q", "answer": "A"}]))
    run("import", "evalkit.db", "--db", team)
    for words in (
        ["runs"],
        ["show", "--wrong"],
        ["compare", "night~1", "night", "--threshold", "9000%", "--no-strict"],
        ["history", "night"],
        ["export", 1],
    ):
        assert run(*words, "--db", team).stdout == run(*words).stdout
    run("report", "night", "--db", team)
    results = evalkit.open_results(team)
    assert set(results.requests("night").output) == {"nul \0 and \ufdd00 and ü"}
    assert "s3cr" not in repr(results)
    (panel,) = re.findall(r"```sql\n(.*?)```", (ROOT / "docs/gates.md").read_text(), re.DOTALL)
    rows = ask(team, panel.replace("$__timeFilter(to_timestamp(started_at))", "true").replace("'nightly'", "'night'"))
    assert [row[-1] for row in rows] == [pytest.approx(results.show(n)[0].ttft.p50 * 1e3) for n in (1, 2)]
    run("runs", 1, "--delete", "--yes", "--db", team)
    assert ask(team, "select distinct run_id from requests order by 1") == [(2,), (3,)]


def test_four_imports_at_once_with_one_killed_leave_whole_runs(team, server, perf):
    for name in "abc":
        perf(server, name=name, number=30, parallel=[1, 2], output_tokens=2, db=f"{name}.db")
    perf(server, number=1)
    run("export", "--output", team)
    blocked = "select count(*) from pg_locks where not granted"
    with ExitStack() as stack, psycopg.connect(team) as holder:
        holder.execute("LOCK TABLE requests IN SHARE MODE")  # so that the first is killed in its transaction
        doomed = stack.enter_context(started("import", "a.db", "--db", team))
        wait_for(lambda: ask(team, blocked) == [(1,)])
        others = [stack.enter_context(started("import", f"{name}.db", "--db", team)) for name in "bcc"]
        wait_for(lambda: ask(team, blocked) == [(4,)])
        doomed.send_signal(signal.SIGKILL)
        holder.commit()
        assert [process.wait(120) for process in others] == [0, 0, 0]
    counts = (
        "select name, count(distinct id), count(*) from runs left join requests on id = run_id group by 1 order by 1"
    )
    assert ask(team, counts) == [("b", 2, 60), ("c", 2, 60), (None, 1, 1)]
    run("import", "a.db", "--db", team)
    assert ask(team, counts)[0] == ("a", 2, 60)


def test_the_password_is_never_shown_or_stored(team, port, server, perf, monkeypatch, closed_port):
    perf(server, number=1)
    unescaped = team.replace(quote(PASSWORD, safe=""), PASSWORD)
    told = [run("export", "--output", unescaped), run("runs", "--db", unescaped)]
    wrong = [team.replace("s3cr", "s3cr%zz"), team.replace(str(port), str(closed_port)), f"{team}x", f"{team}?bad=1"]
    wrong.append(f"postgres://team@127.0.0.1:{port}/postgres?password=s3cr-wrong")
    told += [run("runs", "--db", url, "--debug", status=2) for url in wrong]
    told += [run("show", team, status=2), run("perf", "--url", server.url, "-n", 1, "--db", unescaped)]
    told += [run("perf", "--url", server.url, "-n", 1, "--db", wrong[1], "--debug", status=2)]
    assert "s3cr" not in str(query("select * from runs join invocations on invocations.id = invocation_id"))
    monkeypatch.setenv("EVALKIT_DB", team)
    told += [run("perf", "--url", server.url, "-n", 1), run("import", "results/evalkit.db")]
    assert not [done.args for done in told if "s3cr" in done.stdout + done.stderr]
    assert "s3cr" not in str(ask(team, "select * from runs join invocations on invocations.id = invocation_id"))
    assert ask(team, "select count(*) from runs") == [(3,)]


JOB = list(YAML(typ="safe", pure=True).load_all(ROOT / "deploy/job.yaml"))


@pytest.fixture
def job(team, monkeypatch):
    """Gives the Job's command for a server, with its environment, in an empty volume."""
    (container,) = JOB[1]["spec"]["template"]["spec"]["containers"]
    (secret,) = container["env"]
    monkeypatch.setenv(secret["name"], PASSWORD)
    monkeypatch.delenv("EVALKIT_DB")

    def command(server, db=team):
        here = {"--url": server.url, "--db": re.sub(":[^/]*@", "@", db)}
        pairs = (word.partition("=") for word in container["args"])
        return [name + equals + here.get(name, value) for name, equals, value in pairs]

    return command


def test_the_job_fits_kubernetes_schemas():
    for resource in JOB:
        assert kubernetes_validate.validate(resource, kubernetes_validate.latest_version(), strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(
            JOB[1] | {"spec": {"backoffLimits": 0}}, kubernetes_validate.latest_version(), True
        )


def test_the_job_leaves_its_own_runs_in_postgresql(job, team, server, perf, closed_port):
    perf(server, number=1, name="private")
    run("perf", "--url", f"127.0.0.1:{closed_port}", "--name", "failed", status=2)
    server.seen.clear()
    assert "Copied 1 run to postgresql://team@" in run(*job(server)).stderr
    assert shown(team, ["nightly"]) == shown("results/evalkit.db", ["nightly"])
    assert ask(team, "select config ->> 'name' from invocations") == [("nightly",)]
    assert ask(team, "select count(*) from requests where status = 'ok'") == [(len(server.seen) - 1,)]  # and the probe


def test_the_job_copies_what_it_has_on_sigterm(job, team, serve):
    server = serve(lambda seen: faithful(seen) if len(server.seen) <= 41 else Reply([text("a"), 600]))
    with started(*job(server)) as client:
        wait_for(lambda: len(server.seen) == 41 + 8)
        client.send_signal(signal.SIGTERM)
        client.communicate()
    assert client.returncode == 130
    assert ask(team, "select status from runs") == [("interrupted",)]
    assert dict(ask(team, "select status, count(*) from requests group by 1")) == {"ok": 40, "cancelled": 8}


def test_a_failed_copy_loses_nothing_and_says_how_to_make_up_for_it(job, team, port, server, closed_port):
    done = run(*job(server, team.replace(str(port), str(closed_port))), status=2)
    assert "200 ok" in done.stdout
    assert "The runs were not copied, and are kept in results/evalkit.db." in done.stderr
    run(*shlex.split(done.stderr.rpartition("with: evalkit ")[2].replace(str(closed_port), str(port))))
    assert shown(team, ["nightly"]) == shown("results/evalkit.db", ["nightly"])


def test_a_sigterm_between_the_run_and_the_copy_stops_neither(job, team, server):
    os.mkfifo("out.json")
    with started(*job(server), "--json", "out.json") as client:
        assert client.stdout.readline()  # the summary is printed, and the JSON waits for its reader
        client.send_signal(signal.SIGTERM)
        assert json.loads(Path("out.json").read_text())["runs"]
        client.communicate()
    assert (client.returncode, ask(team, "select status from runs")) == (0, [("complete",)])


def test_a_failed_copy_hides_no_other_error_and_offers_no_masked_url(server, closed_port):
    down = f"postgresql://team@127.0.0.1:{closed_port}/d?sslmode=prefer"
    said = run("perf", "--url", f"127.0.0.1:{closed_port}", "--model", "m", "--db", down, status=2).stderr
    assert re.search("Nothing was copied.*The probe of", said, re.DOTALL)
    assert run("perf", "--url", server.url, "-n", 1, "--db", down, status=2).stderr.endswith("--output THE_SAME_URL\n")


def test_a_run_whose_end_could_not_be_stored_is_copied_as_interrupted(team, server, monkeypatch):
    def full(*_):
        raise evalkit.EvalkitError("The disk is full.")

    monkeypatch.setattr(Store, "end_run", full)
    monkeypatch.setattr("evalkit.store.queries._abandoned", [])
    run("perf", "--url", server.url, "-n", 3, "--warmup-num", 0, "--db", team)
    assert ask(team, "select (select status from runs), count(*) from requests") == [("interrupted", 3)]


def test_a_run_that_is_only_in_postgresql_can_be_rescored_by_the_errors_cure(team, serve, monkeypatch):
    rows = ("--task", "gsm8k", "--dataset-path", write_rows([{"question": "Q", "answer": "#### 1"}]))
    run("eval", "--url", serve(says("y")).url, *rows, "--name", "quiz", "--db", team)
    monkeypatch.setenv("EVALKIT_DB", "other.db")
    said = run("eval", "--rescore", "quiz", "--db", team, status=2).stderr
    run(*shlex.split(re.search("`evalkit (.*)`", said)[1].replace("THE_SAME_URL", team)))
    assert "Brought up to date" in run("eval", "--rescore", "quiz", "--db", team).stderr


def test_a_job_that_made_no_run_lets_no_older_one_pass_for_it(job, team, server):
    run(*job(server), "--slo", "latency<=60s")
    assert evalkit.show("nightly", db=team).verdict == "pass"
    server.stop()
    run(*job(server), status=2)
    assert evalkit.show("nightly", db=team).verdict == "inconclusive"


def test_another_programs_tables_are_left_alone(team, server, perf):
    perf(server, number=1)
    assert "holds no runs" in run("runs", "--db", team, status=2).stderr
    with psycopg.connect(team) as connection:
        connection.execute("CREATE TABLE runs (id int)")
    assert "another program's table runs" in run("export", "--output", team, status=2).stderr


def test_its_faults_are_not_blamed_on_the_file(team, server, perf):
    for _ in range(2):
        perf(server, number=1)
    run("export", 1, "--output", team)
    with psycopg.connect(team) as connection:
        connection.execute("ALTER TABLE requests ADD CONSTRAINT no_room CHECK (run_id < 2)")
    said = run("export", 2, "--output", team, status=2).stderr
    assert re.match(r"evalkit: The database postgresql://team@\S+ cannot be used: .*no_room", said)
    with psycopg.connect(team) as connection:
        connection.execute("DROP TABLE stalls")
    assert "The database postgresql://" in run("import", team, "--db", "back.db", status=2).stderr


def test_the_viewer_shows_what_it_shows_of_the_file(team, monkeypatch):
    monkeypatch.setattr("evalkit.analysis.outline._MOST_REQUESTS", 7)  # so that some runs are read in parts
    run("import", shutil.copy(ROOT / "tests/store/formats/3.db", "."), "--db", team)
    assert ask(team, "select count(outline) from runs")[0][0] > 2
    # Each command's page, and all pages of a run that is read in parts, of a judged eval and of one with a picture.
    followed, shown = r"history|runs/c|runs/(2|8|16)\b", []
    for db in (team, "3.db"):
        with viewer("--db", db) as address:
            pages = crawl(address, followed)
        assert PASSWORD not in (text := str(pages))
        assert quote(PASSWORD, safe="") not in text
        shown.append({path: words_of(page) for path, page in pages.items()})
    assert shown[0] == shown[1]
    assert {"runs/2/time", "runs/8/samples", "runs/16/requests/0"} <= pages.keys()
