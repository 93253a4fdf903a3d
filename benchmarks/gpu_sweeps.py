"""The profile's fit and engine, against real vLLM on a GPU: llm-inferno's sweeps of Llama 3.1 8B, as a table.

python -m benchmarks.gpu_sweeps SWEEPS.csv

The table has only each load's means, so the work of a step follows from Little's law, and not from its tokens.
"""

import csv
import sys
from collections import defaultdict
from random import Random

import numpy as np
from msgspec.structs import replace

from evalkit.commands.profile.chunk_times import ChunkTimes, Shape
from evalkit.commands.profile.costs import Observations
from evalkit.commands.profile.fitting import NO_LIMIT
from evalkit.commands.profile.work import BATCHES, SIZES, Way, Work, lone_first_token
from evalkit_server.engine_model import Profile

from .verdicts import Verdicts

FITTED = ("256x256", "4096x256", "256x4096")
LIGHTEST = 6
SQUARES = 1 + 1 / 12  # the mean square of a length that varies evenly by half, over the square of its mean


def read(path):
    """For each shape, its load of one request at a time, and its lightest constant loads."""
    lone, constant = {}, defaultdict(list)
    with open(path) as file:
        for row in csv.DictReader(file):
            shape, kind = row.pop("shape"), row.pop("load")
            values = {name: float(value) for name, value in row.items()}
            if kind == "synchronous":
                lone[shape] = values
            elif kind == "constant":
                constant[shape].append(values)
    return lone, {
        shape: sorted(loads, key=lambda load: load["requests_per_second"])[:LIGHTEST]
        for shape, loads in constant.items()
    }


def mean_step(load):
    step, prompt, output = load["mean_tpot_ms"] / 1e3, load["mean_input_tokens"], load["mean_output_tokens"]
    prompts = load["requests_per_second"] * step
    held = prompts * output * (prompt + SQUARES * output / 2)
    reading = prompts * prompt, prompts * SQUARES * prompt**2 / 2, prompts
    by_size = np.minimum(prompts * output, BATCHES), prompts * np.minimum(prompt, SIZES)
    return Work(step, 1, prompts * output, held, *reading, 0, 0, *by_size)


def observations(shapes, lone, constant, engine):
    loads = [[mean_step(load)] for shape in shapes for load in constant[shape]]
    alone = [(lone[shape]["mean_ttft_ms"] / 1e3, lone[shape]["mean_input_tokens"]) for shape in shapes]
    return Observations(loads + [[lone_first_token(*pair, Way.of(engine))] for pair in alone])


def predicted(load, engine):
    """The mean TPOT and the median TTFT in ms, of the requests that came once the engine had filled."""
    random, filling = Random(0), 3 * round(load["mean_concurrency"])
    means = load["mean_input_tokens"], load["mean_output_tokens"]
    shapes = [Shape(*(round(mean * random.uniform(0.5, 1.5)) for mean in means)) for _ in range(2 * filling + 400)]
    due = [index / load["requests_per_second"] for index in range(len(shapes))]
    done, kept = ChunkTimes.planned(shapes, None, due).replayed(engine), slice(filling, -filling)
    return 1e3 * done.tpots[kept].mean(), 1e3 * np.median((done.first - done.sent)[kept])


def errors(shapes, constant, engine):
    loads = [load for shape in shapes for load in constant[shape]]
    measured = [(load["mean_tpot_ms"], load["median_ttft_ms"]) for load in loads]
    return 100 * np.abs(np.array([predicted(load, engine) for load in loads]) / measured - 1)


def fitted(shapes, lone, constant):
    """The engine whose way of scheduling replays these shapes best, as `evalkit profile` chooses it."""
    engines = []
    for chunk in (2048, 8192):
        engine = Profile(step_ms=1, prefill_chunk=chunk, max_sequences=NO_LIMIT)
        seen = observations(shapes, lone, constant, engine)
        engine = seen.fitted(engine, seen.useful_terms())
        engines += [engine, replace(engine, plans_ahead=True)]
    return min(engines, key=lambda engine: errors(shapes, constant, engine).mean()), seen.unseparated()


def main():
    verdicts, (lone, constant) = Verdicts(), read(sys.argv[1])
    engine, unseparated = fitted(FITTED, lone, constant)
    print(f"     {engine}")
    verdicts.holds(f"{', '.join(FITTED)} separate the costs", not unseparated)
    tpot, ttft = errors([shape for shape in constant if shape not in FITTED], constant, engine).T
    verdicts.at_most(f"median error in TPOT on {len(tpot)} other loads, %", np.median(tpot), 4)
    verdicts.at_most("median error in TTFT, %", np.median(ttft), 12)
    print(f"     p90 of the errors: TPOT {np.percentile(tpot, 90):.1f}%, TTFT {np.percentile(ttft, 90):.1f}%")
    refused = [shape for shape in constant if observations([shape], lone, constant, engine).unseparated()]
    verdicts.at_least("single shapes that are refused", len(refused), len(constant))
    others = ("1024x256", "256x1024", "4096x64")
    print(f"     {', '.join(others)} cannot separate: {observations(others, lone, constant, engine).unseparated()}")
    verdicts.exit()


if __name__ == "__main__":
    main()
