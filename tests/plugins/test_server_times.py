"""A server's own queue and prefill times, in each shape that they come in, and those that cannot be true."""

import json

import pytest

from evalkit.plugin import Target, Turn
from evalkit_plugins.apis.openai import OpenAI
from evalkit_plugins.apis.responses import Responses
from evalkit_plugins.apis.sglang import SGLang
from tests.load import test_replies
from tests.plugins.test_recorded import FOLDER
from tests.support.replies import Case
from tests.support.scripted import DONE, STOP, Reply, delta, event, text


@pytest.fixture
def times_of(monkeypatch):
    """Play a reply in simulated time, and give the times that its row has."""

    def play(steps, api=OpenAI, headers=None, **options):
        plugin = api.build(options)
        monkeypatch.setattr(test_replies, "request_of", lambda _: (plugin, plugin.request(Turn("hi"), Target("", "m"))))
        row = test_replies.stamped(Case(Reply(steps, headers=headers or {}), {}))
        assert row["status"] == "ok"
        return row["queue_time"], row["prefill_time"]

    return play


def after_a_second(**fields):
    return [1.0, text("a"), 5.0, text("b"), STOP, event({"choices": [], **fields}), DONE]


@pytest.mark.parametrize(
    ("name", "api", "times"),
    [
        ("llama.cpp/chat-stream.sse", OpenAI, (None, 0.107854)),
        ("llama.cpp/completions-stream.sse", OpenAI, (None, 0.070964)),
        ("llama.cpp/chat-logprobs.json", OpenAI, (None, 0.069988)),
        ("vllm/chat-stream-metrics.sse", OpenAI, (0.000035, 0.584054)),
        ("vllm/chat-metrics.json", OpenAI, (0.000033, 0.261422)),
        ("vllm/responses-stream-metrics.sse", Responses, (0.000034, 0.454253)),
        ("vllm/responses-metrics.json", Responses, (0.000030, 0.648641)),
        ("vllm/chat-stream.sse", OpenAI, (None, None)),
        ("ollama/chat-stream.sse", OpenAI, (None, None)),
    ],
)
def test_a_recorded_reply(times_of, name, api, times):
    assert times_of([10.0, (FOLDER / name).read_bytes()], api) == pytest.approx(times, abs=1e-6)


@pytest.mark.parametrize(
    ("queue", "prefill", "times"),
    [
        (700, 250.5, (0.7, 0.2505)),
        (0, 1003, (0, 1.003)),
        (700, None, (0.7, None)),
        (None, 950, (None, None)),  # it may then be the whole wait
        (-1, 250, (None, 0.25)),
        ("700", 250, (None, 0.25)),
        (700, True, (0.7, None)),
        (700, float("nan"), (0.7, None)),
        (float("inf"), 250, (None, 0.25)),
        pytest.param(10**400, [1], (None, None), id="no float"),
        (700, 700, (None, None)),  # each would fit alone, and both in the latency
    ],
)
def test_only_times_that_can_be_true_are_kept(times_of, queue, prefill, times):
    metrics = {"queue_time_ms": queue, "time_to_first_token_ms": prefill}
    assert times_of(after_a_second(metrics=metrics)) == pytest.approx(times)


@pytest.mark.parametrize("value", [7, "fast", [1], {}, {"prompt_ms": -1}])
def test_another_shape_fails_no_request(times_of, value):
    assert times_of(after_a_second(metrics=value, timings=value)) == (None, None)


def test_a_caches_reply_has_no_times(times_of):
    steps = after_a_second(timings={"prompt_ms": 400})
    assert times_of(steps) == (None, 0.4)
    assert times_of(steps, headers={"x-cache": "HIT"}) == (None, None)
    assert times_of([0.01, *steps[1:]]) == (None, None)


def test_several_choices_have_no_times(times_of):
    steps = after_a_second(timings={"prompt_ms": 400})
    assert times_of([text("c", 1), delta("stop", 1), *steps], n_choices=2) == (None, None)


def test_newer_llama_cpp_has_timings_beside_a_streamed_response(times_of):
    last = {"type": "response.completed", "response": {"status": "completed"}, "timings": {"prompt_ms": 400}}
    steps = [1.0, event({"type": "response.output_text.delta", "delta": "a"}), event(last)]
    assert times_of(steps, Responses) == (None, 0.4)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("changed", "times"),
    [
        ({}, (0.5, 0.25)),
        ({"num_retractions": 1}, (None, 0.25)),
        ({"prefill_finished_time": None}, (0.5, None)),
        ({"forward_entry_time": None, "queue_time": 0.0}, (None, None)),
    ],
)
def test_sglangs_meta_info(times_of, streamed, changed, times):
    meta = {"queue_time": 0.5, "forward_entry_time": 1.7e9, "prefill_finished_time": 1.7e9 + 0.25, "num_retractions": 0}
    reply = {"text": "a", "meta_info": meta | changed | {"completion_tokens": 1, "finish_reason": {"type": "stop"}}}
    body = event(reply) + DONE if streamed else json.dumps(reply).encode()
    assert times_of([1.0, body], SGLang, stream=streamed) == times
