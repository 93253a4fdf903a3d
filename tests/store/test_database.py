import os
import re
import resource
import shutil
import sqlite3
import tempfile
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

import evalkit
from evalkit import EvalkitError
from evalkit.store import migrations, queries, sqlite
from evalkit.store.store import Store
from tests.support.processes import ROOT, query, run, started, stored, wait_for
from tests.support.scripted import faithful


def execute(path, script):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)


def newer(path):
    Store(path, create=True).close()
    execute(path, "pragma user_version = 999")


@pytest.mark.parametrize(
    ("prepare", "message"),
    [
        (lambda path: execute(path, "create table runs(x)"), "another program's"),
        (lambda path: Path(path).write_text("my notes " * 100), "not a database"),
        (newer, "newer evalkit"),
    ],
    ids=["foreign", "text", "newer"],
)
def test_a_database_that_is_not_ours_is_refused_untouched(perf, server, prepare, message):
    prepare("other.db")
    before = Path("other.db").read_bytes()
    for attempt in (lambda: perf(server, db="other.db"), lambda: evalkit.show(db="other.db")):
        with pytest.raises(EvalkitError, match=message):
            attempt()
    assert Path("other.db").read_bytes() == before
    assert server.seen == []


@pytest.mark.parametrize("path", ["/proc/evalkit.db", ".", "/dev/null/evalkit.db"])
def test_an_unwritable_database_is_refused_before_any_load(perf, server, path):
    with pytest.raises(EvalkitError, match="cannot be used"):
        perf(server, db=path)
    assert server.seen == []


def test_reading_creates_nothing():
    with pytest.raises(EvalkitError, match="no database"):
        evalkit.show()
    assert not list(Path().iterdir())


def test_odd_paths_and_names_stay_text(perf, server):
    name = "x'); drop table runs; --"
    perf(server, db="a b/c?d#e%20.db", name=name, number=1)
    assert evalkit.show(name, db="a b/c?d#e%20.db")[0].name == name
    assert Path("a b/c?d#e%20.db").is_file()


@pytest.mark.parametrize("journal", ["wal", "delete"])
def test_two_runs_write_while_a_third_program_reads(serve, journal, monkeypatch):
    server = serve(lambda seen: faithful(seen, 0.005))
    flags = ("perf", "--url", server.url, "-n", 300, "--parallel", 2, "--output-tokens", 4)
    if journal == "delete":  # each program is shown a network file system
        Path("site").mkdir()
        Path("site/sitecustomize.py").write_text("import evalkit.store.sqlite as d\nd.on_network = lambda _: True")
        monkeypatch.setenv("PYTHONPATH", str(Path("site").resolve()))
    with started(*flags) as one, started(*flags) as two:
        wait_for(lambda: len(server.seen) > 10)
        counts = []
        while one.poll() is None or two.poll() is None:
            counts.append(len(stored()))
            time.sleep(0.05)
        assert one.returncode == 0, one.stderr.read() + two.stderr.read()
        assert two.returncode == 0, one.stderr.read() + two.stderr.read()
    assert counts == sorted(counts)
    assert query("select count(*) as n from requests group by run_id") == [{"n": 4 + 300 + 2}] * 2
    assert query("pragma journal_mode") == [{"journal_mode": journal}]


def test_network_file_systems_are_recognised(monkeypatch):
    table = {"/": "ext4", "/home": "nfs4", "/home/my disk": "ext4"}
    mounts = [SimpleNamespace(mountpoint=point, fstype=kind) for point, kind in table.items()]
    monkeypatch.setattr("psutil.disk_partitions", lambda all: mounts)
    kinds = [sqlite.on_network(Path(p)) for p in ("/home/me", "/homer", "/home/my disk/x")]
    assert kinds == [True, False, False]


def test_a_locked_database_delays_rows_but_not_the_load(serve):
    server = serve(lambda seen: faithful(seen, 0.005))
    with started("perf", "--url", server.url, "-n", 700, "--warmup-num", 0, "--output-tokens", 1) as client:
        wait_for(lambda: len(server.seen) > 5)
        with closing(sqlite3.connect(os.environ["EVALKIT_DB"], timeout=30)) as holder:
            holder.execute("begin immediate")
            wait_for(lambda: len(server.seen) == 701)
        assert client.wait() == 0
    assert len(stored("status = 'ok'")) == 700


def test_a_full_disk_stops_the_run_and_keeps_what_it_has(serve):
    server = serve(lambda seen: faithful(seen, 0.005))
    done = run(
        *("perf", "--url", server.url, "--duration", 200),
        status=1,
        limits={resource.RLIMIT_FSIZE: (2**20, 2**20)},
    )
    assert "the database takes no more rows" in done.stderr
    (kept,) = evalkit.show()
    assert kept.status in ("aborted", "interrupted")
    assert kept.requests.ok == len(stored("status = 'ok' and not warmup")) > 0
    lost = int(re.search(r"([\d,]+) finished requests of run 1 were not stored", done.stderr)[1].replace(",", ""))
    assert abs(len(stored()) + lost - (len(server.seen) - 1)) <= 1  # but for the probe, and one that was cut off
    assert query("pragma integrity_check") == [{"integrity_check": "ok"}]


def test_a_migration_is_all_or_nothing(perf, server, monkeypatch):
    perf(server, number=2)

    add_column = migrations.Migration({"runs": "added TEXT"})
    current = migrations.current_version()
    monkeypatch.setattr(migrations, "MIGRATIONS", [*migrations.MIGRATIONS, add_column, add_column])
    with pytest.raises(EvalkitError, match="duplicate column"):
        perf(server, number=1)
    assert query("pragma user_version") == [{"user_version": current}]
    assert "added" not in query("select * from runs")[0]
    migrations.MIGRATIONS.pop()
    assert perf(server, number=1)[0].id == 2
    assert query("pragma user_version") == [{"user_version": current + 1}]
    assert "added" in query("select * from runs")[0]


def test_a_run_on_another_machine_is_judged_by_its_last_write():
    assert queries.is_alive("elsewhere 1 1", time.time() - 5)
    assert not queries.is_alive("elsewhere 1 1", time.time() - 600)
    assert queries.is_alive(queries.this_process(), 0)
    assert not queries.is_alive(queries.this_process() + "0", time.time())


def test_a_reader_that_keeps_runs_out_of_the_main_file_is_announced(perf, server, capfd):
    perf(server, number=1)
    with closing(sqlite3.connect("evalkit.db")) as reader:
        reader.execute("begin")
        reader.execute("select * from runs").fetchall()
        perf(server, number=1, quiet=False)
    assert "still in evalkit.db-wal" in capfd.readouterr().err


def test_a_copy_of_the_file_alone_has_every_completed_run(serve):
    server = serve(lambda seen: faithful(seen, 600 if len(server.seen) > 4 else 0))
    with started("perf", "--url", server.url, "-n", 3, "--warmup-num", 0, "--repeat", 2):
        wait_for(lambda: len(server.seen) == 5)
        shutil.copy("evalkit.db", "copy.db")
    (made,) = evalkit.show(1, db="copy.db")
    assert made.status == "complete"
    assert made.requests.ok == 3


def test_a_lock_is_announced_before_the_wait(perf, server):
    perf(server, number=1)
    with closing(sqlite3.connect("evalkit.db")) as holder:
        holder.execute("begin immediate")
        with started("perf", "--url", server.url, "-n", 1) as client:
            assert "is locked by another program. Waiting" in client.stderr.readline()
            holder.rollback()
            assert client.wait() == 0


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can read as another user")
@pytest.mark.parametrize("folder_mode", [0o777, 0o755], ids=["shared", "read-only"])
@pytest.mark.parametrize("journal", ["wal", "delete"])
def test_another_user_reads_format_1_and_leaves_nothing(folder_mode, journal):
    evalkit.show("sweep", db=shutil.copy(ROOT / "tests/store/formats/1.db", "own.db"))  # loads the modules as root
    with tempfile.TemporaryDirectory() as folder:
        path = Path(shutil.copy("own.db", folder))
        execute(path, f"pragma journal_mode = {journal}")
        path.chmod(0o644)
        os.chmod(folder, folder_mode)
        before = path.read_bytes()
        if not (child := os.fork()):
            try:
                os.setuid(65534)
                os._exit(len(evalkit.show("sweep", db=path)))
            finally:
                os._exit(99)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
        assert os.listdir(folder) == ["own.db"]
        assert path.read_bytes() == before
