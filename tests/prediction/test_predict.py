"""`evalkit predict` and `perf --profile`."""

import json
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from msgspec.structs import replace

import evalkit
from benchmarks.other_bench import OtherBench
from evalkit.prediction.server_profile import Extent, HeldOut, Provenance, ServerProfile
from evalkit.run.planners.probes import ProbeSize
from evalkit_server.engine_model import Profile
from tests.support.batching import SLO, A, Bench, D, K, long_run
from tests.support.processes import query, run
from tests.support.profiles import lengths_of, measured, noisy_bench, predictor
from tests.support.simulated import unexplained
from tests.support.sources import write_rows

TRUE_RATE = 3.09  # of A under SLO, from benchmarks/batching.py


def profile_of(engine, error=0.025, **facts):
    """A profile with exactly this engine, and this error on its held-out load."""
    true = dict.fromkeys(["throughput", "tpot", "ttft", "ttft_p90"], 1.0)
    held_out = [HeldOut(8, None, 100, 500, 150, true, dict.fromkeys(true, 1 + error), 0.01)]
    usual = {"model": "m", "url": "http://gone:8000", "api": "openai", "is_chat": True, "started_at": 0}
    usual |= {"covered": Extent(32, 100_000, 8000), "held_out": held_out, "unreached": ["kv_tokens"]}
    return ServerProfile("it", engine, Provenance(**usual | facts))


def saved(engine=A.profile, **facts):
    Path("it.json").write_text(json.dumps(profile_of(engine, **facts).to_dict()))
    return "it.json"


def said(*words, status=0):
    done = run("predict", *words, status=status)
    return " ".join((done.stdout + done.stderr).split())


@pytest.mark.parametrize(("server", "load"), [(A, {"rate": 2.5}), (K, {"rate": 4}), (A, {"concurrency": 48})])
def test_it_gives_what_the_scheduler_alone_does_in_the_long_run(server, load):
    truth = long_run(server, **load, requests=8000)
    options = {"rate": load.get("rate"), "parallel": load.get("concurrency"), "number": 1500}
    (predicted,) = predictor(server.profile, **options, **lengths_of(server)).predict().runs
    expected = [np.median(truth.ttft), np.median(truth.tpot), truth.throughput]
    assert [predicted.ttft.p50, predicted.tpot.p50, predicted.throughput.requests] == pytest.approx(expected, rel=0.05)


def test_its_json_is_that_of_perf_and_nothing_is_stored(server):
    words = ("--parallel", 1, 2, "--number", 4, "--gpus", 1, "--json", "-")
    predicted = json.loads(run("predict", saved(), *words).stdout)
    assert not list(Path().rglob("*.db"))
    real = json.loads(run("perf", "--url", server.url, *words).stdout)
    assert predicted.keys() == real.keys() | {"prediction"}
    assert predicted["runs"][0].keys() == real["runs"][0].keys()
    assert {one["kind"] for one in predicted["runs"]} == {"prediction"}
    assert predicted["sizing"]["message"].startswith("Predicted")


@pytest.mark.parametrize(
    ("words", "verdict", "status"),
    [
        ("--rate 1", None, 0),
        ("--rate 1 --slo ttft<=5s", "inconclusive", 1),
        ("--rate 1 --slo ttft<=5s --no-fail-on-slo", "inconclusive", 0),
        ("--rate 1 --slo ttft<=1ms", "fail", 1),
        ("--search parallel --slo tpot<=35ms", "inconclusive", 0),
        ("--search parallel --slo tpot<=35ms --input-tokens 64 128", "inconclusive", 0),
        ("--search parallel --slo tpot<=35ms --fail-on-slo", "inconclusive", 1),
        ("--search parallel --slo tpot<=1ms", "fail", 1),
        ("--stages 20s:2 5s:30 60s:2 --slo ttft<=1s", "fail", 1),
    ],
)
def test_every_output_says_that_it_is_a_prediction_and_none_passes(words, verdict, status):
    console = said(saved(), *words.split(), "--json", "out.json", "--junit", "out.xml", status=status)
    document, opening = json.loads(Path("out.json").read_text()), "Predicted from the profile it.json, not measured."
    assert document["verdict"] == verdict
    assert all(text.startswith(opening) for text in (console, document["message"]))
    assert said(saved(), *words.split(), "--markdown", status=status).startswith(f"**{opening}")
    assert not any(search["confirmed"] for search in document.get("searches", filter(None, [document.get("search")])))
    assert "evalkit explain" not in console
    assert "evalkit show" not in console
    tests = ElementTree.parse("out.xml").findall(".//testcase")
    assert all(test.find("system-out") is None for test in tests)


def test_a_range_holds_a_server_that_is_off_by_the_error_and_widens_near_saturation():
    def spread(rate):
        options = lengths_of(A) | {"rate": rate, "number": 300}
        metrics = evalkit.predict(saved(), **options).prediction.runs[0].metrics
        (slower,), _ = measured(A.profile.slower(1.04), Bench(), **options)
        assert metrics["tpot.p50"].low < slower.tpot.p50 < metrics["tpot.p50"].high
        assert metrics["ttft.p50"].low < slower.ttft.p50 < metrics["ttft.p50"].high
        return metrics["ttft.p50"].high / metrics["ttft.p50"].low

    assert spread(4) > 1.5 * spread(1)


@pytest.mark.parametrize("search", ["rate", "parallel"])
@unexplained()
def test_the_range_of_a_capacity_holds_the_searches_of_such_servers(search):
    options = lengths_of(D) | {"search": search, "slo": ["tpot<=50ms"]}
    (capacity,) = evalkit.predict(saved(D.profile, error=0.05), **options).prediction.capacities
    slower, faster = (measured(D.profile.slower(factor), Bench(), **options)[1].best for factor in (1.08, 1 / 1.08))
    assert 0.7 * slower < capacity.best.low <= slower < faster <= capacity.best.high < 1.5 * faster


@pytest.mark.parametrize(("tails", "fits"), [((1.94, 0.97, 1.17), True), ((0.5, 0.55, 1.0), False)])
def test_one_unlucky_tail_does_not_refuse_a_profile(tails, fits):
    (load,) = profile_of(A.profile).measured.held_out
    loads = [replace(load, predicted=load.predicted | {"ttft_p90": tail}) for tail in tails]
    reasons = profile_of(A.profile, held_out=loads).measured.reasons()
    assert [reason.name for reason in reasons if reason.is_problem] == ([] if fits else ["ttft_p90"])


def test_it_says_what_lies_beyond_the_profile():
    assert "beyond" not in said(saved(), "--input-tokens", 4000, "--parallel", 8)
    assert "20,064 tokens in a request (the profile had 8,000)" in said(saved(), "--input-tokens", 20_000)
    assert "100 sequences at once (the profile had 32)" in said(saved(D.profile), "--parallel", 100)
    assert "took 8,000, but refused 12,000" in said(saved(refused_tokens=12_000), "--input-tokens", 8100)


def test_the_range_of_a_capacity_reaches_beyond_the_probes():
    """A second user waits for a step and just misses, but a slightly faster server would take any number."""
    profile = saved(Profile(step_ms=20, delay_ms=85), error=0.08)
    (capacity,) = evalkit.predict(profile, search="parallel", slo="ttft<=110ms", max_level=64).prediction.capacities
    assert (capacity.best.value, capacity.best.high) == (1, 64)


def test_one_unlucky_burst_does_not_put_a_search_far_below_the_limit():
    """In 20,000 requests, 3.54 a second pass on this engine and 3.98 do not."""
    engine = Profile(step_ms=10, ms_per_prefill_token=0.1, max_sequences=4)
    assert 2.8 < predictor(engine, search="rate", slo="ttft<=1s").predict().searched.best < 3.9


def test_a_profile_by_hand_has_no_range():
    Path("hand.toml").write_text("step_ms = 20\n")
    assert "There is no range" in said("hand.toml")
    assert evalkit.predict("hand.toml")[0].tpot.p50 == pytest.approx(0.02)


def test_a_pool_takes_more_than_its_replicas_would_alone_and_is_sized_by_that():
    options = lengths_of(A) | {"search": "rate", "slo": SLO, "expected_rate": 100}
    alone, pool = (evalkit.predict(saved(), replicas=replicas, **options) for replicas in (1, 4))
    assert 4.2 * alone.search.best < pool.search.best < 4 * 4.2  # at which each saturates
    assert pool.sizing.capacity == pytest.approx(pool.search.best / 4)
    assert pool.sizing.gpus_needed < alone.sizing.gpus_needed
    assert "Over the range of the prediction" in pool.sizing.message


@pytest.mark.parametrize("has_cache", [True, False])
def test_conversations_grow_and_hit_a_prefix_cache_only_if_there_is_one(has_cache):
    options = {"multi_turn": True, "input_tokens": 200, "output_tokens": 50, "prefix_length": 320, "number": 6}
    (predicted,) = evalkit.predict(saved(replace(A.profile, prefix_cache=has_cache), template_tokens=10), **options)
    assert [turn.prompt_tokens.mean for turn in predicted.by_turn] == [520, 770, 1020, 1270]
    assert [turn.cached_tokens.mean for turn in predicted.by_turn] == ([320, 560, 816, 1056] if has_cache else [0] * 4)


def test_classes_sub_agents_leavers_and_traces_run():
    options = {"scenario": ["agent=1", "code=3"], "parallel": 4, "number": 24, "abandon": "25%", "abandon_after": 0.5}
    (mixed,) = evalkit.predict(saved(replace(A.profile, prefix_cache=True)), **options)
    assert (list(mixed.by_class), mixed.blockers) == (["agent", "code"], [])
    assert mixed.requests.abandoned > 0.1 * mixed.requests.sent
    rows = [{"timestamp": n / 2, "input_tokens": 1000, "output_tokens": 10} for n in range(40)]
    trace = {"dataset_path": write_rows(rows), "input_scale": 0.5}
    (replayed,) = evalkit.predict(saved(), **trace)
    assert (replayed.requests.ok, replayed.prompt_tokens.mean, replayed.achieved_rate) == (40, 500, pytest.approx(2))
    # Ten steps of 30 ms read a prompt of 50 ms each, at most.
    assert 4 < evalkit.predict(saved(), **trace, search="speed", slo="ttft<=1s").search.best < 1 / 0.05 / 2


def test_a_users_prompts_need_their_replies_length():
    prompts = ["What is the capital of France?"] * 3
    with pytest.raises(evalkit.EvalkitError, match="Give their usual length as --output-tokens"):
        evalkit.predict(saved(), data=prompts)
    result = evalkit.predict(saved(template_tokens=5), data=prompts, output_tokens=9, number=1, warmup_num=0)
    assert (result[0].prompt_tokens.mean, result[0].completion_tokens.mean) == (12, 9)
    assert len(result.prediction.assumptions) == 2


def test_a_config_file_of_perf_works():
    Path("load.yaml").write_text("url: http://elsewhere\nname: nightly\napi_key: k\nworkers: 3\nparallel: 4\n")
    assert "concurrency 4" in said(saved(), "--config", "load.yaml")


@pytest.mark.parametrize(
    ("words", "cure"),
    [
        ("it.json --api openai_embedding", "another kind of API"),
        ("it.json --dataset random_vl", "knows only prompts of text"),
        ("it.json --no-stream", "Leave out --no-stream"),
        ("it.json --n-choices 2", "Leave out --n-choices"),
        ("it.json --input-tokens 5000", "5,000 tokens in and 64 out, and the profiled server takes at most 4,095"),
        ("it.json --url http://127.0.0.1:1", "asks no server"),
        ("it.json --name x", "never stored"),
        ("it.json --number 300000", "up to 200,000 requests"),
        ("it.json --json it.json", "it.json"),
        ("missing.json", "Cannot read the profile"),
        ("damaged.json", "Export it again"),
        ("unfit.json", "Nothing is predicted"),
        ("nameless", "evalkit profile --url URL --name NAME"),
        ("load", "no profile, but the result of `evalkit perf`"),
    ],
)
def test_bad_input_gets_its_cause_and_a_cure(words, cure, server):
    if words in ("nameless", "load"):
        run("perf", "--url", server.url, "--number", 1, "--name", "load")
    Path(saved(error=0.3)).rename("unfit.json")
    Path("damaged.json").write_text(json.dumps({"step_ms": 1, "measured": {"model": 1}}))
    saved(refused_tokens=4096)
    assert cure in said(*words.split(), status=2)
    assert json.loads(Path("it.json").read_text())["step_ms"] == 30


@pytest.mark.usefixtures("undrawn")
def test_perf_shows_the_prediction_beside_what_it_measured_and_keeps_them_apart(server):
    words = (
        "--url",
        server.url,
        "--profile",
        saved(model="other"),
        "--parallel",
        1,
        2,
        "--number",
        4,
        "--slo",
        "latency<=60s",
    )
    done = run("perf", *words, "--name", "it", "--json", "out.json")
    document = json.loads(Path("out.json").read_text())
    assert document["verdict"] == "pass"
    assert document["prediction"]["runs"][0]["metrics"]["tpot.p50"]["value"] == pytest.approx(0.0303)
    assert ["Run", "Metric", "Predicted", "Range", "Measured", "Error"] in map(str.split, done.stdout.splitlines())
    assert "is of other, and this server has" in done.stderr
    assert query("SELECT kind FROM runs") == [{"kind": "perf"}] * 2
    assert run("show", "it").stdout == done.stdout


def test_perf_sends_nothing_if_it_cannot_predict(server):
    words = ("perf", "--url", server.url, "--profile", saved(refused_tokens=100))
    assert "takes at most 99" in run(*words, status=2).stderr
    assert not server.seen


@cache
def searched(slowdown=1.0, is_guided=True, search="rate"):
    bench, guide = noisy_bench(), profile_of(A.profile) if is_guided else None
    with nullcontext() if is_guided else unexplained():  # only a guided search looks at the causes
        runs, answer = measured(A.profile.slower(slowdown), bench, guide, search=search, slo=SLO, **lengths_of(A))
    return runs, answer, bench.now


@pytest.fixture
def shorter_trial(monkeypatch):
    """A third of the simulated trial, which is quicker and leaves a stale profile less margin."""
    monkeypatch.setattr("evalkit.prediction.guided._LONG_TRIAL", ProbeSize(15, 60))


def test_a_guided_search_takes_under_half_the_time():
    (runs, answer, seconds), (*_, usual_seconds) = searched(), searched(is_guided=False)
    predicted = predictor(A.profile, search="rate", slo=SLO, **lengths_of(A)).predict().searched
    assert runs[0].rate == answer.best == predicted.best
    assert (answer.confirmed, answer.limit) == (True, "server")
    assert 0.8 * TRUE_RATE < answer.best < TRUE_RATE
    assert seconds < usual_seconds / 2


@pytest.mark.parametrize("slowdown", [0.5, 0.88, 1.12, 1.5])
@pytest.mark.usefixtures("shorter_trial")
def test_a_stale_profile_misleads_no_search(slowdown):
    answer = searched(slowdown)[1]
    server = A.slower(slowdown)
    truth = long_run(server, answer.best, requests=15_000)
    assert answer.confirmed
    assert ((truth.ttft <= 1) & (truth.tpot <= 0.08)).mean() >= 0.99
    assert answer.best > 0.85 * searched(slowdown, is_guided=False)[1].best


@unexplained()
def test_a_guided_answer_holds_where_a_small_cache_makes_misses_come_in_rare_bursts():
    """The engine is like SGLang's, and shares no code with the model. At the predicted rate, 98.3% meet the SLO."""
    engine = (bench := OtherBench(1)).limits
    options = {"length_distribution": "lognormal", "input_tokens": 700, "input_stdev": 300, "slo": SLO}
    options |= {"output_tokens": 100, "output_stdev": 50}
    _, answer = measured(engine, bench, bench.profile(engine), search="rate", **options)
    (longer,), _ = measured(engine, bench, rate=answer.best, number=10_000, seed=7, **options)
    assert ("bore out" in answer.message, longer.slo.passed) == (True, True)


@pytest.mark.usefixtures("shorter_trial")
def test_a_guided_search_notices_a_slightly_lower_limit_on_sequences():
    options = lengths_of(A) | {"search": "rate", "slo": SLO}
    for seed in range(4):
        _, answer = measured(replace(A.profile, max_sequences=31), noisy_bench(seed), profile_of(A.profile), **options)
        assert "bore out" not in answer.message


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.usefixtures("shorter_trial")
def test_nor_does_one_whose_server_has_since_lost_sequences(seed):
    options = lengths_of(A) | {"search": "rate", "slo": SLO, "seed": seed}
    _, answer = measured(A.changed(max_sequences=26).profile, noisy_bench(seed), profile_of(A.profile), **options)
    assert "profile" not in answer.message


@unexplained()
def test_a_guided_search_of_concurrency_starts_at_its_answer():
    (runs, answer, _), (usual_runs, usual, _) = (searched(1.0, guided, "parallel") for guided in (True, False))
    assert runs[0].concurrency == pytest.approx(usual.best, abs=1)
    assert answer.best == pytest.approx(usual.best, abs=1)
    assert len(runs) < len(usual_runs)
