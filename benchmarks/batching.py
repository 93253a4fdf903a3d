"""Searches and default runs on servers that batch, in simulated time, against the long run of the same scheduler.

python -m benchmarks.batching [SEEDS]
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np

from tests.support.batching import SLO, A, Bench, G, K, attainment, long_run

from .verdicts import Verdicts

SERVERS = {"A": A, "K": K, "G": G}
CONCURRENCY = {"A": 32, "K": 32, "G": 128}
MOST_MINUTES = {"A": 2 * 9, "K": 2 * 12}  # of a server's time: twice that of a search without a trial run
TRUTH_REQUESTS = 400_000  # near the limit, G's misses come in bursts of some hundreds


def truths(name):
    """The rate at which the server saturates, and the highest at which 99% of requests meet the SLO."""
    server = SERVERS[name]
    saturation = long_run(server, concurrency=2 * server.profile.max_sequences, requests=50_000).throughput
    low, high = 0.6 * saturation, saturation
    while high - low > 0.005 * low:
        middle = (low + high) / 2
        low, high = (middle, high) if attainment(server, middle, TRUTH_REQUESTS) >= 0.99 else (low, middle)
    return saturation, low


def search(name, seed):
    bench = Bench(seed)
    _, found = bench.perf(SERVERS[name], search="rate", slo=SLO)
    return found.best or 0, found.confirmed, bench.now / 60


def default_run(name, tokens_per_chunk, load, seed):
    (stored,), _ = Bench(seed).perf(SERVERS[name].changed(tokens_per_chunk=tokens_per_chunk), **load)
    run = stored.run
    return run.ttft.p50, run.tpot.p50, run.throughput.requests, bool(run.slo and run.slo.passed)


def check_searches(verdicts, each_seed, name, truth):
    best, confirmed, minutes = np.array(each_seed(partial(search, name))).T
    rates = best[confirmed == 1] / truth
    verdicts.at_least(f"{name}: searches that were confirmed, %", 100 * confirmed.mean(), 95)
    verdicts.at_most(f"{name}: confirmed rates above the true {truth:.2f}, %", 100 * (rates > 1).mean(), 5)
    verdicts.at_least(f"{name}: the median confirmed rate, % of the truth", 100 * np.median(rates), 85)
    print(f"     {name}: minutes for a search: median {np.median(minutes):.1f}, p90 {np.percentile(minutes, 90):.1f}")
    if name in MOST_MINUTES:
        verdicts.at_most(f"{name}: minutes for a search, on average", minutes.mean(), MOST_MINUTES[name])


def check_default_runs(verdicts, each_seed, name, saturation):
    loads = {f"{part} of saturation": {"rate": round(part * saturation, 2)} for part in (0.5, 0.7)}
    loads[f"concurrency {CONCURRENCY[name]}"] = {"parallel": CONCURRENCY[name]}
    for label, load in loads.items():
        truth = long_run(SERVERS[name], load.get("rate"), load.get("parallel"))
        true = np.median(truth.ttft), np.median(truth.tpot), truth.throughput
        for chunk in (1, 8):
            measured = np.array(each_seed(partial(default_run, name, chunk, load)))[:, :3]
            errors = 100 * np.median(np.abs(measured / true - 1), axis=0)
            shown = "TTFT p50 {:.1f}%, TPOT {:.1f}%, throughput {:.1f}%".format(*errors)
            verdicts.holds(f"{name} at {label}, {chunk} to a chunk: median error", errors.max() <= 10, shown)
    # No request misses this SLO in so short a run, so only the backlog can fail it.
    overload = {"rate": round(1.2 * saturation, 2), "slo": "ttft<=600s"}
    for chunk in (1, 8):
        passes = sum(passed for *_, passed in each_seed(partial(default_run, name, chunk, overload)))
        verdicts.at_most(f"{name} at 1.2 of saturation, {chunk} to a chunk: passes", passes, 0)


def main():
    seeds, verdicts = range(int(sys.argv[1]) if sys.argv[1:] else 100), Verdicts()
    with ProcessPoolExecutor() as pool:

        def each_seed(trial):
            return list(pool.map(trial, seeds))

        for name, (saturation, truth) in zip(SERVERS, pool.map(truths, SERVERS), strict=True):
            check_searches(verdicts, each_seed, name, truth)
            check_default_runs(verdicts, each_seed, name, saturation)
    verdicts.exit()


if __name__ == "__main__":
    main()
