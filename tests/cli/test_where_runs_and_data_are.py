"""What messages say of a file that the user did not name: the local database, or the one that holds `data`."""

import os
from pathlib import Path

import evalkit
from tests.support.processes import run
from tests.support.scripted import says


def test_notes_call_rows_from_python_data(serve, capsys):
    rows = [{"question": "Which?", "answer": "y", "background": "Some words."}, {"question": None, "answer": "y"}]
    evalkit.evaluate(url=serve(says("y")).url, task="qa", data=rows, skip_bad_rows=True, quiet=True)
    said = capsys.readouterr().err
    assert "These fields of data are not used: background." in said
    assert "The first is data, line 2" in said
    assert ".jsonl" not in said


def test_a_resume_for_a_shared_database_tells_a_missing_run_from_a_broken_file(server, closed_port):
    words = ("eval", "--resume", "quiz", "--db", f"postgresql://team@127.0.0.1:{closed_port}/d")
    assert "has no run 'quiz'. First bring it there" in run(*words, status=2).stderr
    run("perf", "--url", server.url, "-n", 1)
    assert "has no run 'quiz'. First bring it there" in run(*words, status=2).stderr
    Path(os.environ["EVALKIT_DB"]).write_text("This is no database. " * 100)
    said = run(*words, status=2).stderr
    assert "cannot be used" in said
    assert "has no run" not in said
