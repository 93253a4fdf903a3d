"""An eval's default cap grows for replies that need it, and a score that lacks too many replies is a range."""

import json
import os
import signal
import time

import pytest

import evalkit
from tests.support.processes import query, run, started, stored, wait_for
from tests.support.questions import asked, evaluate, flags, prose, right, stream
from tests.support.scripted import Reply, error, event, says, whole
from tests.support.sources import write_rows

CUT = {"finish_reason": "length"}


class Model:
    """Writes `size(question)` tokens and then the right answer, unless the cap comes first."""

    def __init__(self, size, field="reasoning_content", words=prose, refusal=lambda cap: None):
        self.size, self.field, self.words, self.refusal, self.tokens = size, field, words, refusal, 0

    def __call__(self, seen):
        cap, size = seen.body["max_tokens"], self.size(asked(seen))
        if refusal := self.refusal(cap):
            return error(400, refusal) if isinstance(refusal, str) else refusal
        self.tokens += min(size, cap)
        work = {self.field: "".join(self.words(min(size, cap)))} if self.field else {}
        answer, end = ([], CUT) if size >= cap else ([f"\n#### {asked(seen) + 1}"], {"finish_reason": "stop"})
        if seen.body["stream"]:
            return stream([work, *answer], end=end, tokens=min(size + 1, cap))
        message = work | {"content": work.get("content", "") + "".join(answer)}
        return whole({"choices": [{"message": message} | end]})


def looping(size):
    return ([" I", " add", " one", " more."] * size)[:size]


def caps(server):
    return [seen.body["max_tokens"] for seen in server.seen]


def test_a_sampled_reply_is_drawn_only_once(serve):
    server = serve(Model(lambda n: 5000, refusal=lambda cap: "max_tokens is over 8192" if cap > 8192 else None))
    (made,) = evaluate(server, 3, temperature=0.7)
    assert made.accuracy.score == 1
    assert [cap for cap in caps(server) if cap > 16] == [32_768, 8192, 8192, 8192]


@pytest.mark.parametrize(
    ("field", "options"),
    [
        *(("reasoning_content", options) for options in ({}, {"parallel": 4}, {"stream": False})),
        *(("content", options) for options in ({"parallel": 4}, {"stream": False}, {"retries": 0})),
    ],
    ids=str,
)
def test_a_reply_that_needs_room_gets_it(serve, field, options):
    (made,) = evaluate(serve(Model(lambda n: [100, 5000, 30_000][n % 3], field)), 6, **options)
    assert (made.accuracy.score, made.accuracy.cut_off, made.accuracy.range) == (1, 0, None)


def test_hidden_reasoning_gets_room_and_later_questions_begin_with_it(serve):
    (made,) = evaluate(server := serve(Model(lambda _: 9000, field=None)), 4)
    assert (made.accuracy.score, caps(server)) == (1, [2048, *[32_768] * 4])


@pytest.mark.parametrize(
    ("limit", "refusal"),
    [
        (16_384, "max_tokens is too large: 32768. This model supports at most 16384 completion tokens."),
        (8100, "This model's maximum context length is 8192 tokens. However, you requested 32790 tokens."),
        (9000, "Bad request."),
        (29_000, error(429, "Request too large on tokens per min (TPM): Limit 30000, Requested 32778.")),
        (8192, error(500, "Upstream error: max_tokens must be at most 8192.")),
        (8192, Reply([event({"error": {"message": "max_tokens must be at most 8192."}})])),
    ],
)
def test_it_gets_what_the_server_allows(serve, limit, refusal):
    server = serve(Model(lambda _: 7500, refusal=lambda cap: cap > limit and refusal))
    (made,) = evaluate(server, 10, slo="latency<=60s")
    assert (made.accuracy.score, made.requests.failed, made.slo.passed) == (1, 0, True)
    assert made.requests.cancelled <= 4


@pytest.mark.parametrize(
    ("limit", "refusal"), [(1024, "`max_new_tokens` must be <= 1024."), (2000, "The context length is 2048 tokens.")]
)
def test_the_cap_goes_down_to_a_limit_that_the_server_names(serve, limit, refusal):
    (made,) = evaluate(serve(Model(lambda _: 900, refusal=lambda cap: cap > limit and refusal)), 10)
    assert (made.accuracy.score, made.requests.cancelled) == (1, 1)


@pytest.mark.parametrize(
    "passing",
    [error(429, "Reduce the maximum tokens, or try later. Limit: 8000."), error(500, "context deadline exceeded")],
)
def test_a_passing_failure_does_not_lower_the_cap(serve, passing):
    server = serve(Model(lambda _: 30_000, refusal=lambda _: len(server.seen) == 2 and passing))
    assert evaluate(server, 1)[0].accuracy.score == 1


def test_a_context_that_was_learnt_does_not_starve_a_long_prompt(serve):
    rows = [{"question": "What is 0 + 1?" + " Think." * (n * 2500), "answer": 1} for n in range(3)]
    refusal = "The context length is 8192 tokens."
    server = serve(Model(lambda _: 3000 if len(server.seen) < 4 else 500, refusal=lambda cap: cap > 8100 and refusal))
    (made,) = evaluate(server, dataset_path=write_rows(rows, "long.jsonl"))
    assert (made.accuracy.correct, min(caps(server))) == (3, 2048)


def counting(size):
    return [f' {{"step": {n}, "sum": {n**3 % 99991}}},' for n in range(size)]


def test_an_early_ramble_takes_no_room_from_later_answers(serve):
    server = serve(Model(lambda _: 10**6 if len(server.seen) <= 3 else 3000, "content"))
    assert evaluate(server, 10)[0].accuracy.correct == 9


def test_a_long_list_is_no_loop(serve):
    assert evaluate(serve(Model(lambda _: 3000, "content", counting)), 4)[0].accuracy.score == 1


def test_one_answer_that_counts_on_for_ever_does_not_dwarf_a_small_eval(serve):
    model = Model(lambda n: 100 if n else 10**6, "content", counting)
    evaluate(serve(model), 12)
    assert model.tokens < 4 * (11 * 100 + 2048)


def test_a_listed_context_is_not_exceeded(serve):
    server = serve(Model(lambda n: 3000 if n else 9000))
    server.pages["/v1/models"] = lambda: whole({"data": [{"id": "m", "max_model_len": 4096}]})
    (made,) = evaluate(server, 4, no_test_connection=False)
    assert (made.accuracy.correct, made.accuracy.cut_off) == (3, 1)
    assert 3900 < max(caps(server)) < 4096


def test_a_server_that_allows_no_more_leaves_the_reply_cut_off(serve):
    (made,) = evaluate(serve(Model(lambda _: 5000, refusal=lambda cap: cap > 2048 and "No.")), 3)
    assert (made.accuracy.cut_off, made.accuracy.unanswered) == (3, 0)


@pytest.mark.parametrize("options", [{"max_tokens": 2048}, {"extra_args": {"max_tokens": 1000}}])
def test_a_cap_that_is_given_stays(serve, options):
    evaluate(server := serve(Model(lambda _: 5000)), 2, **options)
    assert len(server.seen) == 2


@pytest.mark.parametrize(
    ("field", "words", "most"), [("content", looping, 1), ("reasoning_content", looping, 3), ("content", prose, 6)]
)
@pytest.mark.parametrize("parallel", [1, 16])
def test_replies_that_never_end_do_not_make_an_eval_much_longer(serve, field, words, most, parallel):
    model = Model(lambda n: 200 if n % 3 else 10**6, field, words)
    (made,) = evaluate(serve(model), 60, parallel=parallel)
    assert made.accuracy.correct == 40
    assert model.tokens <= most * (40 * 200 + 20 * 2048)
    assert (made.accuracy.range is None) == (most == 1)  # an answer that loops is wrong, with any cap


def test_a_judge_that_reasons_gets_room_too(serve):
    def judge(seen):
        thought = {"reasoning_content": "".join(prose(50))}
        if seen.body["max_tokens"] < 5000:
            return stream([thought], end=CUT, tokens=seen.body["max_tokens"])
        return stream([thought, "correct"], tokens=5000)

    (made,) = evaluate(serve(right), 2, judge_url=serve(judge).url)
    assert (made.accuracy.unscored, made.accuracy.score) == (0, 1)


@pytest.mark.parametrize("lacking", [says("So far", "length"), error(400, "No.")], ids=["cut off", "failed"])
def test_a_score_that_lacks_too_many_replies_is_a_range_and_passes_no_gate(serve, lacking):
    server = serve(lambda seen: right(seen) if asked(seen) % 4 else lacking)
    for _ in range(2):
        told = run(*flags(server, 60), "--parallel", 8, "--min-score", 0.5, status=1).stdout
    assert "between 75.0% and 100.0%" in told
    assert evalkit.show(1)[0].accuracy.range == (0.75, 1)
    assert "anywhere from 75.0% to 100.0%" in evalkit.Results().compare(1, 2).message
    for _ in range(2):
        evaluate(serve(right), 60)
    assert "anywhere from 75.0% to 100.0%" in evalkit.Results().compare(3, 2).message  # though it fails
    table = run("compare", 3, 4, "--max-drop", 1, status=1).stdout.splitlines()
    assert next(line for line in table if line.startswith("accuracy.score %")).endswith("inconclusive")


def test_a_few_missing_replies_stay_within_the_interval(serve):
    odd = {0: says("So far", "length"), 1: error(400, "No.")}
    runs = evaluate(
        serve(lambda seen: odd.get(asked(seen)) or (right(seen) if asked(seen) % 5 else says("0"))), 100, min_score=0.7
    )
    assert (runs[0].accuracy.range, runs.problems) == (None, [])


SLOW, STUCK = r"^(\w+\s?)*$", "a reply on which the pattern backtracks for longer than anyone would wait!"


@pytest.fixture
def impatient(monkeypatch):
    """Give up sooner on the scores that follow one that ran out of time. It is a limit on the CPU's time."""
    monkeypatch.setattr("evalkit.commands.eval.scoring._LEAST_SECONDS", 0.08)


def slow_patterns(serve, task, count):
    """Return the flags of an eval in which every other reply takes for ever to score."""
    column = {"schema": {"type": "string", "pattern": SLOW}} if task == "json_schema" else {"answer": SLOW}
    rows = write_rows([{"question": f"Say {n}."} | column for n in range(count)])
    wrapped = json.dumps if task == "json_schema" else str
    server = serve(lambda seen: says(wrapped(STUCK if asked(seen) % 2 else "fine")))
    words = ["eval", "--url", server.url, "--task", task, "--dataset-path", rows, "--no-test-connection"]
    return server, words + (["--match", "regex"] if task == "qa" else [])


@pytest.mark.parametrize("task", ["qa", "json_schema"])
@pytest.mark.usefixtures("impatient")
def test_a_slow_pattern_costs_only_its_own_score(serve, task):
    told = run(*slow_patterns(serve, task, 16)[1], "--score-timeout", 1, "--min-score", 0.1, "--json", "-", status=1)
    (made,) = json.loads(told.stdout)["runs"]
    half = made["accuracy"]["total"] // 2
    assert [made["accuracy"][name] for name in ("correct", "timed_out", "range")] == [half, half, [0.5, 1]]
    assert "slow_scoring" in [warning["code"] for warning in made["warnings"]]


@pytest.mark.parametrize("signals", [1, 2])
@pytest.mark.usefixtures("impatient")
def test_replies_are_stored_while_a_score_hangs_and_resume_scores_them(serve, signals):
    server, words = slow_patterns(serve, "qa", 16)
    with started(*words, "--score-timeout", {1: 3, 2: 600}[signals], "--parallel", 4) as process:
        wait_for(lambda: len(server.seen) == 16 and stored("output like '%backtracks%'"))
        for _ in range(signals):
            os.kill(process.pid, signal.SIGINT)
            time.sleep(0.3)
        assert process.wait(60) == 130
    assert len(query("select * from scores")) < 16
    kept = len(stored("status = 'ok'"))  # on a busy machine, the first score hangs before the last reply has come
    (made,) = evalkit.evaluate(resume=1, score_timeout=1, quiet=True)
    assert len(server.seen) == 16 + (16 - kept)
    assert (made.status, made.accuracy.correct, made.accuracy.total) == ("complete", 8, 16)
