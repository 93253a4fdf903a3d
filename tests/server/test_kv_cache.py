"""Preemption, the prefix cache, and the size of the KV cache."""

import logging
import queue
import threading

import pytest
import torch

from evalkit.analysis.summary.server_metrics import cache_hit_fraction
from evalkit_server import Engine
from evalkit_server.engine import attention, memory
from evalkit_server.generation import Prompt, Sampling, StartError
from evalkit_server.prefixes import BLOCK_SIZE
from tests.support.greedy import GREEDY, TEXTS, check_preempted
from tests.support.hosting import backend_for, hosted
from tests.support.processes import stored

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "sampling",
    [
        {},
        {"temperature": 1, "seed": 3, "frequency_penalty": 1},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "string", "minLength": 60}}}},
    ],
)
def test_a_preempted_sequence_gives_the_same_output(folder, sampling):
    check_preempted(folder, **sampling)


def test_sequences_of_any_length_attend_in_groups(engine, monkeypatch):
    prompts = [[row + 1] * length for row, length in enumerate([700, 3, 290, 650, 40, 41])]
    settings = GREEDY | {"max_tokens": 90}
    alone = [engine.generate(prompt, **settings)[0] for prompt in prompts]
    assert engine.generate(prompts, **settings) == alone
    monkeypatch.setattr(attention, "gather_limit", lambda _: 300)
    assert engine.generate(prompts, **settings) == alone


def test_memory_that_was_never_written_is_never_read(folder, engine):
    with Engine(folder, device="cpu", slots=8) as fresh:
        with torch.inference_mode():
            for layer in fresh._scheduler._stepper._model.cache.layers:
                for tensor in layer:
                    tensor.fill_(torch.nan)
        assert fresh.generate(TEXTS, **GREEDY) == engine.generate(TEXTS, **GREEDY)


def test_the_memory_of_four_contexts_runs_64_short_requests_at_once(folder):
    with Engine(folder, device="cpu", max_model_len=2048, kv_cache_tokens=4 * 2048) as engine:
        running, submitted = queue.SimpleQueue(), threading.Event()

        def count(_):
            submitted.wait(60)  # or the first might end before the last has come
            running.put(len(engine._scheduler.running))

        for row in range(64):
            engine.submit(Prompt([row] * 32), Sampling(max_tokens=64, ignore_eos=True), count)
        submitted.set()
        assert max(running.get(timeout=60) for _ in range(64 * 64)) == 64
        assert engine.load().preemptions == 0


def cached(engine, *prompts, **settings):
    return [result.cached_tokens for result in engine.generate(list(prompts), max_tokens=1, **settings)]


def test_what_the_prefix_cache_serves(engine):
    engine.reset_prefix_cache()
    prefix = list(range(100))
    assert cached(engine, [*prefix, 1]) == [0]
    assert cached(engine, [*prefix, 2]) == [96]
    assert cached(engine, prefix[:96]) == [80]  # the last token is computed, for its logits
    assert cached(engine, [200, *prefix[1:]]) == [0]
    assert cached(engine, prefix, cache_salt="other") == [0]
    engine.reset_prefix_cache()
    assert cached(engine, prefix) == [0]


def test_a_conversation_reuses_its_replies(engine):
    (first,) = engine.generate([201] * 10, **GREEDY | {"max_tokens": 39})
    assert cached(engine, [*first.prompt_token_ids, *first.token_ids, 1, 2]) == [48]


def test_requests_that_arrive_together_compute_their_prefix_once(folder):
    with Engine(folder, device="cpu", slots=8) as engine:
        assert cached(engine, *[[*range(100), last] for last in range(4)]) == [0, 96, 96, 96]


def test_the_least_recently_used_prefix_is_evicted_from_its_end(folder):
    first, second, third = ([token] * 49 for token in (1, 2, 3))
    with Engine(folder, device="cpu", kv_cache_tokens=9 * BLOCK_SIZE) as engine:
        hits = [cached(engine, prompt)[0] for prompt in (first, second, first, third, first, second)]
    assert hits == [0, 0, 48, 0, 48, 32]


@pytest.mark.parametrize(("flags", "hit"), [((), 64), (("--no-prefix-cache",), 0)])
def test_perf_reads_the_hits_from_usage_and_from_metrics(folder, perf, flags, hit):
    with backend_for("--model", folder, *flags) as engine, hosted(engine) as url:
        (made,) = perf(url, prompt="x" * 60, max_tokens=2, number=4, server_metrics=True, no_test_connection=True)
    assert [row["prompt_tokens"] for row in stored()] == [77] * 4
    assert [row["cached_tokens"] for row in stored()] == [0, hit, hit, hit]
    assert cache_hit_fraction(made.to_dict()["server_metrics"]) == pytest.approx(3 * hit / (4 * 77))


def fitted(free, context, may_shorten=False, slots=256, asked=None):
    sizes = memory.fit_cache(free, 0.5, 1000, memory.Sizes(slots, 256, context, may_shorten, asked))
    return sizes.cache_tokens, sizes.context


def test_the_cache_is_sized_from_memory():
    assert fitted(64 * 10**6, 8192) == (32_000, 8192)
    assert fitted(64 * 10**6, 8192, slots=2) == (16_384, 8192)
    assert fitted(64 * 10**6, 131_072, may_shorten=True) == (32_000, 32_000)
    assert fitted(64 * 10**6, 48_000) == (48_000, 48_000)
    assert fitted(64 * 10**6, 8192, may_shorten=True, asked=1000) == (1008, 1000)
    with pytest.raises(StartError, match=r"holds 57,600 tokens, not 131,072. Lower --max-model-len"):
        fitted(64 * 10**6, 131_072)
    with pytest.raises(StartError, match="Lower --kv-cache-tokens"):
        fitted(64 * 10**6, 8192, asked=60_000)
    with pytest.raises(StartError, match="cannot hold one context"):
        fitted(64 * 10**6, 8192, asked=4096)


def test_a_full_step_is_measured_and_kept_out_of_the_cache(tiny, monkeypatch, caplog):
    monkeypatch.setattr(memory, "free_bytes", lambda _: 2**30)
    with caplog.at_level(logging.INFO, "evalkit_server"):
        Engine(tiny(vocab_size=50_000, max_position_embeddings=8192), device="cpu").close()
    *_, cache, step = next(record.args for record in caplog.records if "Batching" in record.msg)
    assert step * 2**30 > 256 * 50_000 * 4  # the logits alone
    assert cache == pytest.approx(0.3 * (1 - step), abs=0.001)
