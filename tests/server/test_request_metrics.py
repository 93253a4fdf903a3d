"""A reply's `metrics`: the server's own times for it, in vLLM's shape."""

import time

import pytest

from evalkit_server import Engine
from evalkit_server.generation import Prompt, Sampling
from tests.support.processes import wait_for

pytestmark = pytest.mark.slow
ASKED = {"model": "m", "max_tokens": 5, "extra_body": {"ignore_eos": True}}
HI = [{"role": "user", "content": "hi"}]
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("route", ["chat", "completions"])
def test_each_route_gives_them_beside_the_usage(client, route, streamed):
    create, given = (client.chat.completions.create, {"messages": HI})
    if route == "completions":
        create, given = client.completions.create, {"prompt": "hi"}
    began = time.monotonic()
    *before, last = create(**ASKED, **given, **STREAMED) if streamed else [create(**ASKED, **given)]
    waited_ms, metrics = 1e3 * (time.monotonic() - began), last.metrics
    assert not any(hasattr(chunk, "metrics") for chunk in before)
    stages = [metrics.pop(name) for name in ("queue_time_ms", "time_to_first_token_ms", "generation_time_ms")]
    assert min(stages) > 0
    assert sum(stages) < waited_ms
    assert metrics == pytest.approx({"mean_itl_ms": stages[2] / 4, "tokens_per_second": 5e3 / sum(stages[1:])})


def test_one_token_has_no_gaps_and_several_choices_have_no_metrics(client):
    metrics = client.completions.create(model="m", prompt="hi", max_tokens=1).metrics
    assert (metrics["generation_time_ms"], metrics["mean_itl_ms"]) == (0, None)
    assert client.completions.create(prompt="hi", n=2, **ASKED).metrics is None
    assert client.completions.create(prompt=["hi", "ho"], **ASKED).metrics is None


def test_the_engine_counts_the_wait_for_a_slot_as_queue_and_the_prompt_as_prefill(folder):
    """The truth is when the model's forward passes began."""
    passes, ended = [], []
    with Engine(folder, device="cpu", slots=1, prefill_chunk=16) as engine:
        engine._model.register_forward_pre_hook(lambda *_: passes.append(time.monotonic()))
        for token in (1, 2):  # each takes three passes for its prompt, and two more for its reply
            sampling = Sampling(max_tokens=3, ignore_eos=True)
            engine.submit(Prompt([token] * 40), sampling, lambda output: output.times and ended.append(output.times))
        wait_for(lambda: len(ended) == 2)
    first, second = ended
    assert first.queued < first.scheduled < passes[0] < passes[2] < first.first_token < passes[3]
    assert passes[4] < first.last_token < second.scheduled < passes[5] < passes[7] < second.first_token < passes[8]
