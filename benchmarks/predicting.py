"""Predictions against real servers: a profile with default flags, and then workloads that it never ran.

python -m benchmarks.predicting [--trace AZURE.csv] [--db FILE] [llama.cpp] [bundled] [gpu] [URL]
"""

import argparse
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

import evalkit
from evalkit.analysis.prediction import ranged_values
from tests.support import real_servers
from tests.support.processes import served

from . import random_model
from .holding import bundled, smol_in_8_bits
from .verdicts import Verdicts


def on_a_gpu(folder):
    random_model.write(folder, random_model.LLAMA_3_1_8B)
    return served("-m", "evalkit", "serve", "--model", folder, "--random-weights", program=sys.executable)


SERVERS = {
    "llama.cpp": lambda folder: real_servers.llama_cpp(smol_in_8_bits(folder), "--log-disable", slots=8, context=16384),
    "bundled": bundled,
    "gpu": on_a_gpu,
}
SHOWN = {"throughput.output_tokens": "throughput", "tpot.p50": "TPOT", "ttft.p50": "TTFT", "ttft.p99": "TTFT p99"}
UNEVEN = {"input_tokens": 96, "input_stdev": 40, "output_tokens": 20, "output_stdev": 10}
UNEVEN |= {"length_distribution": "lognormal"}
CHAT = {"multi_turn": True, "max_turns": 3, "min_turns": 3, "think_time": 1, "prefix_length": 96}
CHAT |= {"input_tokens": 56, "output_tokens": 16}
UTILIZATION = 0.5  # of what 8 users get, for the open loops
GPU_SIZE = 6  # times these, for a GPU
SIZES = {"parallel", "number", "prefix_length"}
SIZES |= {f"{side}_{what}" for side in ("input", "output") for what in ("tokens", "stdev", "scale")}


def workloads(name, db, trace):
    """Each workload's options. Rates follow from the profile, so that any machine is loaded alike."""
    size = GPU_SIZE if name == "gpu" else 1

    def sized(options):
        return options | {option: size * options[option] for option in SIZES.intersection(options)}

    def rate_for(**lengths):
        (run,) = evalkit.predict(name, db=db, **sized(lengths | {"parallel": 8}))
        return round(UTILIZATION * run.throughput.requests, 2)

    yield "a closed loop", sized({"parallel": 6, "input_tokens": 160, "output_tokens": 40, "number": 24})
    yield "Poisson arrivals, uneven lengths", sized(UNEVEN | {"rate": rate_for(**UNEVEN), "number": 50})
    yield "conversations", sized(CHAT | {"parallel": 3, "number": 15})
    if trace:  # its first requests have about 850 tokens in and 120 out, and come 2 a second
        speed = round(rate_for(input_tokens=85, output_tokens=18) / 2, 2)
        scales = {"input_scale": 0.1, "output_scale": 0.15}
        yield "Azure's trace", sized(scales | {"dataset_path": trace, "number": 60, "speed": speed})


def check(verdicts, name, url, db, trace):
    """Returns for each metric whether its range held the measurement."""
    profiled, held = evalkit.profile(url=url, name=name, db=db, quiet=True), []
    verdicts.holds(f"{name}: the profile fits", profiled.verdict == "pass", profiled.judgement.message)
    for label, options in workloads(name, db, trace) if profiled.verdict == "pass" else ():
        result = evalkit.perf(url=url, profile=name, db=db, quiet=True, **options)
        # A lone request is what the profile knows best, so its error is that of the machine's own drift.
        lone = evalkit.perf(url=url, profile=name, db=db, quiet=True, input_tokens=46, output_tokens=24, number=2)
        drift = 100 * (lone.prediction.runs[0].metrics["tpot.p50"].value / lone[0].tpot.p50 - 1)
        measured, (predicted,) = ranged_values(result[0]), result.prediction.runs
        errors = {metric: 100 * (predicted.metrics[metric].value / measured[metric] - 1) for metric in SHOWN}
        held += [
            predicted.metrics[metric].low <= measured[metric] <= predicted.metrics[metric].high for metric in SHOWN
        ]
        shown = ", ".join(f"{SHOWN[metric]} {error:+.1f}%" for metric, error in errors.items())
        worst = max(abs(errors["throughput.output_tokens"]), abs(errors["tpot.p50"]))
        verdicts.holds(
            f"{name}: {label}", worst <= 15, f"{shown}; {sum(held[-len(SHOWN) :])} in range; a lone TPOT {drift:+.0f}%"
        )
    return held


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("servers", nargs="*", default=["llama.cpp", "bundled"])
    parser.add_argument("--trace")
    parser.add_argument("--db")
    given, verdicts, held = parser.parse_args(), Verdicts(), []
    for name in given.servers:
        with (
            tempfile.TemporaryDirectory() as folder,
            SERVERS.get(name, nullcontext)(Path(folder) if name in SERVERS else name) as url,
        ):
            held += check(verdicts, name, url, given.db or Path(folder, "evalkit.db"), given.trace)
    verdicts.at_least(
        f"of {len(held)} ranges, those that held the measurement, %", 100 * sum(held) / max(1, len(held)), 80
    )
    verdicts.exit()


if __name__ == "__main__":
    main()
