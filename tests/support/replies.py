"""Replies on which load testers go wrong, each with the right row. Numbers among the steps are seconds."""

import gzip
import json
import zlib
from dataclasses import dataclass, field, replace
from pathlib import Path

from .scripted import AB, DONE, ROLE, STOP, Reply, delta, error, event, text, usage

JSON = "application/json"


@dataclass(frozen=True)
class Case:
    reply: Reply
    row: dict
    options: dict = field(default_factory=dict)
    cap: int = 1000
    count: object = lambda _: None  # the tokenizer


def ok(steps, options=None, **row):
    return Case(steps if isinstance(steps, Reply) else Reply(steps), {"status": "ok", **row}, options or {})


def spaced(events, gap, together=1):
    """The events, `together` at a time with `gap` before each group."""
    groups = [events[at : at + together] for at in range(0, len(events), together)]
    return [step for group in groups for step in (gap, b"".join(group))]


def with_tokenizer(case):
    """One that has a token for each word."""
    return replace(case, count=lambda text: len(text.split()))


def called(*fragments):
    return [*(delta(tool_calls=[fragment]) for fragment in fragments), STOP]


def fragment(name, arguments, **fields):
    return {"function": {"name": name, "arguments": arguments}, **fields}


def failed(steps, kind, options=None, **row):
    return ok(steps, options, status="failed", error_kind=kind, latency=None, **row)


def ab(steps, **row):
    return ok(steps, output="ab", completion_tokens=2, **row)


def choice(usage=None, **fields):
    return event({"choices": [{"index": 0, **fields}], "usage": usage})


def counted(content, so_far):
    return choice({"prompt_tokens": 5, "completion_tokens": so_far}, delta={"content": content})


def with_ids(content, ids, index=0):
    return choice(delta={"content": content}, token_ids=ids, index=index)


def call(**function):
    return delta(tool_calls=[{"index": 0, "type": "function", "function": function}])


def whole(body, **options):
    return Reply([0.3, body if isinstance(body, bytes) else json.dumps(body).encode()], content_type=JSON, **options)


def recorded(name):
    return Reply([(Path(__file__).parent / "llama_cpp" / f"{name}.txt").read_bytes()])


WHOLE = {
    "choices": [{"message": {"content": "ab"}, "finish_reason": "stop"}],
    "usage": {"prompt_tokens": 5, "completion_tokens": 2},
}
HIDDEN = {"completion_tokens_details": {"reasoning_tokens": 10}}
A, B, TWO = text("a"), text("b"), {"n_choices": 2}
WORD, THOUGHT = text("word "), delta(reasoning_content="hm ")
TWO_CALLS = [{"name": "f", "arguments": '{"x": 1}'}, {"name": "f", "arguments": '{"x": 2}'}]

CASES = {
    # What is output, and when.
    "role_first_usage_late": ok(
        [ROLE, 0.3, A, 0.1, B, STOP, 0.4, usage(2), DONE], ttft=0.3, latency=0.4, gaps=[0.1], tpot=0.1
    ),
    "finish_reason_late": ok([0.1, A, 0.1, B, 0.2, STOP, 0.1, STOP, DONE], latency=0.4, gaps=[0.1], tpot=0.3),
    "comments": ok([b":\n\n", 0.1, b": wait\n\n", 0.1, A, 0.1, b": x\n\n", 0.1, B, STOP, DONE], ttft=0.2, gaps=[0.2]),
    "pings": ab([b"event: ping\ndata: alive\n\n", b"data:\n\n", b"data: {}\n\n", 0.2, AB], ttft=0.2),
    "empty_deltas": ab(
        [delta(content="", tool_calls=[], reasoning=""), delta(tool_calls=[{"index": 0}]), 0.2, AB], ttft=0.2
    ),
    "white_space_is_output": ok([0.1, text(" "), 0.1, A, STOP, DONE], ttft=0.1, output=" a"),
    "reasoning_then_answer": ok(
        [0.1, delta(reasoning_content="hm"), 0.3, A, STOP, DONE], ttft=0.1, time_to_answer=0.4, output="a"
    ),
    "reasoning_only": ok(
        [0.1, delta(reasoning="hm", content=""), delta("length"), DONE], ttft=0.1, time_to_answer=None
    ),
    "reasoning_and_text_in_one_event": ok([A, 0.1, delta(reasoning="x", content="b"), STOP, DONE], gaps=[0.1]),
    "think_block": ok(
        [0.1, text("\n<th"), text("ink>hm</thi"), 0.1, text("nk>\n\n"), 0.1, A, STOP, DONE],
        ttft=0.1,
        time_to_answer=0.3,
        output="a",
    ),
    "think_block_never_closed": ok([text("<think>hm"), delta("length"), DONE], time_to_answer=None, output=""),
    "think_in_the_middle_is_text": ok([0.1, text("a <think>"), STOP, DONE], time_to_answer=0.1, output="a <think>"),
    "tool_call": ok(
        [ROLE, 0.2, call(name="f", arguments=""), 0.1, call(name="f", arguments="{}"), delta("tool_calls"), DONE],
        ttft=0.2,
        time_to_answer=0.2,
        gaps=[0.1],
        finish_reason="tool_calls",
        calls=[{"name": "f", "arguments": "{}"}],
    ),
    "refusal": ok([0.1, delta(refusal="no"), STOP, DONE], ttft=0.1, output="no"),
    "content_as_parts": ok(
        [
            delta(content=[{"type": "thinking", "thinking": [{"text": "hm"}]}]),
            0.1,
            delta(content=[{"text": "a"}]),
            STOP,
        ],
        ttft=0.0,
        time_to_answer=0.1,
        output="a",
    ),
    "no_output": ok([ROLE, 0.1, STOP, usage(0), DONE], ttft=None, latency=0.1, completion_tokens=0),
    "after_the_end_marker": ab([AB, text("c"), b"data: {oops\n\n"]),
    # Counts.
    "seven_tokens_in_a_chunk": ok([0.1, A, 0.7, text("bcdefgh"), STOP, usage(8), DONE], gaps=[0.7], tpot=0.1),
    "four_tokens_in_the_first_chunk": ok([counted("abcd", 4), 0.8, counted("efgh", 8), STOP, DONE], tpot=0.2),
    "token_ids": ok(
        [with_ids("", [1]), with_ids("ab", [2]), 0.6, with_ids("cde", [3, 4, 5]), STOP, DONE],
        tpot=0.2,
        completion_tokens=5,
        token_source="token_ids",
    ),
    "one_token": ok([0.1, A, STOP, usage(1), DONE], tpot=None, gaps=[]),
    "hidden_reasoning": ok([0.5, A, 0.1, B, STOP, usage(12, **HIDDEN), DONE], tpot=0.1, reasoning_tokens=10),
    "reasoning_beside_the_completion": ok(
        [A, 0.1, B, STOP, usage(2, total_tokens=17, **HIDDEN), DONE], tpot=0.1, completion_tokens=12
    ),
    "usage_on_every_chunk": ab([A, usage(1), B, STOP, usage(2, prompt_tokens_details=None), DONE]),
    "usage_of_zeros": ab([A, B, STOP, usage(0, 0), DONE], token_source="events"),
    "usage_as_strings": ab([A, B, STOP, usage("2", 5.0), DONE], token_source="usage"),
    "usage_of_nonsense": ab([A, B, STOP, usage(-1, 10**30, prompt_tokens_details=7), DONE], token_source="events"),
    "usage_on_the_choice": ab(
        [A, B, event({"choices": [{"finish_reason": "stop", "usage": WHOLE["usage"]}]})], token_source="usage"
    ),
    "usage_details": ab(
        [
            A,
            B,
            STOP,
            usage(
                2, prompt_tokens_details={"cached_tokens": 1, "image_tokens": 2, "video_tokens": 3, "audio_tokens": 4}
            ),
        ],
        cached_tokens=1,
        image_tokens=2,
        video_tokens=3,
        audio_tokens=4,
    ),
    "deepseek_cache": ab([A, B, STOP, usage(2, prompt_cache_hit_tokens=3)], cached_tokens=3),
    "two_choices": ok(
        [0.1, A, 0.1, text("x", 1), 0.1, B, STOP, 0.1, text("y", 1), delta("stop", 1), usage(4), DONE],
        TWO,
        ttft=0.1,
        gaps=[0.2, 0.2],
        latency=0.4,
        completion_tokens=4,
        tpot=None,
        output="ab",
    ),
    "two_choices_with_ids": ok(
        [with_ids("a", [1]), with_ids("x", [2], 1), 0.2, with_ids("b", [3]), with_ids("y", [4], 1), DONE], TWO, tpot=0.2
    ),
    "thinking_only_in_the_total": ok(
        [0.5, A, 0.1, B, STOP, usage(2, total_tokens=107)], completion_tokens=102, reasoning_tokens=100, tpot=0.1
    ),
    "cache_only_in_the_total": ab([A, B, STOP, usage(2, total_tokens=107, cache_read_input_tokens=100)]),
    "the_whole_cap": replace(ab([AB], finish_reason="length"), cap=2),
    "past_the_cap": replace(ok([WORD * 4, STOP, usage(4)], finish_reason="stop"), cap=2),
    "fewer_choices": ok([AB], TWO, n_ignored=True),
    "sglangs_ids": ok([choice(delta={"content": "a"}, response_token_ids=[7, 8]), STOP], completion_tokens=2),
    # Several tokens in an event. In each, a token takes 40 ms.
    "sixteen_to_a_chunk": ok([*spaced([text("word " * 16)] * 2, 0.64), STOP, usage(32)], tpot=0.04, buffered=False),
    "one_and_then_sixteen": ok([WORD, *spaced([text("word " * 16)] * 2, 0.64), STOP, usage(33)], tpot=0.04),
    "uneven_words": with_tokenizer(ok([text("a " * 8), 0.32, text("extraordinary " * 8), STOP, usage(16)], tpot=0.04)),
    "a_long_first_word": ok(
        [text("Absolutely"), *spaced([text(" a")] * 8, 0.04), 0.08, STOP, usage(11)], tpot=0.04, usage_mismatch=False
    ),
    "held_by_a_tool_parser": ok(
        [0.9, call(name="f"), *spaced([call(arguments=" x")] * 10, 0.04), 0.1, STOP, usage(33)], tpot=0.04
    ),
    "ids_without_text": ok(
        [0.1, with_ids("", [1]), 0.04, with_ids("", [2]), 0.04, with_ids("ab", [3]), STOP],
        ttft=0.1,
        time_to_answer=0.18,
        gaps=[0.04, 0.04],
    ),
    "running_usage_without_text": ok(
        [counted("", 0), 0.1, counted("", 1), 0.04, counted("", 2), 0.04, counted("ab", 3), STOP, 0.3, usage(4)],
        ttft=0.1,
        gaps=[0.04, 0.04],
    ),
    "speculative_steps": ok([*spaced([WORD] * 20, 0.16, 4), STOP, usage(20)], tpot=0.04, buffered=False),
    "long_speculative_steps": ok([WORD, *spaced([WORD] * 24, 0.48, 12), STOP, usage(25)], tpot=0.04, buffered=False),
    # Buffering.
    "all_at_once": ok([0.2, WORD * 5, STOP, usage(5)], buffered=True, tpot=None, max_itl=None, mean_itl=None),
    "in_bursts": ok([*spaced([WORD] * 48, 0.64, 16), STOP, usage(48)], buffered=True, tpot=None),
    "all_but_the_first": ok([WORD, 1.6, WORD * 40, STOP, usage(41)], buffered=True),
    "in_one_event": ok([0.8, text("word " * 20), STOP, usage(20)], buffered=True),
    "a_short_answer_in_one_event": ok([0.2, text("Paris."), STOP, usage(3)], buffered=False),
    "one_stall": ok([*spaced([WORD] * 30, 0.04), 0.4, WORD * 10, STOP, usage(40)], buffered=False, tpot=0.04),
    # Counts that the text does not bear out.
    "thrice_the_text": with_tokenizer(
        ok([*spaced([WORD] * 20, 0.04), STOP, usage(60)], usage_mismatch=True, text_tokens=20, tpot=None)
    ),
    "thrice_without_a_tokenizer": ok([*spaced([WORD] * 20, 0.04), STOP, usage(60)], usage_mismatch=True),
    "chunks_counted_as_tokens": ok([*spaced([text("word " * 4)] * 9, 0.04), STOP, usage(9)], usage_mismatch=True),
    "end_tokens_under_ignore_eos": replace(
        ok([WORD, 0.04, WORD, 2.32, STOP, usage(60)], {"ignore_eos": True}, usage_mismatch=False, tpot=0.04), cap=60
    ),
    "a_summary_with_its_count": ok(
        [*spaced([THOUGHT] * 3 + [WORD] * 11, 0.04), STOP, usage(211, reasoning_tokens=200)],
        tpot=0.04,
        summarized=True,
        usage_mismatch=False,
    ),
    "a_summary_without_a_count": with_tokenizer(
        ok([THOUGHT, *spaced([text("word " * 5)] * 3, 0.2), STOP, usage(215)], tpot=0.04, summarized=True)
    ),
    "a_summary_and_nothing_to_count_by": ok(
        [THOUGHT, *spaced([text("word " * 5)] * 3, 0.2), STOP, usage(215)], tpot=None, summarized=True
    ),
    "all_of_the_reasoning": ok(
        [*spaced([THOUGHT] * 30 + [WORD], 0.04), STOP, usage(31, reasoning_tokens=30)], tpot=0.04, summarized=False
    ),
    "cumulative": ok([A, text("ab"), text("abc"), STOP], output="abc", cumulative=True),
    "all_again_at_the_end": ok([WORD * 4, text("word " * 4), STOP], output="word " * 4, cumulative=True),
    "a_repeated_token": ok([A, A, A, text("ab"), STOP], output="aaaab", cumulative=False),
    # Reasoning inside the text.
    "a_lone_closing_tag": ok(
        [0.1, text("hm"), 0.1, text("</think>\n"), 0.1, A, STOP], time_to_answer=0.3, output="a", reasoning="hm"
    ),
    "channels": ok([text("analysisHm."), 0.1, text("assistantfinal"), 0.1, A, STOP], time_to_answer=0.2, output="a"),
    # Tool calls.
    "a_new_id_under_the_same_index": ok(
        called(*(fragment(**made, id=f"c{n}", index=0) for n, made in enumerate(TWO_CALLS))), calls=TWO_CALLS
    ),
    "neither_index_nor_id": ok(called(*(fragment(**made) for made in TWO_CALLS)), calls=TWO_CALLS),
    "interleaved_by_id": ok(
        called(
            *(fragment("f", '{"x": ', id=name) for name in "ab"), fragment("", "1}", id="a"), fragment("", "2}", id="b")
        ),
        calls=TWO_CALLS,
    ),
    "one_id_for_both": ok(
        called(*(fragment(**made, id="c", index=n) for n, made in enumerate(TWO_CALLS))), calls=TWO_CALLS
    ),
    "an_id_for_each_fragment": ok(
        called(fragment("f", '{"x"', id="a", index=0), fragment("", ": 1}", id="b", index=0)), calls=TWO_CALLS[:1]
    ),
    "function_call": ok([delta(function_call=TWO_CALLS[0]), STOP], calls=TWO_CALLS[:1]),
    "a_call_outside_a_list": ok([delta(tool_calls=fragment(**TWO_CALLS[0])), STOP], calls=TWO_CALLS[:1]),
    "a_call_without_wrapping": ok(
        called({"name": "f", "parameters": {"x": 1}}), calls=[{"name": "f", "arguments": '{"x":1}'}]
    ),
    # Framing and JSON.
    "crlf": ab([AB.replace(b"\n", b"\r\n")]),
    "bare_cr": ab([AB.replace(b"\n", b"\r")]),
    "byte_order_mark": ab([b"\xef", b"\xbb\xbf" + AB]),
    "no_space_after_colon": ab([AB.replace(b"data: ", b"data:")]),
    "other_fields": ab([AB.replace(b"data: ", b"id: 1\nretry: 5\nevent: message\nwhat: ever\ndata: ")]),
    "data_on_several_lines": ab([AB.replace(b'"choices": ', b'"choices":\ndata: ')]),
    "line_separators_in_text": ok([text("a\u2028b\x85c"), STOP, DONE], output="a\u2028b\x85c"),
    "last_event_without_its_blank_line": ab(
        Reply([A, B, STOP, usage(2).strip()], framing="close"), token_source="usage"
    ),
    "end_marker_alone": ok([A, b"data: [DONE] "], finish_reason=None),
    "cut_after_the_finish_reason": ab(Reply([A, B, STOP, usage(2)[:30], 0.05], framing="cut")),
    "nulls": ab(
        [
            event({"id": None, "choices": None, "usage": None, "error": None}),
            choice(index=None, delta=None, finish_reason=""),
            AB,
        ]
    ),
    "not_a_number": ab(
        [b'data: {"choices": [{"logprobs": [-Infinity, NaN], "delta": {"content": "a"}}]}\n\n', B, STOP]
    ),
    "split_surrogate_pair": ok(
        [text("X").replace(b"X", rb"\ud83d"), text("X").replace(b"X", rb"\ude00 \ud83d"), STOP], output="😀 \ufffd"
    ),
    "bad_utf8": ok([text("aX").replace(b"X", b"\xff"), STOP], output="a\ufffd"),
    "two_megabyte_event": ok([text("x" * 2_000_000), STOP, usage(9), DONE], output_characters=2_000_000),
    "labelled_as_json": ab(Reply([0.1, AB], content_type=JSON), ttft=0.1),
    "gzip": ab(Reply([gzip.compress(AB)], headers={"Content-Encoding": "gzip"})),
    "deflate": ab(Reply([zlib.compress(AB)], headers={"Content-Encoding": "deflate"})),
    "not_streamed": ok(whole(WHOLE), {"stream": False}, output="ab", ttft=None, latency=0.3, gaps=[], tpot=None),
    "whole_though_streaming": ab(whole(b"\n\n" + json.dumps(WHOLE).encode()), ttft=None, buffered=True),
    "whole_without_usage": ok(whole({"choices": [{"text": "a b c"}]}), output="a b c", completion_tokens=None),
    "llama_cpp_chat": ok(recorded("chat_stream_multibyte"), completion_tokens=16, cached_tokens=24, output_events=7),
    "llama_cpp_usage": ok(
        recorded("chat_stream_usage"), completion_tokens=12, response_id="chatcmpl-LZ9Wn7RrWviSnLRL7yLwTDBTjS4q1Ze2"
    ),
    "llama_cpp_no_usage": ok(recorded("chat_stream_nousage"), token_source="events"),
    "llama_cpp_completions": ok(recorded("completions_stream"), output=", I was a", output_words=4),
    "llama_cpp_whole": ok(recorded("chat_whole"), ttft=None, token_source="usage"),
    # Failures.
    "error_inside_200": failed([A, event({"error": {"message": "engine died"}}), DONE], "server", error="engine died"),
    "error_as_a_string": failed([event({"error": "overloaded"})], "server", error="overloaded"),
    "error_as_an_object_type": failed([event({"object": "error", "message": "bad"}), DONE], "server", error="bad"),
    "error_event": failed([A, b"event: error\ndata: it broke\n\n", DONE], "server", error="it broke"),
    "error_field": failed([b'error: {"message": "too long"}\n\n', DONE], "server", error="too long"),
    "error_after_the_finish_reason": failed([A, STOP, event({"error": {"code": 5}}), DONE], "server"),
    "error_as_finish_reason": failed([A, delta("error"), DONE], "server"),
    "abort_as_finish_reason": failed([A, delta("abort"), DONE], "server"),
    "bare_error_line": failed([A, b'{"error": {"message": "boom"}}\n\n', DONE], "server", error="boom"),
    "error_as_a_code": failed([A, event({"code": 500, "message": "no memory"}), DONE], "server", error="no memory"),
    "error_as_a_detail": failed([A, event({"detail": "gone"}), DONE], "server", error="gone"),
    "error_beside_choices": failed([A, event({"object": "error", "choices": [{"delta": {}}]}), DONE], "server"),
    "error_in_a_whole_200": failed(whole({"error": {"message": "no"}}), "server", error="no"),
    "ends_cleanly_but_early": failed([A, B, usage(2)], "truncated"),
    "ends_in_mid_event": failed([A, B[:20]], "truncated"),
    "line_drops": failed(Reply([A, 0.05], framing="cut"), "truncated"),
    "one_choice_unfinished": failed([A, text("x", 1), STOP], "truncated", TWO),
    "one_choice_missing": failed([A, STOP], "truncated", TWO),
    "whole_cut": failed(whole(json.dumps(WHOLE).encode()[:30], framing="cut"), "truncated"),
    "empty_body": failed([], "truncated"),
    "not_json": failed([A, b"data: {oops\n\n", STOP, DONE], "protocol"),
    "wrong_shape": failed([event({"choices": "yes"}), DONE], "protocol"),
    "content_is_a_number": failed([delta(content=5), DONE], "protocol"),
    "deep_json": failed([b'data: {"x": ' + b"[" * 100_000 + b"]" * 100_000 + b"}\n\n", DONE], "protocol", error="deep"),
    "web_page": failed(Reply([b"<html>Sign in</html>"], content_type="text/html"), "protocol", error="Sign in"),
    "plain_text": failed([b"OK"], "protocol", error="OK"),
    "whole_without_choices": failed(whole({"status": "queued"}), "protocol", error="queued"),
    "unasked_compression": failed(Reply([b"\x00\x01"], headers={"Content-Encoding": "br"}), "protocol", error="br"),
    "rate_limited": failed(error(429, "slow down"), "http", http_status=429, error="slow down"),
    "stream_under_a_500": failed(Reply([AB], 500), "http", http_status=500),
    "redirect": failed(Reply([], 307, headers={"Location": "/elsewhere"}), "http", error="/elsewhere"),
}
