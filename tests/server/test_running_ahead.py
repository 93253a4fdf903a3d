"""A step is launched before the tokens of the one before it are read. That must change no reply."""

import queue
import random
from types import SimpleNamespace

import pytest

from evalkit_server import Engine
from evalkit_server.engine import core
from evalkit_server.engine.steppers import Batcher
from evalkit_server.engine.transfers import Download
from evalkit_server.generation import Prompt, ReplyFormat, Result, Sampling
from tests.support.greedy import GREEDY, check_greedy, check_preempted
from tests.support.processes import wait_for

pytestmark = pytest.mark.slow
SETTINGS = [
    {"temperature": 0},
    {"top_p": 0.9, "top_logprobs": 2},
    {"stop_token_ids": list(range(40)), "min_tokens": 3, "max_tokens": 30},
    {"stop": ["a", "e", "1", "%"]},
    {"frequency_penalty": 1.5, "presence_penalty": -1, "repetition_penalty": 1.3},
    {"allowed_token_ids": [1, 2, 256], "logit_bias": {1: 2}},
    {"prompt_logprobs": 0},
]


def test_greedy_ids_are_those_of_transformers(folder, running_ahead):
    check_greedy(folder)
    check_preempted(folder)


def replies(engine, seed, together):
    """Of 24 requests of all kinds that share prefixes. Together, they run beside others that are cancelled."""
    draw, results = random.Random(seed), []
    for number in range(24):
        prompt = Prompt([number % 3] * draw.choice([0, 16, 33]) + draw.choices(range(256), k=draw.randint(1, 20)))
        settings = draw.choice([*SETTINGS, None])
        if settings is None:
            prompt.grammar = engine.grammar(ReplyFormat({"enum": ["yes", "no", [1, 2, 3]]}), False)
        sampling = Sampling(**{"seed": number, "max_tokens": draw.choice([1, 2, 16, 40])} | (settings or {}))
        results.append(result := Result(prompt.ids))
        engine.submit(prompt, sampling, result.add)
        if together:
            outputs = queue.SimpleQueue()
            cancel = engine.submit(Prompt(prompt.ids), Sampling(ignore_eos=True), outputs.put)
            if number % 2:
                outputs.get(timeout=60)
            cancel()
        else:
            wait_for(lambda: results[-1].finish_reason)
    wait_for(lambda: all(result.finish_reason for result in results))
    return [(r.token_ids, r.text, r.finish_reason, len(r.logprobs), len(r.prompt_logprobs)) for r in results]


@pytest.mark.parametrize("seed", range(4))
def test_any_mix_of_requests_gives_the_replies_that_each_gets_alone(folder, monkeypatch, seed):
    with Engine(folder, device="cpu", slots=6, prefill_chunk=24, kv_cache_tokens=160) as engine:
        alone = replies(engine, seed, together=False)
        engine.reset_prefix_cache()
        monkeypatch.setattr(Download, "has_arrived", False)
        assert replies(engine, seed, together=True) == alone
        wait_for(lambda: engine.load().cache_usage == 0)
    assert {reason for _, _, reason, *_ in alone} == {"stop", "length"}


@pytest.mark.parametrize(("is_running", "expected"), [(True, "FFtFtt"), (False, "FtFtFt")])
def test_a_forward_pass_goes_before_the_last_token_only_if_that_is_not_ready(folder, monkeypatch, is_running, expected):
    """F is a forward pass and t a token. None is spent on a token beyond max_tokens."""
    events = []
    monkeypatch.setattr(Download, "has_arrived", not is_running)
    with Engine(folder, device="cpu", slots=2) as engine:
        engine._model.register_forward_pre_hook(lambda *_: events.append("F"))
        engine.submit(Prompt([5, 6]), Sampling(**GREEDY | {"max_tokens": 3}), lambda _: events.append("t"))
        wait_for(lambda: events.count("t") == 3)
    assert "".join(events) == expected


def test_a_graph_is_replayed_before_tokens_that_are_ready_go_out(folder, monkeypatch):
    events = []
    graphs = SimpleNamespace(replay=lambda *_: events.append("G"))  # None, so the step is an ordinary one
    monkeypatch.setattr(core, "Batcher", lambda model, _: Batcher(model, graphs))
    with Engine(folder, device="cpu", slots=2) as engine:
        engine.submit(Prompt([5, 6]), Sampling(**GREEDY | {"max_tokens": 3}), lambda _: events.append("t"))
        wait_for(lambda: events.count("t") == 3)
    assert "".join(events) == "GGtGtt"
