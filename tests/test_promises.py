"""What a release gave its users stays: its public surface, and its databases."""

import ast
import configparser
import json
import os
import re
import shutil
import sqlite3
import sys
from contextlib import closing
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

import evalkit
from evalkit.store import migrations
from evalkit.store.store import Store
from tests.support import surface
from tests.support.processes import EVALKIT, ROOT, query, run
from tests.support.scripted import says
from tests.support.sources import write_rows
from tests.test_identities import QUESTIONS

FORMATS = sorted(ROOT.glob("tests/store/formats/*.db"))


@pytest.mark.slow
def test_nothing_public_goes_or_changes():
    current, promised = surface.current(), surface.promised()
    assert sorted(promised - current) == [], "released programs rely on these"
    assert sorted(current - promised) == [], "run `make surface` to promise these too"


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


@pytest.mark.parametrize("fixture", FORMATS, ids=lambda path: path.name)
def test_a_released_database_opens_whole(fixture, perf, server):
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
        assert within(shown, evalkit.show(name).to_dict()), name
    run("report", "sweep", "eval", "imported")
    assert Path("evalkit.db").read_bytes() == fixture.read_bytes(), "reading must not migrate"
    Store("evalkit.db", create=True).close()
    assert within(before, contents("evalkit.db"))
    assert "0 of 12 scores changed" in run("eval", "--rescore", "eval").stderr
    assert perf(server, number=2)[0].id == len(before["runs"]) + 1

    def shape(path):
        tables = (
            'select m.name as t, c.name, c.type, c."notnull", c.pk from sqlite_master m, pragma_table_info(m.name) c'
        )
        return sorted(map(str, query(tables, path)))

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
    as_a_user("eval", *server, "--resume", "stopped")
    assert [(made.status, made.accuracy.total) for made in evalkit.show("stopped")] == [("complete", 8)] * 2
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == before


def test_each_dependency_is_used_and_bounded_and_each_import_declared():
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    extras = [lines for name, lines in config["options.extras_require"].items() if name != "dev"]
    needed = "\n".join([config["options"]["install_requires"], *extras]).split()
    assert all(">=" in line for line in needed)
    imported = set()
    for path in (path for folder in ("evalkit", "plugins", "local_server") for path in (ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(text := path.read_text())):
            if isinstance(node, ast.Import) or (isinstance(node, ast.ImportFrom) and not node.level):
                imported |= {getattr(node, "module", alias.name).partition(".")[0] for alias in node.names}
        imported |= set(re.findall(r'(?:need|import_module)\("(\w+)', text))
    others = imported - set(sys.stdlib_module_names) - {"evalkit", "evalkit_server", "triton"}  # torch picks its Triton
    owners = packages_distributions()  # transformers imports accelerate and compressed-tensors, for FP8
    used = {re.sub("[-_]", "", owners[name][0]).lower() for name in others}
    assert used | {"ipykernel", "accelerate", "compressedtensors"} == {
        re.sub("[-_]", "", re.match(r"[\w-]+", line)[0]).lower() for line in needed
    }
