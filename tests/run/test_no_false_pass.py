"""Ways in which a gate could pass, or a score change, with nothing to show for it."""

import os
import signal
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import evalkit
from evalkit import EvalkitError
from tests.support.processes import query, run, started, wait_for
from tests.support.scripted import Reply, faithful, says, streaming, text
from tests.support.sources import write_rows

GATE = ("--fail-on-regression", "--threshold", "9000%")


@pytest.fixture
def server(serve):
    return serve(streaming(0.003))


def change(script):
    with closing(sqlite3.connect(os.environ["EVALKIT_DB"])) as connection:
        connection.executescript(script)


def test_a_candidate_must_have_every_load_and_repeat(perf, server):
    perf(server, name="before", parallel=[1, 2], number=10)
    perf(server, name="after", parallel=[1, 2], number=10, repeat=2)
    run("compare", "before", "after", *GATE)
    assert "Run 1 is on both sides" in run("compare", "before", 1, *GATE, status=2).stderr
    change("delete from runs where id = 6")
    assert "1 of its 2 repeats" in run("compare", "before", "after", *GATE, status=2).stderr
    change("delete from runs where id = 5")
    assert "no run to compare with concurrency 2" in run("compare", "before", "after", *GATE, status=2).stderr
    assert "The gate cannot pass" in run("compare", "before", "after", "--threshold", "9000%", status=1).stdout


@pytest.mark.parametrize(
    "fault",
    [("--url", "CLOSED"), ("--dataset-path", "nowhere.txt"), ("--parallel", 0), ("--typo",), ("--config", "no.yaml")],
)
def test_an_older_run_does_not_stand_in_for_one_that_failed(perf, server, closed_port, fault):
    for name in ("before", "after"):
        perf(server, name=name, number=10)
    fault = [f"127.0.0.1:{closed_port}" if word == "CLOSED" else word for word in fault]
    run("perf", "--url", server.url, "--name", "after", *fault, status=2)
    for which in ("after", "latest"):
        assert "is an older run (2)" in run("compare", "before", which, *GATE, status=2).stderr
    run("compare", "before", 2, *GATE)
    perf(server, name="after", number=10)
    run("compare", "before", "after", *GATE)


def test_a_candidate_whose_prompts_were_cut_passes_nothing(perf, serve):
    usual = {"prompt": "word " * 500, "number": 10, "slo": "latency<=60s", "fail_on_slo": True}
    assert not perf(serve(faithful), **usual, max_tokens=1).problems
    assert perf(serve(says("a")), **usual, max_tokens=1).problems
    assert "cut prompts of run 2" in run("compare", 1, 2, *GATE, status=2).stderr


def test_too_few_requests_do_not_pass_a_far_slower_candidate(perf, serve):
    for ttft in (0.003, 0.2):
        perf(serve(streaming(ttft, gap=0.2, tokens=6)), number=8, parallel=8, input_tokens=8)
    assert "and has no verdict" in run("compare", 1, 2, "--fail-on-regression", "--threshold", "50%", status=2).stderr


@pytest.mark.usefixtures("undrawn")
def test_a_run_of_only_cancelled_requests(perf, server, serve):
    perf(server, number=10)
    hanging = serve(Reply([text("a"), 600]))
    with started("perf", "--url", hanging.url, "--no-test-connection", "-n", 5) as client:
        wait_for(lambda: hanging.seen)
        client.send_signal(signal.SIGINT)
        client.communicate()
    for pair in ((1, 2), (2, 1)):
        assert "No request of run 2 succeeded" in run("compare", *pair, *GATE, status=2).stderr
        run("report", *pair)
    run("report", 2)


def test_redaction_never_changes_a_score(serve):
    rows = write_rows([{"text": "1", "label": "engineering"}, {"text": "2", "label": "marketing"}])
    usual = {"task": "classify", "dataset_path": rows, "headers": {"X-Team": "engineering", "X-Other": "marketing"}}
    assert evalkit.evaluate(url=serve(says("engineering")).url, **usual)[0].accuracy.score == 0.5
    assert evalkit.evaluate(rescore=1)[0].accuracy.score == 0.5
    assert evalkit.evaluate(rescore=1, dataset_path=rows)[0].accuracy.score == 0.5
    with pytest.raises(EvalkitError, match="cannot be scored in a new way"):
        evalkit.evaluate(rescore=1, labels=["engineering", "marketing", "sales"])
    assert "engineering" not in str(query("select * from scores"))


def test_a_folder_is_hashed_by_what_it_holds(perf, server):
    from PIL import Image

    def hashed(folder, colour):
        Path(folder).mkdir(parents=True)
        Image.new("RGB", (8, 8), colour).save(f"{folder}/a.png")
        return perf(server, dataset="images", dataset_path=folder, number=1)[0].workload_hash

    server.answer = says("a")
    assert hashed("a/pictures", "red") == hashed("b/renamed", "red") != hashed("c/pictures", "blue")


def test_a_forced_length_is_part_of_the_workload(perf, server):
    own = {"api": "local", "model": "m", "server_args": "--simulate --ttft-ms=0 --gap-ms=0", "number": 1}
    forced = evalkit.perf(**own)[0].workload_hash
    assert forced == perf(server, number=1, ignore_eos=True)[0].workload_hash
    assert forced != perf(server, number=1)[0].workload_hash


def test_a_resume_on_another_url_leaves_a_trace(serve):
    rows = write_rows([{"question": name, "answer": "a"} for name in "PQ"])
    first, second = serve(lambda seen: Reply([], 400) if "Q" in seen.prompt else says("a")), serve(says("a"))
    evalkit.evaluate(url=first.url, task="qa", dataset_path=rows)
    assert not evalkit.evaluate(resume=1)[0].warns("target_changed")
    (made,) = evalkit.evaluate(resume=1, url=second.url)
    assert [resume.url for resume in made.resumes] == [first.url, second.url]
    assert made.warns("target_changed")
