"""The engine model, against arithmetic, against a plain scheduler written apart from it, and over a socket."""

import json
from pathlib import Path
from random import Random

import numpy as np
import pytest

from evalkit_server.engine_model import Profile, Scheduler, Sequence
from evalkit_server.generation import StartError
from evalkit_server.prefixes import BLOCK_SIZE, BlockKeys, SharedBlocks
from tests.support.batching import A, D, G, long_run
from tests.support.processes import run, served


def token_times(profile, sequences):
    """For sequences that arrive together: when each got each of its tokens, in milliseconds."""
    scheduler, now, times, decoding = Scheduler(profile), 0.0, {own: [] for own in sequences}, set()
    for sequence in sequences:
        scheduler.add(sequence)
    while not scheduler.is_idle:
        step = scheduler.step()
        now += 1e3 * step.seconds
        decoding = decoding - set(step.preempted) | set(step.started)
        for sequence in decoding:
            times[sequence].append(now)
        decoding -= set(step.finished)
        assert 0 <= scheduler.used_tokens <= (profile.kv_tokens or 10**9)
    assert scheduler.held_tokens == scheduler.used_tokens == 0
    return list(times.values())


def plainly(profile, lengths):
    """The same, from the description alone, with every count made again at every step."""
    waiting = [{"prompt": prompt, "output": output, "times": []} for prompt, output in lengths]
    everyone, running, now, room = list(waiting), [], 0.0, profile.kv_tokens or 10**9

    def held(own):
        return own["prompt"] + len(own["times"])

    while waiting or running:
        was_short = False
        while sum(map(held, running)) > room:
            waiting.insert(0, running.pop())
            was_short = True
        budget = left = profile.prefill_chunk - sum(not own["unread"] for own in running)
        for own in [*running, *waiting]:
            if not any(own is other for other in running):
                is_full = len(running) == profile.max_sequences or sum(map(held, running)) + held(own) > room
                if left <= 0 or was_short or is_full:
                    break
                own["unread"] = held(own)
                running.append(waiting.pop(0))
            read = min(own["unread"], max(left, 0))
            own["unread"], left = own["unread"] - read, left - read
        now += 1e3 * profile.step_seconds(len(running), sum(map(held, running)), budget - left)
        for own in running:
            own["times"] += [] if own["unread"] else [now]
        running = [own for own in running if len(own["times"]) < own["output"]]
    return [own["times"] for own in everyone]


@pytest.mark.parametrize("seed", range(40))
def test_it_agrees_with_a_plain_scheduler(seed):
    random = Random(seed)
    limits = {"prefill_chunk": random.choice([8, 64]), "max_sequences": random.choice([1, 3, 16])}
    costs = {"ms_per_sequence": 1, "ms_per_context_token": 0.01, "ms_per_prefill_token": 0.1}
    profile = Profile(step_ms=10, kv_tokens=random.choice([None, 70, 150]), **costs, **limits)
    lengths = [(random.randint(1, 40), random.randint(1, 30)) for _ in range(12)]
    got = token_times(profile, [Sequence(*own) for own in lengths])
    for ours, theirs in zip(got, plainly(profile, lengths), strict=True):
        assert ours == pytest.approx(theirs)


def test_a_long_prompt_is_read_in_chunks_and_delays_the_others():
    profile = Profile(step_ms=10, ms_per_prefill_token=1, prefill_chunk=100)
    short, long = token_times(profile, [Sequence(1, 4), Sequence(200, 1)])
    assert short == pytest.approx([110, 219, 231, 241])
    assert long == pytest.approx([231])


def test_the_newest_is_preempted_and_computed_again():
    profile = Profile(step_ms=10, ms_per_prefill_token=1, kv_tokens=24)
    old, new = token_times(profile, [Sequence(10, 6), Sequence(10, 4)])
    assert old == pytest.approx([30, 40, 50, 60, 70, 80])
    assert new == pytest.approx([30, 40, 50, 80 + 10 + 13])


def test_a_cached_prefix_is_not_read_again():
    profile = Profile(step_ms=10, ms_per_prefill_token=1, max_sequences=1, prefix_cache=True)
    sequences = [Sequence(100, 1, BlockKeys([*range(70), *[last] * 30], {}, "")) for last in (1, 2)]
    assert token_times(profile, sequences) == [[pytest.approx(110)], [pytest.approx(110 + 10 + 36)]]
    assert [own.cached_tokens for own in sequences] == [0, 64]


@pytest.mark.parametrize(("caches", "reserves", "at_once"), [(True, 1, 4), (True, 0, 5), (False, 0, 1)])
def test_sequences_that_open_alike_share_that_room(caches, reserves, at_once):
    profile = Profile(step_ms=10, kv_tokens=160 + 4 * 25, prefix_cache=caches, reserves_output=reserves)
    sequences = [Sequence(180, 5, BlockKeys([*range(160), *[own] * 25], {}, "")) for own in range(6)]
    assert [round(times[0]) for times in token_times(profile, sequences)].count(10) == at_once


@pytest.mark.parametrize("seed", range(10))
def test_shared_blocks_are_counted_once(seed):
    random, shared, running = Random(seed), SharedBlocks(), []
    for _ in range(200):
        if running and random.random() < 0.45:
            shared.release(running.pop(random.randrange(len(running))))
        else:
            ids = [token for _ in range(5) for token in [random.randint(0, 1)] * BLOCK_SIZE]
            running.append(BlockKeys(ids, {}, "").first(random.randint(1, 5)))
            shared.hold(running[-1])
        assert shared.saved_tokens == BLOCK_SIZE * (sum(map(len, running)) - len(set().union(*running)))


def test_a_cancelled_sequence_frees_its_room():
    scheduler = Scheduler(Profile(step_ms=1, prefill_chunk=10, max_sequences=2))
    for sequence in (sequences := [Sequence(5, 9), Sequence(50, 9), Sequence(5, 9)]):
        scheduler.add(sequence)
    scheduler.step()
    for sequence in sequences:
        scheduler.cancel(sequence)
    assert (scheduler.is_idle, scheduler.held_tokens) == (True, 0)


def test_the_mean_step_follows_the_formula_for_a_steady_rate():
    rate, inputs, outputs = 5, 600, 300
    busy = rate * (0.05 * outputs + 0.0002 * outputs * (inputs + outputs / 2) + 0.05 * inputs) / 1e3
    assert long_run(G, rate, requests=5000).tpot.mean() == pytest.approx(0.010 / (1 - busy), rel=0.08)


def test_the_known_truths_of_three_servers():
    assert long_run(A, concurrency=64, requests=3000).throughput == pytest.approx(4.2, rel=0.02)
    assert long_run(G, concurrency=512, requests=8000).throughput == pytest.approx(9.8, rel=0.02)
    ttft = long_run(D, concurrency=32, requests=1000).ttft
    assert np.percentile(ttft, [50, 99]) == pytest.approx([0.146, 0.224], rel=0.01)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.json", '\ufeff{"step_ms": 5,\r\n "kv_tokens": 1000}'),
        ("p.toml", "step_ms = 5\nkv_tokens = 1_000"),
        ("p.YML", "step_ms: 5e0\nkv_tokens: 1000"),
    ],
)
def test_a_profile_is_json_toml_or_yaml(name, text):
    Path(name).write_text(text)
    assert Profile.read(Path(name)) == Profile(step_ms=5, kv_tokens=1000)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"step_ms": 5, "max_seqs": 1}', "unknown field `max_seqs`.*max_sequences"),
        ('{"step_ms": -1}', r"> 0.*step_ms"),
        ("{}", "missing required field `step_ms`"),
        ("step_ms: 5", "JSON is malformed"),
        (" " * 2**21, "limit of 1 MiB"),
    ],
    ids=["unknown", "negative", "missing", "malformed", "large"],
)
def test_a_bad_profile_is_refused(text, message):
    Path("p.json").write_text(text)
    with pytest.raises(StartError, match=message):
        Profile.read(Path("p.json"))


def test_it_serves_a_profile(perf):
    profile = {"step_ms": 20, "ms_per_prefill_token": 1, "max_sequences": 9, "tokens_per_chunk": 4, "kv_tokens": 600}
    Path("p.json").write_text(json.dumps(profile))
    with served("serve", "--simulate", "--profile", "p.json", "--slots", 1, "--prefix-cache") as url:
        (made,) = perf(url, model=None, parallel=2, number=6, input_tokens=40, prefix_length=32, output_tokens=9)
        (too_long,) = perf(url, model=None, number=1, input_tokens=600, output_tokens=9)
    assert made.requests.ok == 6
    assert made.tokens_per_chunk == 9 / 3
    assert made.cached_tokens.p50 == 32
    assert made.duration > 6 * (9 * 0.020 + 0.040) / 1.02  # each waits for the other
    assert "exceed the context of 600" in too_long.failures[0].example
    assert "leave out --gap-ms" in run("serve", "--simulate", "--profile", "p.json", "--gap-ms", 1, status=2).stderr
