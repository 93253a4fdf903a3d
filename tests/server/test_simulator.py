"""The simulator's times are arithmetic, which other tests take as the truth."""

import asyncio

import openai
import pytest

from evalkit_server import simulator
from evalkit_server.engine_model import Profile
from evalkit_server.generation import Prompt, Sampling
from evalkit_server.simulator import BatchingSimulator, Behaviour, Simulator
from tests.support.clock import JumpingLoop
from tests.support.processes import served


def test_the_simulated_server(perf):
    flags = ("--ttft-ms", 100, "--gap-ms", 10, "--slots", 2, "--failure-rate", 0.25, "--served-model-name", "named")
    with served("serve", "--simulate", *flags) as url:
        (made,) = perf(url, model=None, parallel=6, number=24, output_tokens=6)
    assert made.model == "named"
    assert made.prompt_tokens.p50 == 128
    assert made.completion_tokens.p50 == 6
    assert made.requests.failed == 6
    assert made.failures[0].kind == "http"
    assert made.ttft.min > 0.095
    assert made.latency.min > 0.145
    assert made.duration > 18 * 0.145 / 2  # two at a time


@pytest.fixture
def token_times(monkeypatch):
    """For requests that start together, each (prompt, output tokens): the milliseconds to each of their tokens."""
    loop = JumpingLoop()
    monkeypatch.setattr(simulator, "monotonic", loop.time)

    async def ask(backend, *requests):
        began, times = loop.time(), [[] for _ in requests]
        for own, (ids, count) in zip(times, requests, strict=True):
            backend.submit(Prompt(ids), Sampling(max_tokens=count), lambda _, own=own: own.append(loop.time() - began))
        await asyncio.sleep(60)
        return [[round(1e3 * time, 6) for time in own] for own in times]

    yield lambda *given: loop.run_until_complete(ask(*given))
    loop.close()


def test_by_default_neither_the_batch_nor_the_prompt_costs_anything(token_times):
    backend = Simulator(Behaviour(), 4, 10, 9999)
    assert token_times(backend, ([1] * 999, 3), ([1], 2)) == [[100, 120, 140], [100, 120]]


def test_a_gap_grows_with_the_batch(token_times):
    backend = Simulator(Behaviour(gap_ms_per_request=5), 3, 10, 9999)
    assert token_times(backend, ([1], 3)) == [[100, 120, 140]]
    assert token_times(backend, ([1], 2), ([1], 2), ([1], 2)) == [[100, 130]] * 3


def test_a_prompt_costs_for_each_token_that_is_not_cached(token_times):
    backend = Simulator(Behaviour(prefill_ms_per_token=0.5), 4, 10, 9999, cache_tokens=160)
    first, second = list(range(100)), list(range(1, 101))
    assert token_times(backend, (first, 1)) == [[150]]
    assert token_times(backend, (first, 1)) == [[102]]
    assert token_times(backend, (second, 1)) == [[150]]
    assert token_times(backend, (first, 1)) == [[118]]  # two of its six blocks were evicted
    backend.reset_prefix_cache()
    assert token_times(backend, (first, 1)) == [[150]]


@pytest.mark.parametrize(("flags", "hit"), [((), 0), (("--prefix-cache",), 48)])
def test_a_conversation_hits_its_earlier_turn_and_reply(flags, hit):
    with (
        served("serve", "--simulate", "--ttft-ms", 0, "--gap-ms", 0, *flags) as url,
        openai.OpenAI(base_url=f"{url}/v1", api_key="none") as client,
    ):
        messages = [{"role": "user", "content": "word " * 30}]
        reply = client.chat.completions.create(model="simulated", messages=messages, max_tokens=20)
        messages += [reply.choices[0].message, {"role": "user", "content": "and then"}]
        second = client.chat.completions.create(model="simulated", messages=messages, max_tokens=1)
        client.post(f"{url}/reset_prefix_cache", cast_to=object)
        third = client.chat.completions.create(model="simulated", messages=messages, max_tokens=1)
    assert [item.usage.prompt_tokens_details.cached_tokens for item in (reply, second, third)] == [0, hit, 0]


@pytest.mark.parametrize("field", [{"prompt_logprobs": 0}, {"response_format": {"type": "json_object"}}])
def test_what_needs_a_model_is_refused(host, field):
    with pytest.raises(openai.BadRequestError, match="A simulated model"):
        host(Simulator(Behaviour(), 1, 1, 99)).completions.create(model="m", prompt="a", extra_body=field)


@pytest.mark.parametrize(
    ("choice", "name"), [("required", "f"), ({"type": "function", "function": {"name": "g"}}, "g")]
)
def test_a_forced_call(choice, name):
    tools = [{"type": "function", "function": {"name": name}} for name in "fg"]
    with served("serve", "--simulate", "--ttft-ms", 0, "--gap-ms", 0) as url:
        create = openai.OpenAI(base_url=f"{url}/v1", api_key="none").chat.completions.create
        reply = create(model="", messages=[{"role": "user", "content": "hi"}], tools=tools, tool_choice=choice)
    message = reply.choices[0].message
    assert (message.content, message.tool_calls[0].function.name) == (None, name)


def test_a_reply_without_a_cap_ends_at_the_context(token_times):
    (times,) = token_times(Simulator(Behaviour(), 1, 0, context=20), ([1] * 15, None))
    assert len(times) == 5


@pytest.mark.parametrize(
    "make",
    [
        lambda: Simulator(Behaviour(ttft_ms=30, gap_ms=10), 1, 9, 999),
        lambda: BatchingSimulator(Profile(step_ms=10, max_sequences=1, prefill_chunk=16), 9, 999),
    ],
)
def test_the_times_in_a_replys_metrics_are_those_of_arithmetic(monkeypatch, make):
    loop, ended = JumpingLoop(), []
    monkeypatch.setattr(simulator, "monotonic", loop.time)

    async def ask(backend):
        for _ in range(2):
            backend.submit(Prompt([1] * 40), Sampling(max_tokens=3), lambda out: out.times and ended.append(out.times))
        await asyncio.sleep(1)

    loop.run_until_complete(ask(make()))
    loop.close()
    milliseconds = [[round(1e3 * at, 6) for at in vars(times).values()] for times in ended]
    assert milliseconds == [[0, 0, 30, 50], [0, 50, 80, 100]]
