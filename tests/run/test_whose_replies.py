"""Replies that broke off, or that came from a cache, a loop or another model. None passes a gate."""

import base64
import json
import math
import random
import re
import struct
import uuid
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest

import evalkit
from evalkit.analysis.reply_origin import is_same_model
from evalkit.load.endings import ending_of, repetition
from evalkit.load.repairs import without_repeats
from tests.support.processes import run, stored
from tests.support.questions import asked, evaluate, prose, right, stream
from tests.support.scripted import Reply, error, usage, whole
from tests.support.sources import write_rows

FAILURES = [
    {"finish_reason": "insufficient_system_resource"},
    {"finish_reason": "network_error"},
    {"finish_reason": "stop", "native_finish_reason": "network_error"},
]


def warning(made, code):
    return next(one.message for one in made.warnings if one.code == code)


@pytest.mark.parametrize(
    ("kind", "reasons"),
    [
        ("failed", "error abort engine_overloaded MALFORMED_FUNCTION_CALL serverError timeout RESOURCE_EXHAUSTED"),
        ("filtered", "content_filter SAFETY recitation guardrail_intervened refusal sensitive PROHIBITED_CONTENT"),
        ("length", "length MAX_TOKENS max_output_tokens model_length model_context_window_exceeded"),
        ("normal", "stop STOP eos_token end_turn stop_sequence tool_calls tool_use completed function_call"),
        ("unknown", "OTHER banana terror FINISH_REASON_UNSPECIFIED"),
    ],
)
def test_a_finish_reason_is_read_by_its_words(kind, reasons):
    assert {reason: ending_of(reason) for reason in reasons.split()} == dict.fromkeys(reasons.split(), kind)


@pytest.mark.parametrize("end", FAILURES, ids=str)
def test_a_reply_that_broke_off_fails_and_is_asked_again(serve, end):
    broken = set()

    def answer(seen):
        if asked(seen) % 4 or asked(seen) in broken:
            return right(seen)
        broken.add(asked(seen))
        return stream(["We", " begin"], end=end)

    (made,) = evaluate(serve(answer), 12, parallel=4)
    assert (made.accuracy.score, made.requests.failed) == (1, 3)
    assert [(group.kind, group.count) for group in made.failures] == [("server", 3)]


@pytest.mark.parametrize("reason", ["insufficient_system_resource", "content_filter"])
def test_a_reply_that_broke_off_meets_no_slo(serve, perf, reason):
    turns = count()
    server = serve(lambda _: stream(prose(8)) if next(turns) % 4 else stream(prose(2), end={"finish_reason": reason}))
    runs = perf(server, number=40, output_tokens=8, slo="latency<=20s", fail_on_slo=True)
    assert (runs[0].slo.attainment, bool(runs.problems), runs[0].warns("short_output")) == (0.75, True, False)


def test_a_filtered_reply_is_cut_off_and_an_unknown_ending_is_named(serve):
    ends = {0: "content_filter", 1: "banana"}
    server = serve(
        lambda seen: stream(
            [f"#### {asked(seen) + 1}" if asked(seen) % 4 else "So 1"],
            end={"finish_reason": ends.get(asked(seen) % 4, "stop")},
        )
    )
    (made,) = evaluate(server, 40)
    assert (made.accuracy.cut_off, made.accuracy.range) == (10, (0.75, 1))
    assert made.finish_reasons == {"stop": 20, "content_filter": 10, "banana": 10}
    assert re.search("10 content_filter.*10 banana", warning(made, "unusual_endings"))
    assert not made.warns("cut_off")  # whose cure is a higher cap


def test_an_answer_that_is_only_in_the_reasoning_points_to_the_parser(serve):
    server = serve(stream([{"reasoning_content": "They add up."}, {"reasoning_content": "\n#### 12"}]))
    (made,) = evaluate(server, 3)
    assert made.accuracy.score == 0
    assert re.search("reasoning only.*#### 12.*reasoning parser", warning(made, "no_answer"))
    assert "#### 12" in run("show", "--wrong").stdout


def test_each_error_has_its_own_count_and_cure(serve, perf):
    turns = count()

    def answer(_):
        turn = next(turns)
        too_long = error(400, f"The maximum context length is 512, and you asked for {600 + turn}.")
        return [too_long, too_long, error(429, "Slow down."), error(504, "Gone.")][turn % 4]

    (made,) = perf(serve(answer), number=12)
    assert sorted((group.example[:8], group.count) for group in made.failures) == [
        ("HTTP 400", 6),
        ("HTTP 429", 3),
        ("HTTP 504", 3),
    ]
    assert re.search("For 6: The prompt and.*For 3: The server limits.*For 3: A proxy", warning(made, "failures"))


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ("gpt-4o", "gpt-4o-2024-08-06", True),
        ("meta-llama/Llama-3.1-8B-Instruct", "/models/Meta-Llama-3.1-8B-Instruct-Q4_K_M.gguf", True),
        ("claude-3-5-sonnet-latest", "claude-3-5-sonnet-20241022", True),
        ("smol", "smol:latest", True),
        ("gpt-4o", "gpt-4o-mini", False),
        ("claude-sonnet-4-0", "claude-sonnet-4-20250514", True),
        ("claude-sonnet-4-5", "claude-sonnet-4", False),
        ("llama-3-8b-sql-lora", "llama-3-8b", False),
        ("Qwen2.5-Coder-7B-Instruct", "Qwen2.5-7B-Instruct", False),
        ("gpt-4", "gpt-4o", False),
        ("llama-3-8b", "llama-3.1-8b", False),
        ("gpt-4o-2024-05-13", "gpt-4o-2024-08-06", False),
    ],
)
def test_which_names_are_of_one_model(one, other, same):
    assert is_same_model(one, other) == is_same_model(other, one) == same


@pytest.mark.parametrize(
    ("model", "listed", "named", "passes"),
    [
        ("big-70b", ["tiny-1b"], "tiny-1b", False),
        ("big-70b", ["big-70b"], "tiny-1b", False),
        ("llama-3", ["mistral"], "mistral", False),
        ("big", ["big", "tiny"], "tiny", False),
        ("gpt-4o", ["gpt-4o", "gpt-4o-2024-08-06"], "gpt-4o-2024-08-06", True),
        ("my-deployment", ["my-deployment"], "gpt-4o", True),
        ("gpt-4o", ["gpt-4o"], "gpt-4o-mini-2024-07-18", False),
        ("gpt-5", ["gpt-5"], "gpt-5.1", False),
        ("deepseek-r1", ["deepseek-r1"], "deepseek-r1-distill-llama-70b", False),
        ("us.anthropic.claude-sonnet-4-20250514-v1:0", [], "claude-sonnet-4-20250514", True),
        ("prod4", ["gpt-4o-2024-11-20", "o3"], "gpt-4o-2024-11-20", True),
        ("default", ["smol.gguf"], "smol.gguf", True),
    ],
)
def test_another_model_is_shown_and_only_an_alias_passes(serve, model, listed, named, passes):
    server = serve(lambda _: stream(prose(8), model=named), models=listed)
    words = ["perf", "--url", server.url, "--model", model, "--output-tokens", 8, "--slo", "latency<=20s"]
    told = run(*words, status=0 if passes else 1).stdout
    assert f"Answered by  {named}" in told
    assert ("other_model" in told) != passes
    assert {row["reply_model"] for row in stored()} == {named}


def test_a_gateway_that_falls_back_gets_a_score_for_each_model(serve):
    def answer(seen):
        fell_back = asked(seen) % 2
        return stream(["#### 0" if fell_back else f"#### {asked(seen) + 1}"], model="tiny" if fell_back else "m")

    runs = evaluate(serve(answer), 40, min_score=0.1)
    assert {group.name: group.score for group in runs[0].accuracy.by_reply_model} == {"m": 1, "tiny": 0}
    assert {group.name: group.requests.ok for group in runs[0].by_reply_model} == {"m": 20, "tiny": 20}
    assert "another model answered" in runs.problems[0]


def test_a_candidate_that_names_another_model_than_its_baseline_does_not_pass(serve):
    for named in ("m", "other"):
        evaluate(serve(lambda seen, named=named: stream([f"#### {asked(seen) + 1}"], model=named)), 20, parallel=8)
    assert "replies name other" in " ".join(evalkit.Results().compare(1, 2).blockers)


class Gateway:
    """Replays a reply at once, under its first id."""

    def __init__(self, new_id):
        self.new_id, self.cache = new_id, {}

    def __call__(self, seen):
        key = seen.prompt, seen.body["max_tokens"]
        pace = {} if key in self.cache else {"wait": 0.3, "gap": 0.01}
        words, response_id = self.cache.setdefault(key, (prose(key[1]), self.new_id()))
        return stream(words, id=response_id, **pace)


IDS = {"long": lambda: f"chatcmpl-{uuid.uuid4().hex}", "short": lambda ids=count(): f"c{next(ids)}"}  # noqa: B008


@pytest.mark.parametrize("ids", IDS)
@pytest.mark.parametrize("other_database", [False, True])
def test_a_replayed_run_passes_no_gate(serve, ids, other_database):
    Path("prompts.txt").write_text("".join(f"Write on topic {n}.\n" for n in range(24)))
    words = ["perf", "--url", serve(Gateway(IDS[ids])).url, "--dataset-path", "prompts.txt", "--output-tokens", 12]
    words += ["--parallel", 8, "-n", 24, "--slo", "latency<=20s"]
    run(*words, "--db", "a.db")
    if other_database:
        run(*words, "--db", "b.db")
        assert "a cache replayed" in " ".join(run("compare", "a.db", "b.db", status=1).stdout.split())
    else:
        (made,) = json.loads(run(*words, "--db", "a.db", "--json", "-", status=1).stdout)["runs"]
        assert (made["requests"]["replayed"], made["tpot"], made["blockers"]) == (24, None, ["replayed"])


def test_one_prompt_that_a_cache_answers_is_no_sample_of_the_model(serve):
    server = serve(Gateway(IDS["long"]))
    for database, replayed in (("a.db", 20), ("b.db", 20)):  # the second never sees the model's own reply
        (made,) = evalkit.perf(url=server.url, prompt="A story.", output_tokens=12, db=database, quiet=True)
        assert (made.requests.replayed, made.latency) == (replayed, None)


@pytest.mark.parametrize("new_id", [lambda: "chatcmpl-5f2d0c8e41b94a7d0011", lambda: f"chatcmpl-{random.randrange(3)}"])
def test_ids_that_recur_at_the_usual_pace_are_no_cache(serve, new_id):
    server = serve(lambda _: stream(["Once", " upon", " a", " time"], wait=0.1, gap=0.02, id=new_id()))
    for _ in range(2):
        (made,) = evalkit.perf(url=server.url, prompt="A story.", number=12, parallel=4, quiet=True)
        assert (made.requests.replayed, made.blockers) == (0, [])
    assert not [reason for reason in evalkit.Results().compare(1, 2).blockers if "cache" in reason]


@pytest.mark.parametrize(
    ("header", "replayed"),
    [
        ({"x-cache": "HIT"}, 2),
        ({"x-cache": "TCP_HIT"}, 2),
        ({"x-cache-hit": "true"}, 2),
        ({"x-cache-hit": "false"}, 0),
        ({"x-cache": "Miss from cloudfront"}, 0),
        ({"x-prefix-cache": "hit"}, 0),
    ],
)
def test_a_gateways_header_tells_of_a_replay(serve, perf, header, replayed):
    (made,) = perf(serve(Reply(stream(["a"]).steps, headers=header)), number=2)
    assert made.requests.replayed == replayed


def speculating(tokens, accepted):
    def answer(seen):
        reply = tokens(seen.body["max_tokens"])
        chunks = reply[:1] + ["".join(reply[at : at + accepted]) for at in range(1, len(reply), accepted)]
        return stream(chunks, wait=0.03, gap=0.004, end={"finish_reason": "length"}, tokens=len(reply))

    return answer


def one_token(size):
    return [" la"] * size


def sometimes_a_phrase(size):
    return (prose(3) * size)[:size] if random.random() < 0.3 else prose(size)


def always_a_phrase(size):
    return (prose(3) * size)[:size]


@pytest.mark.parametrize(
    ("baseline", "candidate", "blocked"),
    [
        (prose, one_token, True),
        (prose, always_a_phrase, True),
        (prose, lambda size: (prose(13) * size)[:size], True),
        (prose, lambda size: [*prose(24), *"!" * (size - 24)], True),
        (sometimes_a_phrase, one_token, True),
        (always_a_phrase, one_token, True),
        (sometimes_a_phrase, sometimes_a_phrase, False),
        (one_token, one_token, False),
    ],
)
def test_a_loop_is_judged_against_the_baseline(serve, perf, baseline, candidate, blocked):
    for tokens in (baseline, candidate):
        number = 120 if tokens is sometimes_a_phrase else 24  # only its fraction of loops is up to chance
        (made,) = perf(serve(speculating(tokens, 6)), output_tokens=64, ignore_eos=True, parallel=8, number=number)
        assert not made.warns("looping")
    assert any("loop" in reason for reason in evalkit.Results().compare(1, 2).blockers) == blocked


def test_a_server_that_loops_does_not_win_ab(serve):
    sound, broken = serve(speculating(prose, 2)), serve(speculating(one_token, 6))
    words = ["--dataset", "varied", "--output-tokens", 48, "--parallel", 4, "-n", 64]
    told = " ".join(run("ab", sound.url, broken.url, *words, status=1).stdout.split())
    assert "100% of the candidate's replies loop" in told
    assert evalkit.show(2)[0].warns("looping")


def floats(*values):
    return base64.b64encode(struct.pack(f"{len(values)}f", *values)).decode()


@pytest.mark.parametrize(
    ("vector", "ok"),
    [
        *[(vector, 1) for vector in ([0.5, -1e-9, 2], [[0.5], [1]], floats(0.5, 1))],
        *[(vector, 0) for vector in ([None] * 4, [math.nan, 1], [[], []], ["a", "b"], "error", {"a": 1}, 12345.0)],
        (floats(math.nan, 1), 0),
    ],
    ids=str,
)
def test_an_embedding_must_hold_numbers(serve, perf, vector, ok):
    (made,) = perf(serve(whole({"data": [{"embedding": vector}]})), api="openai_embedding", number=1)
    assert (made.requests.ok, made.requests.failed) == (ok, 1 - ok)


def test_chunks_that_repeat_the_text_are_taken_out_wherever_they_come():
    draws = random.Random(0)
    for _ in range(500):
        new = [
            f" {word}{draws.randrange(99)}"
            for word in draws.choices(["the", "a", "river", "of"], k=draws.randint(5, 30))
        ]
        repeating = {draws.randrange(4, len(new)), *draws.sample(range(1, len(new)), draws.randint(0, 3))}
        sent = ["".join(new[: at + 1]) if at in repeating else piece for at, piece in enumerate(new)]
        assert without_repeats(sent) == new
        assert without_repeats(new) is None


@pytest.mark.parametrize(
    "pieces", [["1", "0", "10", "1"], ["ha ", "ha ", "ha ha ", "ha ha ha ha ", "!"], ["No. ", "No. ", "No"]]
)
def test_a_models_own_repeats_stay(pieces):
    assert without_repeats(pieces) is None


def test_one_word_that_the_last_chunk_repeats():
    assert without_repeats(["Par", "is", "Paris"]) == ["Par", "is", ""]


def test_a_loop_is_found_whatever_its_period_and_a_list_is_none():
    def repeats(text):
        return repetition(SimpleNamespace(reasoning="", text=text, tool_calls=[]))

    draws = random.Random(0)
    for _ in range(300):
        unit, times = "".join(prose(draws.randint(1, 60))), draws.randint(5, 20)
        opening = "".join(prose(draws.randint(0, len(unit) // 5)))
        assert times - 2 <= repeats(opening + unit * times + unit[: draws.randrange(len(unit))]) <= times + 1
    assert repeats(json.dumps([{"id": n, "status": "active"} for n in range(500)])) == 1


def test_a_stream_in_which_some_chunks_repeat_is_scored_rightly(serve):
    (made,) = evaluate(serve(stream(["So", " it is", "So it is\n####", " 1", "So it is\n#### 1"])), 1)
    assert (made.accuracy.score, stored()[0]["output"]) == (1, "So it is\n#### 1")


def counting_all_as_cached(seen):
    size = len(seen.prompt.split()) + 5
    steps = stream(prose(seen.body["max_tokens"])).steps
    return Reply([*steps[:-1], usage(seen.body["max_tokens"], size, prompt_tokens_details={"cached_tokens": size - 1})])


@pytest.mark.parametrize("of_a_file", [False, True])
def test_a_cache_cannot_hold_what_was_never_sent(serve, of_a_file):
    rows = [{"prompt": "".join(prose(400))} for _ in range(30)]
    options = {"dataset_path": write_rows(rows)} if of_a_file else {}
    url = serve(counting_all_as_cached).url
    (made,) = evalkit.perf(url=url, output_tokens=4, slo="ttft<=20s", quiet=True, **options)
    assert (made.prefix_cache.cached, made.slo.passed) == (None, True)
    assert (made.warns("cache_hits"), made.warns("cache_miscounted")) == (False, True)
