"""A reader of standard output may leave. No other broken pipe passes for success."""

import os

from evalkit.commands.show import Show
from tests.support.processes import run, started


def status_without_a_reader(*words):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as pipe, started(*words, stdout=pipe, cwd=".") as process:
        said = process.communicate()[1]
    assert "BrokenPipe" not in said
    return process.returncode


def test_a_command_keeps_its_status_when_its_reader_has_left(server):
    failing = ("perf", "--url", server.url, "-n", 2, "--slo", "latency<=1us")
    assert status_without_a_reader(*failing) == 1
    assert status_without_a_reader(*failing, "--json", "-") == 1
    assert status_without_a_reader("export", "--table", "requests") == 0


def test_another_broken_pipe_is_an_error(monkeypatch):
    def broken(*_):
        raise BrokenPipeError("of a worker")

    monkeypatch.setattr(Show, "main", broken)
    assert "unexpected BrokenPipeError" in run("show", status=1).stderr
