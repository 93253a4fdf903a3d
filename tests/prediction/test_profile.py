"""`evalkit profile`, on engines whose settings it is not told."""

import json
from functools import partial
from pathlib import Path
from random import Random

import numpy as np
import pytest
from msgspec.structs import replace

import evalkit
from evalkit.commands.profile.chunk_times import ChunkTimes, Shape
from evalkit.commands.profile.costs import Observations
from evalkit.commands.profile.limits import Limits, Wave, limits_of
from evalkit.commands.profile.plan import Budget
from evalkit.commands.profile.result import Profiled
from evalkit.commands.profile.work import Work
from evalkit.prediction.engine import SimulatedEngine
from evalkit.report.presentation import as_text
from evalkit_server.engine_model import Profile
from tests.support.batching import A, Bench, G, K, target
from tests.support.processes import query, run, served
from tests.support.profiles import hidden_engine, noisy_bench
from tests.support.scripted import DONE, Reply, delta, error, text, usage

COSTS = ("step_ms", "ms_per_prefill_token")
SMALL = Budget(200, 2_000_000, 80)


def problems(profile):
    return [reason.name for reason in profile.measured.reasons() if reason.is_problem]


def shown(bench, profile):
    result = Profiled([stored.run for stored in bench.data.values()], profile, None)
    return " ".join(as_text(result.presentation()).split())


def test_it_finds_the_costs_and_a_limit_on_sequences_and_claims_no_other():
    profile = (bench := noisy_bench()).profile(A.profile, SMALL)
    engine = profile.engine
    assert [getattr(engine, cost) for cost in COSTS] == pytest.approx([30, 0.1], rel=0.03)
    assert engine.ms_per_sequence == pytest.approx(0.3, rel=0.15)
    assert (engine.max_sequences, engine.prefill_chunk, engine.kv_tokens) == (32, 512, None)
    assert not any([engine.prefix_cache, engine.prefill_first, engine.plans_ahead, engine.ms_per_prefill_pair])
    assert not problems(profile)
    assert f"Sequences 32 at once KV cache at least {profile.measured.covered.kv_tokens:,} tokens" in shown(
        bench, profile
    )


def test_it_finds_that_steps_are_planned_ahead_though_its_waves_do_not_show_that():
    engine = hidden_engine(23)
    assert engine.plans_ahead
    assert noisy_bench(23).profile(engine).engine.plans_ahead


@pytest.mark.parametrize("reserves", [0, 0.5, 1])
def test_it_finds_the_kv_cache_and_how_it_is_filled(reserves):
    profile = noisy_bench().profile(replace(K.profile, reserves_output=reserves), SMALL)
    assert profile.engine.kv_tokens == pytest.approx(12_000, rel=0.04)
    assert profile.engine.reserves_output == pytest.approx(reserves, rel=0.2)
    assert profile.measured.unreached == ["max_sequences"]


def test_a_cache_that_holds_back_even_short_requests_is_no_limit_on_sequences():
    profile = noisy_bench().profile(replace(K.profile, kv_tokens=3000, reserves_output=1), SMALL)
    assert profile.engine.kv_tokens == pytest.approx(3000, rel=0.06)
    assert "max_sequences" in profile.measured.unreached


@pytest.mark.parametrize(
    "hidden",
    [
        {"prefix_cache": True, "delay_ms": 40, "cache_block": 16},
        {"prefix_cache": True, "cache_block": 128, "ms_per_prefill_token": 0.4},
        {"prefill_first": True, "max_sequences": 16},
        {"ms_per_prefill_pair": 2e-5},
        {"max_sequences": 1},
        {"max_sequences": 2},
        {"tokens_per_chunk": 4, "prefill_chunk": 2048, "ms_per_sequence": 0.3},
    ],
    ids=str,
)
def test_it_finds_what_else_an_engine_has(hidden):
    profile = noisy_bench().profile(replace(A.profile, **hidden), SMALL)
    assert {name: getattr(profile.engine, name) for name in hidden} == pytest.approx(hidden, rel=0.1)
    assert profile.measured.error("tpot") < 0.05
    assert not problems(profile)


def test_it_finds_what_short_prompts_cost_where_the_server_says_how_much_it_read():
    hidden = {"ms_for_prefill_tokens": {16: 48}, "ms_per_prefill_pair_below": {64: 0.002}, "cache_block": 32}
    (bench := noisy_bench()).tells_cached_tokens = True
    engine = bench.profile(replace(A.profile, prefix_cache=True, **hidden), SMALL).engine
    for name, value in hidden.items():
        assert getattr(engine, name) == pytest.approx(value, rel=0.15)


def test_it_finds_that_four_sequences_run_faster_than_three():
    engine = noisy_bench().profile(replace(A.profile, ms_for_sequences={3: 30, 4: 15}), SMALL).engine
    assert [engine.step_seconds(batch, 0, 0) for batch in (1, 3, 4)] == pytest.approx([0.04, 0.06, 0.045], rel=0.04)


def test_no_price_of_attention_comes_from_prompts_without_a_context():
    engine = noisy_bench().profile(replace(A.profile, ms_for_prefill_tokens={8: 32}), SMALL).engine
    assert not engine.ms_per_prefill_pair_below


@pytest.mark.parametrize("budget", [Budget(300, 5_000_000, 1280), Budget(300, 60_000, 1280), Budget(60, 10**8, 10)])
def test_it_keeps_to_its_budget(budget):
    profile = (bench := Bench()).profile(G.profile, budget)
    tokens = sum(
        (stored.rows["prompt_tokens"] + stored.rows["completion_tokens"]).sum() for stored in bench.data.values()
    )
    assert tokens <= budget.tokens
    assert bench.now <= budget.seconds
    assert profile.measured.covered.sequences <= budget.concurrency
    assert ("max_sequences" in profile.measured.unreached) == (profile.engine.max_sequences != 256)


def test_a_server_that_others_share_does_not_fit():
    bench = Bench(speed=lambda now: Random(now // 15).lognormvariate(0, 0.5))
    profile = bench.profile(A.profile, SMALL)
    assert problems(profile)
    assert shown(bench, profile).startswith(
        "FAIL. The profile does not match this server, so nothing is predicted from it."
    )
    assert "Prefill" not in shown(bench, profile)
    with pytest.raises(evalkit.EvalkitError, match="Nothing is predicted"):
        profile.require_a_fit()


def test_random_waits_before_the_engine_do_not_fit(monkeypatch):
    random, send = Random(0), SimulatedEngine.send
    bench = Bench()

    def sent_late(engine, sequence, on_end):
        is_real = engine._speed is not None  # and not a replay on the model
        engine._profile = replace(engine._profile, delay_ms=random.expovariate(1 / 250)) if is_real else engine._profile
        return send(engine, sequence, on_end)

    monkeypatch.setattr(SimulatedEngine, "send", sent_late)
    assert "ttft_p90" in problems(bench.profile(G.profile, SMALL))


def test_replicas_behind_one_address_do_not_fit(monkeypatch):
    monkeypatch.setattr("tests.support.batching.target", partial(target, 2))
    assert "one_engine" in problems(noisy_bench().profile(G.profile, SMALL))


def test_chunks_that_were_held_up_on_their_way_show_no_limit():
    wave = ChunkTimes.planned([Shape(100, 60)] * 8, 8).replayed(A.profile)
    wave.times[5][20:40] = wave.times[5][40]
    assert limits_of([Wave.of(wave)]) == Limits()
    wave.times[5][20:] = wave.times[4][20:] + 1  # as after a preemption
    assert limits_of([paused := Wave.of(wave)]).kv_tokens
    larger = ChunkTimes.planned([Shape(200, 60)] * 8, 8).replayed(A.profile)
    assert limits_of([paused, Wave.of(larger)]) == Limits()


def test_tokens_that_got_no_chunk_do_not_change_the_prefill_chunk():
    wave = ChunkTimes.planned([Shape(1000, 60)] * 16, 16).replayed(A.profile)
    wave.times[0], wave.times[-1] = np.delete(wave.times[0], [3, 4, 6]), wave.times[-1][4:]
    assert Wave.of(wave).chunk == pytest.approx(512, rel=0.08)


def test_a_preemption_after_the_oldest_has_ended_does_not_enlarge_the_cache():
    engine = replace(K.profile, kv_tokens=4020, prefill_chunk=8192)
    assert Wave.of(ChunkTimes.planned([Shape(500, 100)] * 24, 24).replayed(engine)).most_tokens == pytest.approx(
        4020, 0.01
    )


def steady(prompt, output, rate):
    """The mean step at a steady rate, by the formula of queueing."""
    held = output * (prompt + output / 2)
    step = 0.007 / (1 - rate * (2e-5 * output + 5e-8 * held + 2e-5 * prompt))
    return [Work(step, 1, rate * step * output, rate * step * held, rate * step * prompt)]


def test_loads_of_one_shape_cannot_separate_the_costs_and_unlike_ones_can():
    shapes = {(256, 256): 5, (4096, 256): 0.8, (256, 4096): 0.15}
    loads = [[steady(*shape, rate * times) for times in range(1, 7)] for shape, rate in shapes.items()]
    assert all("ms_per_sequence" in Observations(of_one).unseparated() for of_one in loads)
    together = Observations([load for of_one in loads for load in of_one])
    assert together.unseparated() == together.useful_terms() == []
    engine = together.fitted(Profile(step_ms=1), [])
    fitted = [engine.step_ms, engine.ms_per_sequence, engine.ms_per_context_token, engine.ms_per_prefill_token]
    assert np.array(fitted) == pytest.approx([7, 0.02, 5e-5, 0.02], rel=0.01)


def test_a_dry_run_shows_the_bound_and_sends_nothing(server):
    words = ("profile", "--url", server.url, "--dry-run", "--max-total-tokens", 100_000)
    plan = json.loads(run(*words, "--json", "-").stdout)["plan"]
    assert sum(part["tokens"] for part in plan["parts"]) == plan["tokens"] == 100_000
    assert "at most 100,000 tokens" in run(*words).stdout
    assert not server.seen + server.gets


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--api openai_embedding", "another kind of API"),
        ("--api openai_transcription", "another kind of API"),
        ("--url {url} {url}", "one replica"),
        ("--parallel 8", "chooses its own loads"),
        ('--extra-args {{"max_tokens":5}}', "sets the output cap"),
    ],
)
def test_what_it_cannot_profile_is_refused(words, said, server):
    assert said in run("profile", "--url", server.url, *words.format(url=server.url).split(), status=2).stderr
    assert not server.seen


@pytest.mark.parametrize(
    ("reply", "said"),
    [
        (error(500, "out of memory"), "out of memory"),
        (Reply([text("w " * 24) + delta("length") + usage(24) + DONE]), "token by token"),
    ],
)
def test_a_server_that_shows_no_steps_gives_no_profile(reply, said, serve):
    done = run("profile", "--url", serve(reply).url, "--no-test-connection", "--name", "it", "--json", "-", status=1)
    document = json.loads(done.stdout)
    assert (document["verdict"], document["profile"]) == ("inconclusive", None)
    assert said in document["message"]
    assert json.loads(run("show", "it", "--json", "-").stdout)["message"] == document["message"]
    assert "was not finished" in run("predict", "it", status=2).stderr


@pytest.mark.usefixtures("undrawn")
def test_through_sockets_it_is_stored_exported_and_served_again(monkeypatch):
    # How well it fits depends on how busy this machine is.
    monkeypatch.setattr("evalkit.prediction.server_profile.Provenance.reasons", lambda self: iter(()))
    Path("hidden.json").write_text(json.dumps({"step_ms": 20, "ms_per_prefill_token": 0.05, "max_sequences": 3}))
    with served("serve", "--simulate", "--profile", "hidden.json", "--max-model-len", 2000) as url:
        result = evalkit.profile(url=url, name="it", max_duration=5, quiet=True)
    assert (result.profile["max_sequences"], result.profile["max_model_len"]) == (3, 2000)
    assert {one.kind for one in result} == {"profile"}
    assert evalkit.show("it").to_dict() == result.to_dict()
    run("report", "it")
    run("export", "it", "--output", "it.json")
    run("export", "it", "--output", "copy.db")
    assert json.loads(Path("it.json").read_text()) == result.profile
    assert Path("it.json").stat().st_size < 5000
    sources = ("it", "it.json", "copy.db:it")
    assert len({evalkit.predict(word, parallel=5, quiet=True)[0].tpot.p50 for word in sources}) == 1
    assert query("SELECT count(*) FROM runs") == [{"count(*)": len(result)}]
    with served("serve", "--simulate", "--profile", "it.json") as url:
        assert "context of 2000" in evalkit.perf(url=url, input_tokens=3000, number=1)[0].failures[0].example
