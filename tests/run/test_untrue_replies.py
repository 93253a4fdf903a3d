"""Servers and paths whose replies would mislead: each is warned of, and passes nothing that it hides."""

import json
import time

import pytest

import evalkit
from tests.support.processes import run, stored
from tests.support.scripted import AB, DONE, STOP, Reply, delta, event, streaming, text, usage, whole
from tests.support.simulated import request, summary
from tests.support.sources import write_rows

WORD = text("word ")
BUFFERED = Reply([0.05, WORD * 20 + STOP + usage(20) + DONE])
WHOLE = whole({"choices": [{"message": {"content": "word " * 20}, "finish_reason": "stop"}]})
INFLATED = Reply([*[0.002, WORD] * 20, STOP, usage(60), DONE])


@pytest.mark.parametrize(
    ("slo", "transport"),
    [("tpot<=10ms", "native"), ("tpot.p50<=10ms", "python"), ("max_itl<=1s", "aiohttp"), ("itl.p99<=1s", "native")],
    indirect=["transport"],
)
@pytest.mark.parametrize("reply", [BUFFERED, WHOLE], ids=["buffered", "whole"])
def test_an_unmeasured_metric_passes_no_slo(perf, serve, reply, slo, transport):
    runs = perf(serve(reply), prompt="Hi", number=3, slo=slo, fail_on_slo=True, transport=transport)
    (made,) = runs
    assert made.warns("buffered_stream")
    assert made.tpot is None
    assert made.itl is None
    assert made.goodput is None
    assert made.slo.passed is False
    assert made.slo.unmeasured == [slo]
    assert runs.problems


def test_output_whose_start_was_held(perf, serve):
    server = serve(Reply([0.2, WORD * 12, *[0.005, WORD] * 20, STOP, usage(32)]))
    (made,) = perf(server, prompt="Hi", number=3, parallel=3, slo="tpot<=10ms")
    assert made.warns("buffered_stream")
    assert not made.slo.passed


def test_output_that_was_held_and_played_back_quickly():
    quick = {"gaps": [0.0005] * 31, "tpot": 0.0005, "output_events": 32, "completion_tokens": 32, "buffered": False}
    made = summary([request(0.0, 0.8, 0.8155, **quick)] * 3, config={"slo": ["tpot<=10ms"]})
    assert made.warns("buffered_stream")
    assert not made.slo.passed


@pytest.mark.parametrize(("silence", "believed"), [(0, False), (5, True)])
def test_a_forced_length_is_believed_only_if_there_was_time_for_it(perf, serve, silence, believed):
    """The silence is so many times as long as the visible tokens took."""

    def answer(seen):
        return Reply([*[0.004, WORD] * 20, lambda: time.sleep(silence * (time.time() - seen.at)), STOP + usage(100)])

    server = serve(answer)
    (made,) = perf(server, prompt="Hi", number=2, max_tokens=100, ignore_eos=True)
    assert made.warns("usage_mismatch") != believed


@pytest.mark.parametrize("block", [{"type": "thinking", "thinking": "hm " * 10}, {"type": "redacted_thinking"}])
def test_thinking_that_anthropic_does_not_show_is_not_in_tpot(perf, serve, block):
    word = event({"type": "content_block_delta", "index": 1, "delta": {"text": " word"}})
    opening = event({"type": "content_block_start", "content_block": block}) + event({"type": "content_block_stop"})
    ending = event({"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 80}})
    server = serve(Reply([opening, *[0.005, word] * 30, ending, event({"type": "message_stop"})]))
    (made,) = perf(server, api="anthropic", prompt="Hi", number=2)
    assert made.warns("summarized_reasoning")
    assert made.tpot.min > 0.0045


def test_more_cached_tokens_than_prompt_tokens_are_no_fraction(perf, serve):
    (made,) = perf(serve(Reply([WORD, STOP, usage(1, 10, cached_tokens=39)])), prompt="Hi", number=2)
    assert made.prefix_cache.cached is None
    assert made.warns("cache_hits")


@pytest.mark.parametrize(
    ("fragments", "calls"),
    [
        (['{"a":', '{"a":', "1}}"], ['{"a":{"a":1}}']),
        (['{"a":', "1}", '{"a":1}'], ['{"a":1}']),
        (['{"', '{"a":', '{"a":1}'], ['{"a":1}']),
        (["{}", '{"a":', "1}"], ['{"a":1}']),
        (['{"a":1}', '{"a":2}'], ['{"a":1}', '{"a":2}']),
        (['{"a":1}', '{"a"'], ['{"a":1}{"a"']),
    ],
)
def test_arguments_that_are_repeated_or_run_together(perf, serve, fragments, calls):
    steps = [delta(tool_calls=[{"index": 0, "id": "x", "function": {"name": "f", "arguments": f}}]) for f in fragments]
    perf(serve(Reply([*steps, STOP])), prompt="Hi", number=1)
    assert [call["arguments"] for call in json.loads(stored()[0]["tool_calls"])] == calls


def test_one_buffered_replica_fails_the_slo_of_both(perf, serve):
    urls = [serve(streaming(0.03)).url, serve(BUFFERED).url]
    (made,) = perf(urls, prompt="Hi", number=8, slo="tpot.p50<=1s")
    assert made.slo.passed is False
    assert made.warns("buffered_stream")


def test_a_search_stops_where_nothing_can_be_measured(perf, serve):
    runs = perf(serve(BUFFERED), prompt="Hi", search="parallel", slo="tpot<=10ms")
    assert len(runs) == 1
    assert runs.search.best is None
    assert "could not be measured" in runs.search.message


@pytest.mark.parametrize(("reply", "code"), [(BUFFERED, "buffered_stream"), (INFLATED, "usage_mismatch")])
def test_an_unmeasured_metric_passes_no_comparison(perf, serve, reply, code):
    perf(serve(reply), prompt="Hi", number=12, repeat=2)
    assert code in run("compare", 1, 2, "--fail-on-regression", "--threshold", "9000%", status=2).stderr
    run("compare", 1, 2, "--fail-on-regression", "--threshold", "9000%", "--metric", "latency.p50")


@pytest.mark.parametrize(
    ("steps", "code"),
    [
        ([WORD, 0.01, text("word a"), 0.01, text("word ab"), STOP, usage(3)], "cumulative_stream"),
        ([WORD, usage(1), DONE], "no_finish_reason"),
        ([STOP, usage(20)], "hidden_output"),
        ([delta(reasoning="hm"), *[0.01, WORD] * 3, STOP, usage(50)], "summarized_reasoning"),
        (INFLATED.steps, "usage_mismatch"),
    ],
)
def test_each_has_its_own_warning(perf, serve, steps, code):
    (made,) = perf(serve(Reply(steps)), prompt="Hi", number=2)
    assert {warning.code for warning in made.warnings} - {"few_samples"} == {code}


def cutting(context, tokens_a_word=1.0):
    """As Ollama does: old turns go first, and then the excess."""

    def answer(seen):
        sizes = [round(len(message["content"].split()) * tokens_a_word) for message in seen.body["messages"]]
        while len(sizes) > 1 and sum(sizes) + 9 > context:
            del sizes[0]
        return Reply([WORD, STOP, usage(1, min(context, sum(sizes) + 9))])

    return answer


@pytest.mark.parametrize("known", [True, False], ids=["tokenizer", "none"])
@pytest.mark.parametrize(("context", "cut"), [(256, True), (4096, False)])
def test_a_cut_prompt_is_found_in_files_evals_and_conversations(serve, smol, known, context, cut):
    usual = {"url": serve(cutting(context)).url, "tokenizer_path": smol if known else None}
    rows = write_rows([{"question": "the " * size, "answer": "A"} for size in (60, 100, 350)])
    runs = [
        *evalkit.perf(**usual, dataset_path=rows, number=3),
        *evalkit.evaluate(**usual, task="qa", dataset_path=rows),
        *evalkit.perf(**usual, multi_turn=True, min_turns=4, input_tokens=100, number=1),
    ]
    assert [made.warns("prompt_truncated") for made in runs] == [cut] * 3


def test_a_reply_counts_in_its_conversation_for_no_more_than_the_server_said(perf, serve):
    def answer(seen):
        words = sum(len(message["content"].split()) for message in seen.body["messages"])
        return Reply([text(" w1-2" * 80), STOP, usage(80, words + 9)])

    (made,) = perf(serve(answer), multi_turn=True, min_turns=4, input_tokens=100, output_tokens=80, number=1)
    assert not made.warns("prompt_truncated")


@pytest.mark.parametrize(("context", "cut"), [(512, True), (4096, False)])
def test_a_cut_that_words_do_not_show_is_found_by_its_ceiling(perf, serve, context, cut):
    rows = write_rows(["the " * size for size in (100, 400, 450, 500)])
    assert perf(serve(cutting(context, 1.4)), dataset_path=rows, number=4)[0].warns("prompt_truncated") == cut


@pytest.mark.parametrize("beat", [b": wait\n\n", b"event: ping\ndata: {}\n\n", delta(), b"\n"])
def test_keep_alives_do_not_hold_a_timed_run(perf, serve, beat):
    perf(serve(Reply([0.05, beat] * 5000)), duration=0.2, warmup_num=0, read_timeout=1)
    (row,) = stored()
    assert row["error_kind"] == "timeout"
    assert "only keep-alives" in row["error"]


def test_keep_alives_stretch_the_read_timeout_only_so_far(perf, serve):
    perf(serve(Reply([*[0.05, b": wait\n\n"] * 20, AB])), number=1, read_timeout=0.5)
    perf(serve(Reply([0.05, b": wait\n\n"] * 5000)), number=1, read_timeout=0.5)
    assert [row["error_kind"] for row in stored()] == [None, "timeout"]


def test_a_long_transcript_ends_only_at_its_end_marker(perf, serve):
    windows = [text("one") + STOP, 0.3, text(" two") + STOP]
    perf(serve(Reply([*windows, usage(2), DONE])), api="openai_transcription", number=1)
    perf(serve(Reply(windows[:1])), api="openai_transcription", number=1)
    whole_row, broken = stored()
    assert whole_row["output"] == "one two"
    assert whole_row["completion_tokens"] == 2
    assert broken["error_kind"] == "truncated"


def test_sglangs_cumulative_stream_may_pass_any_size(perf, serve):
    def step(count):
        about = {"completion_tokens": count, "finish_reason": {"type": "length"} if count == 300 else None}
        return event({"text": "w" * count, "padding": " " * 2**20, "meta_info": about})

    (made,) = perf(serve(Reply(map(step, range(1, 301)))), api="sglang", number=1, max_tokens=300)
    assert made.requests.ok == 1
    assert made.completion_tokens.max == 300


@pytest.mark.parametrize("store_text", ["full", "none"])
def test_reasoning_is_stored_as_text_is_and_never_fed_back(perf, serve, store_text):
    server = serve(Reply([text("hm</think>"), text("yes"), STOP]))
    perf(server, multi_turn=True, min_turns=2, number=1, store_text=store_text)
    assert stored()[0]["reasoning"] == ("hm" if store_text == "full" else None)
    assert server.seen[1].body["messages"][1] == {"role": "assistant", "content": "yes"}


def test_a_reply_without_text_is_never_an_empty_turn(perf, serve):
    call = {"name": "f", "arguments": '{"x": 1}'}
    replies = iter([delta(tool_calls=[{"function": call}]), delta(reasoning="hm"), WORD])
    server = serve(lambda _: Reply([next(replies), STOP]))
    perf(server, multi_turn=True, min_turns=3, number=1)
    _, called, result, _, silent, _ = server.seen[-1].body["messages"]
    assert called["tool_calls"][0]["function"] == call
    assert result["tool_call_id"] == called["tool_calls"][0]["id"]
    assert silent["content"].strip()


@pytest.mark.parametrize("arguments", ['{"x": 1}', {"x": 1}], ids=["text", "object"])
def test_tool_history_goes_in_each_apis_own_form(arguments):
    calls = [{"id": name, "type": "function", "function": {"name": "f", "arguments": arguments}} for name in "ab"]
    results = [{"role": "tool", "tool_call_id": name, "content": "1"} for name in "ab"]
    rows = write_rows(
        [[{"role": "user", "content": "Q"}, {"role": "assistant", "content": "", "tool_calls": calls}, *results]]
    )

    def body(api):
        return evalkit.perf(url="127.0.0.1:1", model="m", api=api, dataset_path=rows, dry_run=True).plan["request"][
            "body"
        ]

    assert body("openai")["messages"][1]["tool_calls"][0]["function"]["arguments"] == '{"x": 1}'
    assert body("anthropic")["messages"][1:] == [
        {"role": "assistant", "content": [{"type": "tool_use", "id": i, "name": "f", "input": {"x": 1}} for i in "ab"]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": i, "content": "1"} for i in "ab"]},
    ]
    assert body("openai_responses")["input"][1:] == [
        *({"type": "function_call", "call_id": i, "name": "f", "arguments": '{"x": 1}'} for i in "ab"),
        *({"type": "function_call_output", "call_id": i, "output": "1"} for i in "ab"),
    ]


@pytest.mark.parametrize(("counted", "warned"), [(12, False), (40, True)])
def test_tokens_that_a_tool_parser_kept_back_are_warned_of(perf, serve, counted, warned):
    def call(**function):
        return delta(tool_calls=[{"index": 0, "function": function}])

    server = serve(Reply([call(name="f"), *[0.002, call(arguments=" x")] * 10, STOP, usage(counted)]))
    assert perf(server, prompt="Hi", number=2)[0].warns("hidden_output") == warned
