"""Profiles and their predictions on simulated engines with 5% noise, in simulated time.

python -m benchmarks.profiling [SEEDS]
"""

import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import msgspec
import numpy as np

from evalkit.analysis.prediction import ranged_values
from evalkit_server.engine_model import Profile
from tests.support.batching import SLO, A, G, K, attainment, long_run
from tests.support.processes import EVALKIT
from tests.support.profiles import hidden_engine, lengths_of, measured, noisy_bench, predictor

from .other_bench import OtherBench
from .verdicts import Verdicts

UNEVEN = {"length_distribution": "lognormal", "input_tokens": 600, "input_stdev": 300}
UNEVEN |= {"output_tokens": 150, "output_stdev": 80}
GOALS = {"tpot.p50": 10, "ttft.p50": 20, "capacity": 10, "recovery": 15}
# Each server, and the one that its profile was made of.
GUIDED = {
    "A": (A, A),
    "K": (K, K),
    "G": (G, G),
    "A, since 10% slower": (A.slower(1.1), A),
    "A, since 10% faster": (A.slower(1 / 1.1), A),
    "A, since cut to 28 sequences": (A.changed(max_sequences=28), A),
}
H100 = Profile(step_ms=6.73, ms_per_sequence=0.0185, ms_per_context_token=5.4e-5, ms_per_prefill_token=0.0196)
H100 = msgspec.structs.replace(H100, kv_tokens=400_000, prefix_cache=True)


def cases(profile):
    """Three loads, a search and a surge. Their sizes follow from the profile, as a user's would."""
    (lone,), (full,) = (predictor(profile, parallel=n, **UNEVEN).predict().runs for n in (1, 256))
    most, slo = (
        full.throughput.requests,
        [f"ttft<={max(1, 10 * lone.ttft.p50):.2f}s", f"tpot<={6 * lone.tpot.p50:.4f}s"],
    )
    yield {"parallel": 8, "input_tokens": 2000, "output_tokens": 300}
    yield {"parallel": 24, "scenario": "code"}
    yield UNEVEN | {"rate": round(0.6 * most, 2)}
    yield UNEVEN | {"search": "rate", "slo": slo}
    stages = [f"{seconds}s:{part * most:.2f}" for seconds, part in ((60, 0.4), (40, 1.6), (240, 0.4))]
    yield UNEVEN | {"stages": stages, "slo": slo}


def our_engine(seed):
    engine = hidden_engine(seed)
    return msgspec.structs.replace(engine, max_model_len=engine.max_model_len and 32_768), noisy_bench(seed)


def other_engine(seed):
    bench = OtherBench(100 + seed)  # the fit was developed on the first 36
    return bench.limits, bench


def trial(make, seed):
    """For each metric, its error and whether its range held it; and how the profile went."""
    (engine, bench), results = make(seed), []
    profile = bench.profile(engine)
    fits, seconds = not any(reason.is_problem for reason in profile.measured.reasons()), bench.now
    for options in cases(profile) if fits else ():
        prediction, (runs, search) = (
            predictor(profile, **options).predict().prediction,
            measured(engine, bench, **options),
        )
        if search:
            pairs = {"capacity": (prediction.capacities[0].best, search.best)}
        else:
            values, names = ranged_values(runs[0]), ["recovery"] if "stages" in options else ["tpot.p50", "ttft.p50"]
            pairs = {name: (prediction.runs[0].metrics.get(name), values.get(name)) for name in names}
        for name, (interval, value) in pairs.items():
            if interval and value:
                results.append((name, 100 * abs(interval.value / value - 1), interval.low <= value <= interval.high))
    wrong = []
    if "max_sequences" not in profile.measured.unreached and profile.engine.max_sequences != engine.max_sequences:
        wrong.append("sequences")
    if profile.engine.kv_tokens and abs(profile.engine.kv_tokens / (engine.kv_tokens or 1) - 1) > 0.1:
        wrong.append("KV cache")
    return results, fits, seconds, wrong + ["prefix cache"] * (profile.engine.prefix_cache != engine.prefix_cache)


def check_hidden(verdicts, trials):
    results, fits, seconds, wrong = zip(*trials, strict=True)
    verdicts.at_least("profiles that fit, %", 100 * np.mean(fits), 95)
    verdicts.at_most("the longest profile, s", max(seconds), 300)
    verdicts.holds("limits that are wrong", not any(wrong), str([(i, names) for i, names in enumerate(wrong) if names]))
    for metric, goal in GOALS.items():
        errors, held = np.array([rest for of_one in results for name, *rest in of_one if name == metric]).T
        shown = (
            f"p90 {np.percentile(errors, 90):.1f}, worst {errors.max():.1f}; {(errors <= goal).sum()} of {len(errors)}"
        )
        verdicts.at_most(f"median error in {metric} ({shown} within the goal), %", np.median(errors), goal)
        verdicts.at_least(f"ranges that held {metric}, %", 100 * held.mean(), 80)


def true_rate(name):
    server = GUIDED[name][0]
    high = long_run(server, concurrency=2 * server.profile.max_sequences).throughput
    low = 0.6 * high
    while high - low > 0.005 * low:
        middle = (low + high) / 2
        low, high = (middle, high) if attainment(server, middle, 150_000) >= 0.99 else (low, middle)
    return low


def both_searches(name, profile, seed):
    server, answers = GUIDED[name][0], []
    for guide in (None, profile):
        options = lengths_of(server) | {"search": "rate", "slo": SLO, "seed": seed}
        _, search = measured(server.profile, bench := noisy_bench(seed), guide, **options)
        answers.append((search.best if search.confirmed else np.nan, bench.now / 60))
    return answers


def check_guided(verdicts, name, truth, searches):
    (plain, plain_minutes), (guided, minutes) = np.array(searches).transpose(1, 2, 0)
    shown = (
        f"above the true {truth:.2f}: {(guided > truth).sum()} of {len(guided)}, and {(plain > truth).sum()} without"
    )
    shown += f"; median {np.nanmedian(guided) / truth:.0%} of it, and {np.nanmedian(plain) / truth:.0%} without"
    verdicts.holds(f"{name}: as safe", (guided > truth).mean() <= 0.05 and not np.isnan(guided).any(), shown)
    time_taken = f"{minutes.mean():.1f} minutes, and {plain_minutes.mean():.1f} without"
    is_stale = GUIDED[name][0] is not GUIDED[name][1]
    verdicts.at_most(f"{name}: {time_taken}; ratio", minutes.mean() / plain_minutes.mean(), 1.25 if is_stale else 0.5)


def check_speed(verdicts, profiles):
    """Time the whole command, with its ranges."""
    h100 = profiles["G"]._replace(engine=H100)
    chat = ["--scenario", "chat"]
    loads = {name: (profiles[name], flags_of(GUIDED[name][0])) for name in "AKG"}
    loads |= {"an H100 at 256 in and out": (h100, ["--input-tokens", "256", "--output-tokens", "256"])}
    loads |= {"an H100 with --scenario rag": (h100, ["--scenario", "rag"]), "an H100 with chat": (h100, chat)}
    loads |= {"four of A": (profiles["A"], [*flags_of(A), "--replicas", "4"])}
    with tempfile.TemporaryDirectory() as folder:
        for name, (profile, flags) in loads.items():
            (file := Path(folder, "profile.json")).write_text(json.dumps(profile.to_dict()))
            began = time.perf_counter()
            command = [EVALKIT, "predict", file, "--search", "rate", "--slo", *SLO, *flags]
            subprocess.run(command, check=True, capture_output=True)
            verdicts.at_most(f"a predicted search on {name}, s", time.perf_counter() - began, 10)


def flags_of(server):
    (least, most), outputs = map(str, server.inputs), map(str, server.outputs)
    return ["--min-prompt-length", least, "--max-prompt-length", most, "--max-tokens", *outputs]


def main():
    seeds, verdicts = range(int(sys.argv[1]) if sys.argv[1:] else 40), Verdicts()
    profiles = {name: noisy_bench().profile(profiled.profile) for name, (_, profiled) in GUIDED.items()}
    with ProcessPoolExecutor() as pool:
        for make in (our_engine, other_engine):
            print(f"     {make.__name__}")
            check_hidden(verdicts, list(pool.map(partial(trial, make), seeds)))
        for name, truth in zip(GUIDED, list(pool.map(true_rate, GUIDED)), strict=True):
            check_guided(verdicts, name, truth, list(pool.map(partial(both_searches, name, profiles[name]), seeds)))
    check_speed(verdicts, profiles)
    verdicts.exit()


if __name__ == "__main__":
    main()
