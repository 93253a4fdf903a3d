"""What each API sends, and what is particular to its replies."""

import json
from pathlib import Path

import pytest

import evalkit
from tests.plugins.test_conformance import RECORDED, sglang
from tests.support.processes import gaps, query, run, stored
from tests.support.scripted import DONE, Reply, delta, event, text, usage, whole

WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}


@pytest.fixture
def one(serve, perf):
    """The row for one scripted reply."""

    def ask(api, *steps, **options):
        ask.server = serve(steps[0] if isinstance(steps[0], Reply) else Reply(steps))
        ask.run = perf(ask.server, api=api, number=1, **options)[0]
        return stored()[-1]

    return ask


def typed(kind, **fields):
    return f"event: {kind}\n".encode() + event({"type": kind, **fields})


@pytest.mark.parametrize(("api", "file"), [("anthropic", "messages"), ("openai_responses", "responses")])
def test_the_recordings(one, api, file):
    row = one(api, (RECORDED / f"{file}_stream.txt").read_bytes())
    names = ("output", "prompt_tokens", "cached_tokens", "completion_tokens", "output_events")
    assert [row[name] for name in names] == ["The capital of", 37, 36, 3, 3]


def test_messages_thinking_and_tools(one):
    counts = {"input_tokens": 1, "cache_read_input_tokens": 2, "cache_creation_input_tokens": 4, "output_tokens": 1}
    row = one(
        "anthropic",
        typed("message_start", message={"id": "msg", "usage": counts}) + typed("ping") + typed("new_kind"),
        typed("content_block_delta", index=0, delta={"type": "thinking_delta", "thinking": "hm"}),
        typed("content_block_delta", index=0, delta={"type": "signature_delta", "signature": "x"}),
        0.05,
        typed("content_block_start", index=1, content_block={"type": "tool_use", "name": "weather", "input": {}}),
        *(typed("content_block_delta", index=1, delta={"partial_json": piece}) for piece in ("", '{"a":', "1}")),
        typed("content_block_stop", index=1),
        typed("content_block_start", index=2, content_block={"type": "tool_use", "name": "now", "input": {}}),
        typed("content_block_stop", index=2),
        typed("message_delta", delta={"stop_reason": "max_tokens"}, usage={"input_tokens": 0, "output_tokens": 9}),
        typed("message_stop"),
    )
    calls = [{"name": "weather", "arguments": '{"a":1}'}, {"name": "now", "arguments": "{}"}]
    assert json.loads(row["tool_calls"]) == calls
    assert row["valid_tool_calls"] == 2
    assert row["finish_reason"] == "length"
    assert row["prompt_tokens"] == 7
    assert row["cached_tokens"] == 2
    assert row["completion_tokens"] == 9
    assert row["time_to_answer"] > row["ttft"]


def test_messages_opening_count_is_not_the_output(one):
    pieces = [typed("content_block_delta", delta={"text": word}) for word in "abc"]
    row = one(
        "anthropic", typed("message_start", message={"usage": {"output_tokens": 1}}), *pieces, typed("message_stop")
    )
    assert row["completion_tokens"] == 3
    assert row["token_source"] == "events"


def test_responses_reasoning_tools_and_incomplete(one):
    item = {"type": "function_call", "id": "fc", "name": "weather", "arguments": ""}
    ending = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    ending["usage"] = {"input_tokens": 3, "output_tokens": 8, "output_tokens_details": {"reasoning_tokens": 5}}
    row = one(
        "openai_responses",
        typed("response.reasoning_summary_text.delta", delta="hm"),
        typed("response.output_item.added", output_index=1, item=item),
        typed("response.function_call_arguments.delta", item_id="fc", delta='{"city'),
        typed("response.output_item.done", output_index=1, item=item | {"arguments": '{"city'}),
        typed("response.incomplete", response=ending),
    )
    assert json.loads(row["tool_calls"]) == [{"name": "weather", "arguments": '{"city'}]
    assert row["status"] == "ok"
    assert row["finish_reason"] == "length"
    assert row["reasoning_tokens"] == 5
    assert row["output"] == ""
    assert one.run.tool_calls.to_dict() == {"replies": 1, "calls": 1, "valid": 0}


def test_a_gateways_done_does_not_end_a_broken_response(one):
    assert one("openai_responses", typed("response.output_text.delta", delta="a"), DONE)["error_kind"] == "truncated"


@pytest.mark.parametrize(
    ("events", "output"),
    [
        ([("a", [1]), ("aa", [1, 1]), ("aa", [1, 1, 2]), ("aa€", [1, 1, 2, 3])], "aa€"),
        ([("a", [1]), ("a", [1]), ("", [2]), ("€", [3])], "aa€"),
        ([("x", [1]), ("xy", [1]), ("xyz", [2]), ("xyzw", [3])], "xyzw"),  # older versions mix the two
        ([(None, [1]), (None, [1, 1]), (None, [1, 1, 2]), (None, [1, 1, 2, 3])], ""),
    ],
)
def test_sglang_is_cumulative_or_incremental(one, events, output):
    row = one("sglang", *(sglang(*item, n, "stop" if n == 4 else None) for n, item in enumerate(events, 1)), DONE)
    assert row["output"] == output
    assert row["token_ids"] == "[1, 1, 2, 3]"
    assert row["finish_reason"] == "stop"
    assert row["ttft"]
    assert row["completion_tokens"] == 4


def test_sglang_remembers_which_for_replies_that_cannot_tell(perf, serve):
    replies = iter([("a", "b"), ("2", "25"), ("2", "25")])

    def answer(_):
        first, second = next(replies)
        return Reply([sglang(first, [1], 1), sglang(second, [2], 2, "stop"), DONE])

    perf(server := serve(answer), api="sglang", number=2)
    perf(server, api="sglang", number=1, incremental=True)
    assert [row["output"] for row in stored()] == ["ab", "225", "225"]


def test_sglang_merged_events_ids_in_and_abort(one, smol):
    steps = (sglang("abc", [1, 2, 3], 3), 0.05, sglang("abcd", [1, 2, 3, 4], 4, "length"), DONE)
    row = one("sglang", *steps, tokenize_prompt=True, tokenizer_path=smol, input_tokens=9, ignore_eos=True)
    assert row["tpot"] == pytest.approx(gaps(row)[0], rel=1e-3)  # one token came after the first event
    (seen,) = one.server.seen
    assert seen.path == "/generate"
    assert len(seen.body["input_ids"]) == 9
    assert seen.body["sampling_params"] == {"temperature": 0, "ignore_eos": True, "max_new_tokens": 64}
    assert one("sglang", sglang("a", [1], 1, "abort"), DONE)["error_kind"] == "server"


def test_transcription_sends_a_form_and_reads_vllms_chunks(one):
    options = {"audio_seconds": 2, "language": "en", "extra_args": {"include": ["logprobs"]}}
    row = one("openai_transcription", text("a") + text("b") + delta("stop") + usage(2) + DONE, **options)
    (seen,) = one.server.seen
    assert seen.path == "/v1/audio/transcriptions"
    assert seen.body.pop("file")[:4] == b"RIFF"
    assert seen.body == {
        "model": b"m",
        "language": b"en",
        "temperature": b"0.0",
        "stream": b"true",
        "stream_include_usage": b"true",
        "include[]": b"logprobs",
    }
    assert row["output"] == "ab"
    assert row["audio_seconds"] == 2
    assert one.run.input_tokens is None
    assert one.run.output_tokens is None
    assert one.run.real_time_factor.p50 == pytest.approx(row["latency"] / 2)


@pytest.mark.usefixtures("undrawn")
def test_embeddings_show_inputs_and_no_generation(serve):
    def answer(seen):
        count = len(seen.body["input"]) if isinstance(seen.body["input"], list) else 1
        return whole({"data": [{"embedding": [0.25, 1]}] * count, "usage": {"prompt_tokens": 10 * count}})

    flags = ("perf", "--url", serve(answer).url, "--api", "openai_embedding", "--batch-size", 4, "--input-tokens", 10)
    for more in (["--name", "one"], ["--parallel", 1, 2]):
        shown = run(*flags, *more).stdout
        assert "nputs" in shown
        assert not any(word in shown for word in ("TTFT", "TPOT", "Out", "tok/s", "estimated"))
    (made,) = evalkit.show("one")
    assert made.throughput.inputs == pytest.approx(4 * made.throughput.requests)
    assert made.throughput.output_tokens is None
    assert made.completion_tokens is None
    assert made.output_tokens is None
    run(*flags, "--name", "two")
    assert "no verdict" not in run("compare", "one", "two", "--threshold", "9000%", "--fail-on-regression").stdout
    run("report", "latest")
    assert "inputs/s" in Path("report.html").read_text()


def test_a_batch_with_vectors_missing_fails(one):
    row = one("openai_embedding", whole({"data": [{"embedding": [1.5]}, {"embedding": []}]}), batch_size=2)
    assert row["error_kind"] == "truncated"
    assert row["error"] == "the reply has 1 results for 2 texts"


def test_rerank_from_a_file(one):
    Path("q.jsonl").write_text('{"query": "q", "documents": ["a", {"text": "b"}, "c"]}')
    row = one("openai_rerank", whole([{"score": 1}] * 2), dataset_path="q.jsonl", extra_args={"top_n": 2})
    assert one.server.seen[0].body == {"model": "m", "query": "q", "documents": ["a", "b", "c"], "top_n": 2}
    assert row["status"] == "ok"
    assert row["inputs"] == 3


def test_azure(server):
    url = f"{server.url}/openai/deployments/gpt/chat/completions?api-version=2024-10-21"
    for flags in (["--api-key", "azure-secret-1"], ["--headers", "api-key=azure-secret-1"]):
        run("perf", "--url", url, "--model", "gpt", "-n", 1, *flags)
        seen = server.seen[-1]
        assert server.url + seen.path == url
        assert seen.headers["api-key"] == "azure-secret-1"
        assert "authorization" not in seen.headers
    assert query("select url from runs")[0]["url"] == url
    assert "azure-secret" not in str(query("select * from runs"))


@pytest.mark.parametrize(
    "written", [{"type": "function", "function": WEATHER}, {"type": "function", **WEATHER}, WEATHER]
)
@pytest.mark.parametrize(
    ("api", "sent"),
    [
        ("openai", {"type": "function", "function": WEATHER}),
        ("openai_responses", {"type": "function", "strict": False, **WEATHER}),
        ("anthropic", {"name": "weather", "input_schema": WEATHER["parameters"]}),
    ],
)
def test_tools_go_in_each_apis_form(api, sent, written):
    Path("tools.json").write_text(json.dumps([written]))
    plan = evalkit.perf(url="127.0.0.1:1", model="m", api=api, tools="tools.json", dry_run=True).plan
    assert plan["request"]["body"]["tools"] == [sent]


def test_tool_calls_are_counted_whole_although_their_text_is_cut(serve, perf):
    def call(arguments):
        return delta(tool_calls=[{"index": 0, "function": {"name": "weather", "arguments": arguments}}])

    replies = iter([call(json.dumps({"city": "x" * 5000})), call("{'city': 1}"), text("No."), call("[1]")])
    Path("tools.json").write_text(json.dumps({"tools": [WEATHER]}))
    (made,) = perf(serve(lambda _: Reply([next(replies) + delta("stop")])), tools="tools.json", number=4)
    assert made.tool_calls.to_dict() == {"replies": 3, "calls": 3, "valid": 1}
    assert "3 of 4 replies called a tool; 1 of 3 calls" in run("show").stdout


def test_messages_request():
    Path("p.jsonl").write_text('[{"role": "system", "content": "s"}, {"role": "user", "content": "u"}]')
    plan = evalkit.perf(
        url="127.0.0.1:1/v1", model="m", api="anthropic", api_key="k", dataset_path="p.jsonl", dry_run=True
    ).plan
    request = plan["request"]
    assert request["url"].endswith(":1/v1/messages")
    assert {"x-api-key", "anthropic-version"} < request["headers"].keys()
    messages = [{"role": "user", "content": "u"}]
    assert request["body"] == {"model": "m", "system": "s", "messages": messages, "max_tokens": 2048, "stream": True}
