"""What hosted APIs do: limit the rate, run out of credit, refuse fields, and want their signatures back."""

import json
from collections import Counter
from pathlib import Path

import pytest

import evalkit
from evalkit.load import retries
from evalkit.load.record import Failure, Record
from tests.support.processes import run
from tests.support.questions import evaluate, flags, right, stream
from tests.support.scripted import Reply, error, event, whole
from tests.support.sources import write_rows

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
PENALTIES = {"repetition_penalty": 1, "repeat_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0}


def refusal(status, **fields):
    return Reply([json.dumps({"error": fields}).encode()], status, "application/json")


def test_an_eval_retries_as_often_as_outlasts_a_minutes_rate_limit(serve):
    """tests/load/test_pacer.py lets the minute pass."""
    attempts = Counter()

    def limited(seen):
        attempts[seen.prompt] += 1
        return right(seen) if attempts[seen.prompt] > retries.USUAL_RETRIES else error(429, "Too many this minute.")

    (made,) = evaluate(serve(limited), 8, parallel=8)
    assert (made.accuracy.score, made.status) == (1, "complete")


def test_a_retry_is_not_used_up_when_others_take_the_new_minutes_room():
    limited = Record(0, False, 0, 0, failure=Failure("http", "Too many."), http_status=429)
    alone, among_others = retries.Retries(3), retries.Retries(3)
    assert [alone.wait(limited) is None for _ in range(4)] == [False, False, False, True]
    assert None not in [among_others.wait(limited, answered) for answered in range(10)]
    assert among_others.wait(limited, 9) is None


@pytest.mark.usefixtures("no_backoff")
def test_the_probe_waits_for_a_rate_limit_too(serve):
    server = serve(lambda seen: right(seen) if len(server.seen) > 1 else error(429, "Too many."))
    assert evaluate(server, 2, no_test_connection=False)[0].accuracy.score == 1


@pytest.mark.parametrize(
    "spent",
    [
        refusal(429, message="You exceeded your current quota.", code="insufficient_quota"),
        refusal(400, message="Your credit balance is too low to access the API."),
        refusal(403, message="Your team doesn't have any credits yet."),
        Reply([event({"error": {"message": "Insufficient balance."}})]),
        refusal(402, message="Payment required."),
        refusal(429, message="Rate limit reached on requests per day (RPD)."),
        Reply([b"{}"], 429, headers={"Retry-After": "86400"}),
    ],
)
def test_a_spent_quota_stops_the_run_for_resume(serve, spent):
    server = serve(
        lambda seen: (
            Reply([0.05, *spent.steps], spent.status, headers=spent.headers) if len(server.seen) > 4 else right(seen)
        )
    )
    told = " ".join(run(*flags(server, 200), status=1).stdout.split())
    assert "quota is spent" in told
    assert "--resume 1" in told
    assert len(server.seen) < 100
    server.answer = right
    (made,) = evalkit.evaluate(resume=1, quiet=True)
    assert (made.accuracy.correct, made.status) == (200, "complete")


@pytest.mark.parametrize(
    ("status", "complaint"),
    [
        (429, "You exceeded your current quota, check your plan and billing details."),
        (429, "You may send 20 requests per minute, and 1000 requests per day."),
        (429, '{"message": "Allocated quota exceeded.", "code": "insufficient_quota"}'),
        (400, "Invalid input: Janet's ducks lay 16 eggs per day."),
    ],
)
def test_these_are_no_spent_quota(status, complaint):
    assert not retries.is_quota_spent(status, complaint, None)


def test_a_refusal_that_quotes_a_prompt_about_credit_stops_nothing(serve):
    server = serve(lambda seen: right(seen) if len(server.seen) > 1 else error(400, "Bad input: I am out of credits."))
    assert evaluate(server, 20)[0].accuracy.correct == 19


@pytest.mark.parametrize(
    "limited",
    [
        Record(0, False, 0, 0, failure=Failure("server", "Rate limit reached."), http_status=200),
        Record(0, False, 0, 0, failure=Failure("http", "Too many."), http_status=429, retry_after=1.0),
    ],
)
def test_other_forms_of_a_rate_limit_are_outlasted_too(limited):
    left = retries.Retries(3)
    assert sum(left.wait(limited) for _ in range(3)) > 60


@pytest.mark.parametrize("complaint", ['Unknown name "{}": Cannot find field.', "Invalid request."])
@pytest.mark.parametrize(
    "refused", [["seed"], ["repetition_penalty", "repeat_penalty"], ["seed", *PENALTIES], []], ids=str
)
def test_an_eval_sends_its_seed_and_neutral_penalties_where_the_server_takes_them(serve, refused, complaint):
    def answer(seen):
        field = next((name for name in refused if name in seen.body), None)
        return error(400, complaint.format(field)) if field else right(seen)

    (made,) = evaluate(server := serve(answer), 2, seed=7, no_test_connection=False)
    wanted = {name: value for name, value in (PENALTIES | {"seed": 7}).items() if name not in refused}
    assert {name: value for name, value in server.seen[-1].body.items() if name in (*PENALTIES, "seed")} == wanted
    assert (made.accuracy.score, sorted(made.adapted)) == (1, sorted(refused))


def test_a_penalty_that_is_given_stays_and_a_load_test_sends_none(serve):
    evaluate(server := serve(right), 1, repetition_penalty=1.2, no_test_connection=False)
    assert server.seen[-1].body["repetition_penalty"] == 1.2
    evalkit.perf(url=server.url, number=1, quiet=True)
    assert not server.seen[-1].body.keys() & PENALTIES.keys()


@pytest.mark.parametrize(
    ("api", "path", "wanted"),
    [
        ("openai", ("response_format", "json_schema"), {"schema": SCHEMA, "strict": True}),
        ("openai_responses", ("text", "format"), {"type": "json_schema", "schema": SCHEMA, "strict": True}),
        ("anthropic", ("output_config", "format"), {"type": "json_schema", "schema": SCHEMA}),
        ("sglang", ("sampling_params",), {"json_schema": json.dumps(SCHEMA, separators=(",", ":"))}),
    ],
)
def test_a_schema_goes_in_the_field_that_each_api_reads(serve, api, path, wanted):
    server, rows = serve(error(400, "No.")), write_rows([{"question": "Write one.", "schema": SCHEMA}], "schemas.jsonl")
    evaluate(server, task="json_schema", dataset_path=rows, api=api, model="m")
    # The task asks once with the schema in the prompt alone.
    field = body = max((seen.body for seen in server.seen), key=lambda body: len(str(body)))
    for key in path:
        field = field[key]
    assert field.items() >= wanted.items()
    assert ("response_format" in body) == (api == "openai")


def second_request(serve, perf, api, reply):
    Path("tools.json").write_text(json.dumps([{"type": "function", "function": {"name": "weather"}}]))
    server = serve(reply)
    (made,) = perf(server, api=api, prompt="Weather?", tools="tools.json", tool_rounds=1, number=1)
    assert made.requests.ok == 2
    return server.seen[1].body


THOUGHTS = [f" step{n}" for n in range(40)]


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning"])
def test_a_chat_calls_signature_and_reasoning_go_back_with_it(serve, perf, field):
    signature = {"extra_content": {"google": {"thought_signature": "c2ln"}}}
    call = {"index": 0, "id": "c1", "function": {"name": "weather", "arguments": "{}"}} | signature
    details = [
        {"type": "reasoning.text", "index": 0} | part for part in ({"text": "a"}, {"text": "b", "signature": "s"})
    ]
    deltas = [
        {"role": "assistant"},
        *({field: word} for word in THOUGHTS),
        *({"reasoning_details": [one]} for one in details),
    ]
    sent = second_request(serve, perf, "openai", stream([*deltas, {"tool_calls": [call]}]))["messages"][1]
    assert sent["tool_calls"][0].items() >= signature.items()
    assert sent[field] == "".join(THOUGHTS)
    assert sent["reasoning_details"] == [{"type": "reasoning.text", "index": 0, "text": "ab", "signature": "s"}]


@pytest.mark.parametrize("streamed", [True, False])
def test_thinking_blocks_go_back_before_their_call(serve, perf, streamed):
    thinking = {"type": "thinking", "thinking": "".join(THOUGHTS), "signature": "c2ln"}
    blocks = [
        thinking,
        {"type": "redacted_thinking", "data": "xyz"},
        {"type": "tool_use", "id": "c1", "name": "weather", "input": {}},
    ]
    deltas = [*({"thinking": word} for word in THOUGHTS), {"signature": "c2ln"}]
    events = [
        {"type": "content_block_start", "index": 0, "content_block": {"type": "thinking", "thinking": ""}},
        *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
        *({"type": "content_block_start", "index": n, "content_block": blocks[n]} for n in (1, 2)),
        {"type": "content_block_stop", "index": 2},
        {"type": "message_delta", "delta": {"stop_reason": "tool_use"}},
        {"type": "message_stop"},
    ]
    reply = Reply(list(map(event, events))) if streamed else whole({"content": blocks, "stop_reason": "tool_use"})
    assert second_request(serve, perf, "anthropic", reply)["messages"][1] == {"role": "assistant", "content": blocks}


def test_reasoning_items_go_back_before_their_call(serve, perf):
    thought = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "xyz"}
    call = {"type": "function_call", "call_id": "c1", "name": "weather", "arguments": "{}"}
    reply = Reply([event({"type": "response.completed", "response": {"output": [thought, call]}})])
    assert second_request(serve, perf, "openai_responses", reply)["input"][1:3] == [thought, call]


def with_a_default_penalty(default, **fields):
    """As vLLM does, it chooses after the penalty, and reports the log probabilities from before it."""

    def answer(seen):
        top = [{"token": " a", "logprob": -0.4}, {"token": " b", "logprob": -1.2}]
        chosen = top[seen.body.get("repetition_penalty", default) > 1]
        choice = {"message": {"content": chosen["token"]}, "logprobs": {"content": [chosen | {"top_logprobs": top}]}}
        return whole({"choices": [choice | {"finish_reason": "length"}], **fields})

    return answer


def test_fidelity_passes_identical_weights_whatever_their_default_penalty(serve):
    urls = [serve(with_a_default_penalty(default)).url for default in (1, 1.05)]
    assert run("fidelity", *urls).stdout.startswith("Pass")


def test_fidelity_does_not_pass_another_models_replies(serve):
    urls = [serve(with_a_default_penalty(1, model=name), models=["big-70b"]).url for name in ("big-70b", "tiny-1b")]
    assert "another model answered" in " ".join(run("fidelity", *urls, status=1).stdout.split())
