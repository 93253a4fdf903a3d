"""Without Linux's own calls. `make posix` runs more tests so, and on a Mac runs them as they are."""

import os
import re
import subprocess
import sys

import pytest

from evalkit.system import linux, posix
from tests.support.processes import ROOT, is_running, query, run, wait_for

WITHOUT_LINUX = os.environ | {"PYTHONPATH": str(ROOT / "tests/support/posix")}
CHOSEN = [
    "test_nothing_lost.py::test_kill_9_loses_a_second_at_most_and_leaves_no_child",
    "test_nothing_lost.py::test_a_second_ctrl_c_leaves_though_the_first_cannot_finish",
    "test_ab.py::test_the_sides_take_turns_with_the_same_requests",
    "test_tune.py::test_values_are_arguments_and_never_shell_text",
    "test_tune.py::test_no_process_is_left_and_it_resumes[loaded-9]",
    "test_eval.py::test_killed_half_way_and_resumed",
]


@pytest.mark.slow
def test_ab_tune_and_killed_runs_pass_their_tests():
    tests = [f"tests/run/{name}" for name in CHOSEN]
    done = run(
        "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests, program=sys.executable, cwd=ROOT, env=WITHOUT_LINUX
    )
    assert f"{len(CHOSEN)} passed" in done.stdout


def test_a_run_says_which_clock_it_had(server):
    words = ("perf", "--url", server.url, "-n", 4, "--parallel", 2)
    shown = [run(*words).stdout, run(*words, env=os.environ | {"PYTHONPATH": WITHOUT_LINUX["PYTHONPATH"]}).stdout]
    assert ["timed as evalkit read them" in text for text in shown] == [False, True]
    assert query("select transport, clock, reader from runs") == [
        {"transport": "direct", "clock": "kernel", "reader": "native"},
        {"transport": "direct", "clock": "loop", "reader": "python"},
    ]


def test_a_linux_that_stamps_no_packets_says_so_too(server, perf, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("from evalkit.system import linux\nlinux._SO_TIMESTAMPNS = 9999")
    run("perf", "--url", server.url, "-n", 2, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert query("select clock, reader from runs") == [{"clock": "loop", "reader": "native"}]


def test_both_systems_offer_the_same():
    def offered(module):
        ours = (name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__)
        return {name for name in (*ours, *filter(str.isupper, vars(module))) if not name.startswith("_")}

    assert offered(linux) == offered(posix) > {"HAS_TIMESTAMPS", "start_time"}


def test_nothing_else_in_the_core_knows_linux():
    marks = re.compile(r"""["']/(proc|sys)/|== "linux"|select\.epoll|prctl|sched_getaffinity|SO_TIMESTAMP""")
    files = [file for file in ROOT.glob("evalkit/**/*.py") if marks.search(file.read_text())]
    assert {file.parent.name for file in files} == {"system"}


@pytest.mark.parametrize("system", [linux, posix])
def test_a_process_has_one_start_time_until_it_ends(system):
    with subprocess.Popen(["sleep", "600"]) as child:
        assert system.start_time(child.pid) == system.start_time(child.pid) is not None
        child.kill()
        wait_for(lambda: not is_running(child.pid))
        assert system.start_time(child.pid) is None  # as a zombie
    assert system.start_time(child.pid) is None
    assert " " not in system.process_space()
