"""Profiles and predictions of `other_engine.py`, which shares no code with the engine model, through real sockets.

python -m benchmarks.stranger [SEED ...]
"""

import json
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from subprocess import run

from tests.support.processes import EVALKIT, ROOT, served

from .verdicts import Verdicts

UNEVEN = "--length-distribution lognormal --input-tokens 700 --input-stdev 300 --output-tokens 100 --output-stdev 50"
SLO = "--slo ttft<=1s tpot<=80ms"
LIMITS = ("prefill_chunk", "prefill_first", "max_sequences", "kv_tokens", "reserves_output", "prefix_cache")


def check(seed):
    """Returns the lines of one engine: what was checked, whether that holds, and the numbers."""
    engine = ("-m", "benchmarks.other_engine", "--seed", seed)
    with tempfile.TemporaryDirectory() as folder, served(*engine, program=sys.executable, cwd=ROOT) as url:

        def evalkit(line):
            began, words = time.monotonic(), [*line.split(), "--db", Path(folder, "evalkit.db"), "--json", "-"]
            return json.loads(run([EVALKIT, *words], capture_output=True).stdout), time.monotonic() - began

        profiled, seconds = evalkit(f"profile --url {url} --name it")
        shown = {name: profiled["profile"][name] for name in LIMITS} | {
            "unreached": profiled["profile"]["measured"]["unreached"]
        }
        lines = [
            (
                "the profile",
                profiled["verdict"] == "pass" and seconds < 300,
                f"{seconds:.0f} s. {profiled['message']} {shown}",
            )
        ]
        if profiled["verdict"] != "pass":
            return lines, []
        most, held = evalkit(f"predict it --parallel 128 {UNEVEN}")[0]["runs"][0]["throughput"]["requests"], []

        def compare(what, interval, value, goal):
            held.append(interval["low"] <= value <= interval["high"])
            error, ends = 100 * (interval["value"] / value - 1), f"{interval['low']:.3g} to {interval['high']:.3g}"
            lines.append((what, abs(error) <= goal, f"{error:+.1f}%; measured {value:.3g}, range {ends}"))

        for load in (
            "--parallel 8 --input-tokens 2000 --output-tokens 200",
            "--parallel 24 --scenario code",
            f"--rate {0.6 * most:.2f} {UNEVEN}",
        ):
            result, _ = evalkit(f"perf --url {url} --profile it {load}")
            for metric, goal in (("tpot", 10), ("ttft", 20)):
                interval = result["prediction"]["runs"][0]["metrics"][f"{metric}.p50"]
                compare(f"{metric} at {' '.join(load.split()[:2])}", interval, result["runs"][0][metric]["p50"], goal)
        stages = f"--stages 20s:{0.4 * most:.2f} 25s:{1.6 * most:.2f} 75s:{0.4 * most:.2f}"
        result, _ = evalkit(f"perf --url {url} --profile it {stages} {UNEVEN} {SLO}")
        compare(
            "recovery",
            result["prediction"]["runs"][0]["metrics"]["recovery"],
            result["runs"][0]["stages"][1]["recovery"],
            15,
        )
        guided, guided_seconds = evalkit(f"perf --url {url} --profile it --search rate {UNEVEN} {SLO}")
        plain, plain_seconds = evalkit(f"perf --url {url} --search rate {UNEVEN} {SLO}")
        compare("capacity", guided["prediction"]["capacities"][0]["best"], plain["search"]["best"], 10)
        shown = f"{guided['search']['best']} in {guided_seconds:.0f} s, and "
        shown += f"{plain['search']['best']} in {plain_seconds:.0f} s"
        return [*lines, ("a search with the profile, and without", guided_seconds <= plain_seconds / 2, shown)], held


def main():
    seeds, verdicts, held = sys.argv[1:] or range(6), Verdicts(), []
    with ThreadPoolExecutor(len(seeds)) as pool:
        for seed, (lines, in_range) in zip(seeds, pool.map(check, seeds), strict=True):
            held += in_range
            for what, holds, shown in lines:
                verdicts.holds(f"engine {seed}: {what}", holds, shown)
    verdicts.at_least(f"of {len(held)} ranges, those that held, %", 100 * sum(held) / max(1, len(held)), 80)
    verdicts.exit()


if __name__ == "__main__":
    main()
