"""A PostgreSQL `--db` that cannot take the runs is refused before the load, and not after it."""

import psycopg
import pytest

import evalkit
from tests.support import real_servers
from tests.support.processes import run

pytestmark = pytest.mark.slow
PASSWORD = "s3cr3t-right"


@pytest.fixture(scope="module")
def address():
    with real_servers.postgres(PASSWORD) as port:
        with psycopg.connect(f"postgresql://team:{PASSWORD}@127.0.0.1:{port}/postgres", autocommit=True) as connection:
            connection.execute("CREATE USER reader PASSWORD 's3cr3t-reads'")
            connection.execute("REVOKE CREATE ON SCHEMA public FROM PUBLIC")
            connection.execute("CREATE DATABASE perf")
        yield f"127.0.0.1:{port}"


def measure(server, db, status=0):
    words = ("--model", "m", "--no-test-connection", "-n", 3, "--warmup-num", 0, "--name", "nightly", "--debug")
    return run("perf", "--url", server.url, *words, "--db", db, status=status).stderr


@pytest.mark.parametrize(
    ("login", "path", "cause"),
    [
        ("team:s3cr3t-wrong", "perf", "password authentication failed"),
        (f"team:{PASSWORD}", "absent", "does not exist"),
        (f"team:{PASSWORD}", "perf?bad=1", "invalid URI query parameter"),
        ("reader:s3cr3t-reads", "postgres", "permission denied"),
    ],
)
def test_it_is_refused_before_any_request(address, server, login, path, cause):
    said = measure(server, f"postgresql://{login}@{address}/{path}", status=2)
    assert cause in said
    assert "s3cr3t" not in said
    assert not server.seen


def test_a_refused_command_lets_no_older_one_pass_for_it(address, server, perf):
    perf(server, number=1, name="nightly", slo="latency<=60s")
    measure(server, f"postgresql://team:s3cr3t-wrong@{address}/perf", status=2)
    assert evalkit.show("nightly").verdict == "inconclusive"


def test_the_right_password_gets_the_runs(address, server):
    assert "Copied 1 run" in measure(server, f"postgresql://team:{PASSWORD}@{address}/perf")


def test_one_that_is_down_is_told_of_and_the_load_goes_on(server, closed_port):
    said = measure(server, f"postgresql://team@127.0.0.1:{closed_port}/perf", status=2)
    assert said.index("does not answer") < said.index("The runs were not copied")
    assert len(server.seen) == 3
