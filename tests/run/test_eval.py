import json
import os
import re
import threading
from collections import Counter
from pathlib import Path

import pytest

import evalkit
from evalkit.load.repairs import split_reasoning
from evalkit.plugin import Score
from evalkit_plugins.tasks.free_text import Gsm8k
from tests.support.processes import query, run, started, stored, wait_for
from tests.support.questions import asked, evaluate, flags, sums
from tests.support.scripted import DONE, STOP, Reply, delta, error, event, says, text
from tests.support.sources import write_rows


def right(seen):
    return says(f"#### {asked(seen) + 1}")


def mostly_right(seen):
    return says("#### 0") if asked(seen) % 5 == 0 else right(seen)


def test_every_kind_of_miss_is_counted_and_listed(serve):
    odd = {
        0: error(400, "too long"),
        1: says("No idea"),
        2: says("So 3", finish="length"),
        3: says("<think>#### 4</think>#### 5"),
        4: Reply([delta(reasoning_content="#### 5"), STOP, DONE]),
        5: says("<think>#### 7</think>It is \x1b[31m6."),
    }
    server = serve(lambda seen: odd.get(asked(seen)) or right(seen))
    done = run(*flags(server, 10), "--json", "out.json", "--min-score", "51%", status=1)
    (made,) = json.loads(Path("out.json").read_text())["runs"]
    counts = {"correct": 5, "total": 10, "unanswered": 1, "no_answer": 3, "cut_off": 1, "missing": 0, "score": 0.5}
    assert counts.items() <= made["accuracy"].items()
    assert made["warmup_requests"] == 0
    assert len(server.seen) == 10
    assert [(s["name"], s["correct"], s["total"]) for s in made["accuracy"]["by_subset"]] == [
        ("even", 2, 5),
        ("odd", 3, 5),
    ]
    assert "below --min-score" in done.stderr
    assert "50.0% (95% interval 23.7 to 76.3)" in done.stdout
    assert max(map(len, done.stdout.splitlines())) <= 80
    assert run("show").stdout == done.stdout
    listed = run("show", "--wrong").stdout
    assert re.search(
        r"wrong\n  Prompt +What is 3 \+ 1\?.*?Reply +#### 5\n  Prediction +5\n  Reference +4\n", listed, re.S
    )
    assert "too long" in listed
    assert "5 of 10 scored samples were missed" in listed
    run("eval", "--rescore", 1, "--min-score", 0.5)


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("1</think> 2", "2"),
        ("1 <think>2</think>3", "1 3"),
        ("1<think>2", "1"),
        ("[THINK]1[/THINK]2", "2"),
        ("<think>1</think>2<think>3</think>", "2"),
    ],
)
def test_reasoning_is_never_the_answer(reply, answer):
    assert split_reasoning(reply).answer == answer


def test_retries_honour_retry_after_and_each_attempt_is_stored(serve):
    busy = Reply([b"{}"], 429, "application/json", headers={"Retry-After": "1"})
    down = Reply([b"{}"], 503, "application/json", headers={"Retry-After": "0"})
    scripts = {0: [busy], 1: [Reply([text("#### 9")], framing="cut")], 2: [down] * 3, 3: [error(401, "no")]}
    server = serve(lambda seen: scripts[asked(seen)].pop() if scripts[asked(seen)] else right(seen))
    (made,) = evaluate(server, 4, retries=2, parallel=4)
    attempts = sorted((row["conversation"], row["attempt"], row["status"]) for row in stored())
    assert [status for *_, status in attempts] == ["failed", "ok"] * 2 + ["failed"] * 4
    first, second = (seen.at for seen in server.seen if asked(seen) == 0)
    assert second - first >= 1
    assert made.accuracy.correct == 2
    assert made.accuracy.total == 4
    assert made.accuracy.unanswered == 2
    (made,) = evalkit.evaluate(resume=made.id)
    assert made.accuracy.score == 1
    assert made.status == "complete"
    assert sorted(map(asked, server.seen[8:])) == [2, 3]


@pytest.mark.parametrize("spoils", [True, False])
def test_accuracy_under_load(serve, spoils):
    def answer(seen):
        spoilt = spoils and server.in_flight > 8 and asked(seen) % 10 == 0
        return says(f"#### {asked(seen) + 1 + spoilt}", wait=0.1 if len(server.seen) > 300 else 0)

    server = serve(answer)
    done = run(*flags(server, 300), "--parallel", 1, 32, "--json", "out.json")
    found = json.loads(Path("out.json").read_text())["under_load"]
    assert Counter(map(asked, server.seen)) == dict.fromkeys(range(300), 2)
    line = found["message"]
    assert line in " ".join(done.stdout.split())
    assert run("show").stdout == done.stdout
    compared = run("compare", 1, 2, "--fail-on-regression", "--json", "-", status=int(spoils))
    (level,) = json.loads(compared.stdout)["levels"]
    assert level["accuracy"] == found["levels"][0]["accuracy"]
    if spoils:
        wrong = [row["sample_id"] for row in query("select * from scores where score = 0 order by seq")]
        assert len(wrong) > 10
        assert level["accuracy"]["lost"] == wrong
        assert found["verdict"] == "worse"
        assert re.fullmatch(
            r"Load changed the answers: the score dropped from 100.0% to 9\d.\d% at concurrency 32.", line
        )
    else:
        assert line == "Load did not change the answers: all 300 are identical up to concurrency 32."


def test_too_few_samples_to_show_a_drop_do_not_pass_the_gate(serve):
    for answer in (right, says("#### 0")):
        evaluate(serve(answer), 5)
    assert "needs 6 samples" in run("compare", 1, 2, "--fail-on-regression", status=2).stderr


def test_failures_under_load_are_named_as_such(serve):
    server = serve(lambda seen: right(seen) if len(server.seen) <= 20 else Reply([event({"error": {"code": 503}})]))
    runs = evaluate(server, parallel=[1, 20], retries=1)
    assert runs.under_load.message.startswith("Load left 20 samples unanswered")
    assert len(server.seen) == 60


def test_no_answers_at_all_are_not_the_same_answers(serve):
    assert evaluate(serve(error(400, "no")), 8, parallel=[1, 2]).under_load is None
    run("compare", 1, 2, "--fail-on-regression", status=2)


def test_killed_half_way_and_resumed(serve):
    gate = threading.Event()
    server = serve(lambda seen: Reply([gate.wait]) if asked(seen) >= 50 and not gate.is_set() else mostly_right(seen))
    with started(*flags(server, 100), "--parallel", 4, 8, "--name", "long") as process:
        wait_for(lambda: len(server.seen) == 54 and len(query("select 1 from scores")) == 50)
        assert "still running" in run("eval", "--resume", 1, status=2).stderr
        os.killpg(process.pid, 9)
    gate.set()
    (half,) = evalkit.show()
    assert half.status == "interrupted"
    assert half.accuracy.total == 50
    assert half.accuracy.missing == 50
    run("eval", "--rescore", 1, "--min-score", 0.1, status=1)
    assert "Run 1 is unfinished" in run("compare", 1, 1, "--fail-on-regression", status=2).stderr

    again = serve(mostly_right)
    run("eval", "--resume", "long", "--url", again.url, "--no-test-connection")
    assert sorted(map(asked, again.seen)) == sorted([*range(50, 100), *range(100)])
    resumed, second = evalkit.show("long")
    (unbroken,) = evaluate(again, 100)
    assert resumed.accuracy == second.accuracy == unbroken.accuracy
    assert resumed.accuracy.correct == 80
    assert resumed.status == "complete"
    assert resumed.requests.sent == 100
    assert second.concurrency == 8
    rows = stored("run_id = 1")
    assert resumed.duration < max(row["end_time"] for row in rows) - min(row["start_time"] for row in rows)
    assert len({row["prompt_id"] for row in rows}) == 100


def test_resume_refuses_other_settings(serve):
    server = serve(lambda seen: right(seen) if asked(seen) else error(400, "no"))
    evaluate(server, 5, headers={"X-Team": "a-long-secret"})
    again = {"resume": 1, "headers": {"X-Team": "a-long-secret"}}
    for name, value in {
        "temperature": 0.5,
        "few_shot": 1,
        "limit": 3,
        "parallel": 2,
        "max_tokens": 9,
        "model": "x",
    }.items():
        with pytest.raises(evalkit.EvalkitError, match=r"settings differ|server now has x"):
            evalkit.evaluate(**again, **{name: value})
    with pytest.raises(evalkit.EvalkitError, match="Give --headers again"):
        evalkit.evaluate(resume=1)
    Path("rows.jsonl").write_text(Path("rows.jsonl").read_text().replace('"answer": 3', '"answer": 4'))
    with pytest.raises(evalkit.EvalkitError, match="other references"):
        evalkit.evaluate(**again)
    sums(6)
    with pytest.raises(evalkit.EvalkitError, match="other samples"):
        evalkit.evaluate(**again)
    assert len(server.seen) == 5
    evaluate(server, 5, **again, temperature=0, parallel=1, model="m")
    assert len(server.seen) == 6


@pytest.mark.parametrize(("lacking", "warned"), [(1, False), (6, True)])
def test_many_replies_with_no_answer_are_warned_of(serve, lacking, warned):
    (made,) = evaluate(serve(lambda seen: says("I would rather not say.") if asked(seen) < lacking else right(seen)))
    messages = [warning.message for warning in made.warnings if warning.code == "no_answer"]
    assert len(messages) == warned
    assert all("6 of 20" in message and "I would rather not say." in message for message in messages)


def test_an_earlier_version_of_a_task_is_named_and_scored_again_on_resuming(serve, monkeypatch):
    server = serve(lambda seen: says(f"#### {asked(seen) + 1}^2") if asked(seen) else error(400, "no"))
    with monkeypatch.context() as earlier:
        earlier.setattr(Gsm8k, "version", 1)
        earlier.setattr(Gsm8k, "score", lambda *_: Score("lifted", 1))
        (old,) = evaluate(server, 5)
    evaluate(server, 5)
    assert f"gsm8k version 1 against gsm8k version {Gsm8k.version}" in " ".join(
        run("compare", 1, 2, status=1).stdout.split()
    )
    (resumed,) = evalkit.evaluate(resume=1, quiet=True)
    assert old.accuracy.correct == 4
    assert resumed.accuracy.correct == 0
    assert "version" not in run("compare", 1, 2, status=1).stdout


def test_rescoring_sends_nothing(serve):
    server = serve(lambda seen: says(f"It is {asked(seen) + 1}"))
    (made,) = evaluate(server, 4, task="qa")
    server.stop()
    Path("rows.jsonl").rename("moved.jsonl")
    assert "4 of 4 scores changed" in run("eval", "--rescore", "latest", "--match", "contains").stderr
    assert made.accuracy.score == 0
    assert evalkit.show()[0].accuracy.score == 1
    assert json.loads(run("show", "--config").stdout)["match"] == "contains"
    Path("moved.jsonl").write_text(Path("moved.jsonl").read_text().replace('"answer": 3', '"answer": 9'))
    assert evalkit.evaluate(rescore=1, dataset_path="moved.jsonl")[0].accuracy.score == 0.75
    assert query("select value from run_metrics where metric = 'accuracy' and stat = 'score'") == [{"value": 0.75}]
    with pytest.raises(evalkit.EvalkitError, match="settings differ"):
        evalkit.evaluate(rescore=1, temperature=1)


def test_without_stored_text_there_are_scores_and_no_text(serve):
    (made,) = evaluate(serve(right), 3, store_text="none")
    assert made.accuracy.score == 1
    assert query("select distinct reference, prediction, details from scores") == [
        dict.fromkeys(["reference", "prediction", "details"])
    ]
    with pytest.raises(evalkit.EvalkitError, match="kept too little"):
        evalkit.evaluate(rescore=1)


@pytest.mark.parametrize("reply", ["The", "yes, surely", ""])
def test_a_server_that_ignores_the_mask_is_not_scored(serve, gpt2, reply):
    rows = write_rows([{"text": f"t{n}", "label": ["yes", "no"][n % 2]} for n in range(4)], "labels.jsonl")
    options = {"task": "classify", "dataset_path": rows, "constrain": True, "tokenizer_path": gpt2}
    runs = evaluate(server := serve(says(reply, finish="length")), **options)
    assert "ignores allowed_token_ids" in runs.problems[0]
    assert runs[0].warns("mask_ignored")
    assert runs[0].accuracy.correct == 0 < runs[0].accuracy.unanswered == runs[0].accuracy.total
    with pytest.raises(evalkit.EvalkitError, match="does not send the labels"):
        evaluate(server, api="anthropic", **options)


def test_a_scorer_that_fails_loses_no_reply(serve):
    Path("mine.py").write_text(
        "from evalkit.plugin import Sample, Score, Task, register\n"
        "@register('mine')\n"
        "class Mine(Task):\n"
        "    def load(self, context): return [Sample('1', '2')]\n"
        "    def score(self, answer, reference, details): return Score('x', float('nan'))\n"
    )
    runs = evaluate(serve(right), task="mine", plugin="mine.py", dataset_path=None)
    assert "could not score a reply" in runs.problems[0]
    assert stored()[0]["output"] == "#### 2"


def test_scores_reach_frames_exports_and_configs(serve):
    (made,) = evaluate(server := serve(mostly_right), limit=10)
    results = evalkit.open_results()
    assert results.scores().score.mean() == results.runs()["accuracy.score"][0] == made.accuracy.score
    assert results.plot_accuracy().axes[0].lines[0].get_ydata() == [100 * made.accuracy.score]
    assert len(run("export", "--table", "scores", "--format", "jsonl").stdout.splitlines()) == 10
    run("export", "--table", "scores", "--output", "scores.parquet")
    Path("again.json").write_text(run("show", 1, "--config").stdout)
    plan = run("eval", "--config", "again.json", "--dry-run").stdout
    assert "concurrency 1 10 " in " ".join(plan.split())
    assert len(server.seen) == 10
    assert evalkit.evaluate(config="again.json")[0].workload_hash == made.workload_hash
    assert results.compare(1, 2).levels[0].accuracy.identical == 1
    assert "Score" in run("runs").stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("eval", "Name a --task: aime"),
        ("eval --task gsm", "Did you mean gsm8k?"),
        ("eval --task gsm8k --number 5", "Use --limit"),
        ("eval --task gsm8k --match f1", "an option of --task qa"),
        ("eval --task gsm8k --min-score 80", "80% or 0.8"),
        ("perf --task gsm8k", "an option of `evalkit eval`"),
    ],
)
def test_likely_mistakes(words, message):
    assert message in run(*words.split(), status=2).stderr


def test_a_slow_scorer_holds_up_no_request_and_may_use_signals(serve):
    Path("slow.py").write_text("""
import pathlib, signal, time
from evalkit.plugin import Sample, Score, Task, register

@register("slow")
class Slow(Task):
    def load(self, context):
        return [Sample(str(n), "a") for n in range(600)]

    def score(self, answer, reference, details):
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        while not pathlib.Path("all sent").exists():
            time.sleep(0.01)
        return Score("a", 1.0)
""")

    def answer(seen):
        if seen.prompt == "599":  # far more than are built ahead
            Path("all sent").touch()
        return says("a")

    done = run("eval", "--url", serve(answer).url, "--plugin", "slow.py", "--task", "slow")
    assert "600 of 600 right" in done.stdout
