"""Profiles and predictions of `other_engine.py`, which shares no code with the engine model, through real sockets.

python -m benchmarks.stranger [SEED ...]
"""

import json
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from subprocess import run

from tests.support.processes import EVALKIT, ROOT, served

from .verdicts import Verdicts

UNEVEN = "--length-distribution lognormal --input-tokens 700 --input-stdev 300 --output-tokens 100 --output-stdev 50"
SLO = "--slo ttft<=1s tpot<=80ms"
SEARCH = f"--search rate {UNEVEN} {SLO}"
LIMITS = ("prefill_chunk", "prefill_first", "max_sequences", "kv_tokens", "reserves_output", "prefix_cache")


def evalkit(line, db):
    """Returns the command's JSON, and its seconds."""
    began, words = time.monotonic(), [*line.split(), "--db", db, "--json", "-"]
    return json.loads(run([EVALKIT, *words], capture_output=True).stdout), time.monotonic() - began


def check(seed, url, db, plain_search, verdicts):
    """Returns for each prediction whether its range held the measurement."""
    held = []

    def compare(what, interval, value, goal):
        held.append(interval["low"] <= value <= interval["high"])
        error, ends = 100 * (interval["value"] / value - 1), f"{interval['low']:.3g} to {interval['high']:.3g}"
        verdicts.holds(f"engine {seed}: {what}", abs(error) <= goal, f"{error:+.1f}%; {value:.3g}, in {ends}")

    def perf(flags):
        return evalkit(f"perf --url {url} --profile it {flags}", db)

    profiled, seconds = evalkit(f"profile --url {url} --name it", db)
    shown = f"{seconds:.0f} s. {profiled['message']} { {name: profiled['profile'][name] for name in LIMITS} }"
    verdicts.holds(f"engine {seed}: the profile", profiled["verdict"] == "pass" and seconds < 300, shown)
    if profiled["verdict"] != "pass":
        return held
    most = evalkit(f"predict it --parallel 128 {UNEVEN}", db)[0]["runs"][0]["throughput"]["requests"]
    loads = ["--parallel 8 --input-tokens 2000 --output-tokens 200", "--parallel 24 --scenario code"]
    for load in (*loads, f"--rate {0.6 * most:.2f} {UNEVEN}"):
        result, _ = perf(load)
        for metric, goal in (("tpot", 10), ("ttft", 20)):
            interval = result["prediction"]["runs"][0]["metrics"][f"{metric}.p50"]
            compare(f"{metric} at {' '.join(load.split()[:2])}", interval, result["runs"][0][metric]["p50"], goal)
    result, _ = perf(f"--stages 20s:{0.4 * most:.2f} 25s:{1.6 * most:.2f} 75s:{0.4 * most:.2f} {UNEVEN} {SLO}")
    interval = result["prediction"]["runs"][0]["metrics"]["recovery"]
    compare("recovery", interval, result["runs"][0]["stages"][1]["recovery"], 15)
    guided, seconds = perf(SEARCH)
    best = guided["search"]["best"]
    (longer,) = evalkit(f"perf --url {url} --rate {best} --duration 180 --seed 1 {UNEVEN} {SLO}", db)[0]["runs"]
    met = f"{longer['slo']['met']} of {longer['slo']['judged']} met the SLO"
    verdicts.holds(f"engine {seed}: the guided answer {best} holds, with other arrivals", longer["slo"]["passed"], met)
    plain, plain_seconds = plain_search.result()
    compare("capacity", guided["prediction"]["capacities"][0]["best"], plain["search"]["best"], 10)
    verdicts.at_most(
        f"engine {seed}: a guided search's {seconds:.0f} s, of a plain one's", seconds / plain_seconds, 0.5
    )
    return held


def main():
    seeds, verdicts, checks = sys.argv[1:] or range(3), Verdicts(), []
    with ExitStack() as stack, tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2 * len(seeds)) as pool:
        for seed in seeds:  # each engine runs twice, so that the plain search need not wait
            engine = ("-m", "benchmarks.other_engine", "--seed", seed)
            url, twin = (stack.enter_context(served(*engine, program=sys.executable, cwd=ROOT)) for _ in range(2))
            plain = pool.submit(evalkit, f"perf --url {twin} {SEARCH}", Path(folder, f"plain-{seed}.db"))
            checks.append(pool.submit(check, seed, url, Path(folder, f"{seed}.db"), plain, verdicts))
        held = [is_in_range for one in checks for is_in_range in one.result()]
    verdicts.at_least(f"of {len(held)} ranges, those that held, %", 100 * sum(held) / max(1, len(held)), 80)
    verdicts.exit()


if __name__ == "__main__":
    main()
