"""The host's time for a step of the bundled engine, with the model taken out.

python -m benchmarks.host

The step is the one that a GPU gets: planned, laid out for a CUDA graph, sampled, turned into text and delivered. Only
the graph does nothing, and the vocabulary is small, so that sampling costs just its launches.
"""

import argparse
import random
import statistics
import tempfile
import threading
import time
from itertools import pairwise
from unittest.mock import patch

import torch

from evalkit_server import Engine
from evalkit_server.engine.cuda import speedups
from evalkit_server.engine.cuda.graphs import StepGraphs
from evalkit_server.generation import Prompt, Sampling

from . import random_model
from .verdicts import Verdicts

SEQUENCES, CONTEXT, STEPS = 256, 2048, 200


def idle_graphs(model, sizes):
    graphs = StepGraphs(model, lambda _: lambda: None, sizes)
    graphs._logits[:, 256:-1].normal_()  # words win, and not the same part of a character for ever
    return graphs


def step_seconds(engine, temperature):
    """Return the median time between the tokens of the last sequence to start, while all the others run."""
    chance, times, measured = random.Random(temperature), [], threading.Event()

    def note(_):
        times.append(time.perf_counter())
        if len(times) == STEPS:
            measured.set()

    sampling, delivered = Sampling(temperature=temperature, ignore_eos=True), []
    prompts = [Prompt(chance.choices(range(256, 1000), k=CONTEXT)) for _ in range(SEQUENCES)]
    receivers = [*[lambda output: delivered.append(output.text)] * (SEQUENCES - 1), note]
    with engine._scheduler._change:  # or the first would be far ahead when the last is submitted
        cancels = [engine.submit(prompt, sampling, to) for prompt, to in zip(prompts, receivers, strict=True)]
    assert measured.wait(120)
    assert engine.load().running == SEQUENCES
    for cancel in cancels:
        cancel()
    return statistics.median(after - before for before, after in pairwise(times[:STEPS]))


def measure(device, verdicts):
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.multiple(speedups, apply_to=lambda _: True, use_kernels=lambda *_: True, record_graphs=idle_graphs),
    ):
        random_model.write(folder, random_model.TINY)
        with Engine(folder, device=device, random_weights=True, slots=SEQUENCES, prefill_chunk=2048) as engine:
            what = f"the host's ms for a step of {SEQUENCES} sequences"
            verdicts.at_most(f"{what}, greedy", 1e3 * step_seconds(engine, 0), 3)
            # A CPU draws the tokens itself, which is the device's work.
            if device != "cpu":
                verdicts.at_most(f"{what}, at temperature 1", 1e3 * step_seconds(engine, 1), 3)


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.set_num_threads(1)
    verdicts = Verdicts()
    measure("cuda" if torch.cuda.is_available() else "cpu", verdicts)
    verdicts.exit()


if __name__ == "__main__":
    main()
