"""The engine model's further terms against arithmetic, and its short cuts against one step at a time."""

from random import Random

import numpy as np
import pytest
from msgspec.structs import replace

from evalkit.commands.profile.chunk_times import ChunkTimes, Shape
from evalkit_server.engine_model import Profile, Scheduler
from evalkit_server.prefixes import BLOCK_SIZE, BlockKeys, SimulatedPrefixCache
from tests.support.profiles import hidden_engine

PLAIN = Profile(step_ms=10, ms_per_prefill_token=1, delay_ms=1)


def times_ms(engine, *requests):
    """Each request is its time in ms, its prompt's tokens and its reply's."""
    planned = ChunkTimes.planned([Shape(*lengths) for _, *lengths in requests], None, [at / 1e3 for at, *_ in requests])
    return [(1e3 * times).round(6).tolist() for times in planned.replayed(engine).times]


def test_a_prompt_shares_its_step_with_the_streams():
    assert times_ms(PLAIN, (0, 5, 4), (20, 30, 2)) == [[16, 26, 66, 76], [66, 76]]


def test_with_prefill_first_it_has_a_step_of_its_own():
    assert times_ms(replace(PLAIN, prefill_first=True), (0, 5, 4), (20, 30, 2)) == [[16, 26, 76, 86], [66, 76]]


def test_an_engine_that_plans_ahead_admits_a_step_later():
    assert times_ms(replace(PLAIN, plans_ahead=True), (0, 5, 4), (20, 30, 2)) == [[16, 26, 36, 76], [76, 86]]


def test_reserving_room_for_replies_queues_what_would_be_preempted():
    engine, requests = replace(PLAIN, kv_tokens=12), [(0, 4, 4), (0.5, 4, 4)]
    assert times_ms(engine, *requests) == [[15, 29, 39, 49], [29, 39, 65, 75]]
    assert times_ms(replace(engine, reserves_output=1), *requests) == [[15, 25, 35, 45], [59, 69, 79, 89]]


@pytest.mark.parametrize(
    ("costs", "ttft"),
    [
        ({"ms_per_prefill_pair": 0.01, "prefill_chunk": 30}, 1 + 40 + 100 + 50),
        ({"ms_per_prompt": 7, "prefill_chunk": 30}, 1 + 40 + 100 + 7),
        ({"ms_for_prefill_tokens": {8: 24, 16: 24}, "prefill_chunk": 30}, 1 + 40 + 3 * (24 + 14) + 24),
        ({"ms_per_prefill_pair_below": {64: 1, 128: 0.01, 256: 1}, "prefill_chunk": 30}, 1 + 40 + 100 + 50),
        ({"ms_per_prefill_pair_below": {100: 1}, "ms_per_prefill_pair": 0.02}, 1 + 10 + 100 + 100),
        ({"delay_ms_per_token": 0.5}, 51 + 10 + 100),
        ({"cached_template_tokens": 24}, 1 + 10 + 76),
    ],
)
def test_each_term_of_a_first_token(costs, ttft):
    assert times_ms(replace(PLAIN, **costs), (0, 100, 1)) == [[ttft]]


def test_sequences_are_priced_on_a_curve():
    engine = Profile(step_ms=10, ms_per_sequence=1, ms_for_sequences={16: 44, 4: 20})
    assert [1e3 * engine.step_seconds(n, 0, 0) for n in (1, 4, 10, 20)] == pytest.approx([15, 30, 42, 58])


@pytest.mark.parametrize("seed", range(25))
def test_coasting_changes_no_time_and_slowing_scales_each(seed, monkeypatch):
    random = Random(seed)
    engine = replace(hidden_engine(seed), kv_tokens=random.choice([None, 3000]), delay_ms=2)
    shapes = [Shape(random.randint(1, 1500), random.randint(1, 300)) for _ in range(40)]
    due = np.cumsum([random.expovariate(2) for _ in shapes])
    coasted = np.concatenate(ChunkTimes.planned(shapes, None, due.tolist()).replayed(engine).times)
    slowed = np.concatenate(ChunkTimes.planned(shapes, None, (2 * due).tolist()).replayed(engine.slower(2)).times)
    monkeypatch.setattr(Scheduler, "coast", lambda self, seconds: [])
    stepped = ChunkTimes.planned(shapes, None, due.tolist()).replayed(engine).times
    assert np.concatenate(stepped) == pytest.approx(coasted)
    assert slowed == pytest.approx(2 * coasted)
    size = engine.tokens_per_chunk
    assert [len(times) for times in stepped] == [1 + -(-(shape.output - 1) // size) for shape in shapes]


@pytest.mark.parametrize("seed", range(10))
def test_a_prefix_cache_hits_as_far_as_it_has_every_block(seed):
    random, cache = Random(seed), SimulatedPrefixCache(20 * BLOCK_SIZE)
    for _ in range(200):
        ids = [block for block in random.choices([0, 0, 1], k=random.randint(1, 12)) for _ in range(BLOCK_SIZE)]
        keys, blocks = BlockKeys(ids, {}, ""), (len(ids) - 1) // BLOCK_SIZE
        held = next((block for block in range(blocks) if keys[block] not in cache.keys), blocks)
        assert cache.cached_tokens(keys, len(ids)) == held * BLOCK_SIZE
        cache.add(keys, len(ids))
        assert len(cache.keys) <= 20
