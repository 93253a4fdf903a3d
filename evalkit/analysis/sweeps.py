"""Runs at several loads: their order, and the knee of their throughput."""

from collections.abc import Sequence
from itertools import groupby
from statistics import fmean

from .run import Run, sustained

_NEARLY_ALL = 0.9


def work_rate(run: Run, steady: bool = True) -> float:
    throughput = sustained(run) if steady else run.throughput
    return throughput.output_tokens or throughput.requests or 0.0


def load_of(run: Run) -> tuple[float, int, float]:
    return run.rate or 0.0, run.concurrency or 0, run.speed or 1.0


def is_sweep(runs: Sequence[Run]) -> bool:
    """Several tasks are several steps too, but their speeds do not lie on one curve."""
    return len({run.step for run in runs}) > 1 and len({run.dataset for run in runs if run.accuracy}) < 2


def last_tries(runs: Sequence[Run]) -> list[Run]:
    """The last run at each load, since a search may try a load again at greater length. A finished one goes first."""
    found: dict[tuple[float, int, float], Run] = {}
    for run in runs:
        if run.status == "complete" or load_of(run) not in found:
            found[load_of(run)] = run
    return list(found.values())


def knees(runs: Sequence[Run]) -> list[int]:
    """For each workload of a sweep, the runs of the lowest load that gives nearly all the throughput.

    The highest load tried is no knee, since throughput may go on growing.
    """
    usable = [run for run in runs if run.latency and run.status == "complete"]
    found = []
    for workload in {run.workload_hash for run in usable}:
        ordered = sorted((run for run in usable if run.workload_hash == workload), key=load_of)
        steps = [list(group) for _, group in groupby(ordered, key=load_of)]
        # A short run has no steady throughput, and the two kinds cannot be compared.
        steady = all(run.steady_throughput for run in ordered)
        rates = [fmean(work_rate(run, steady) for run in step) for step in steps]
        best = next(step for step, rate in zip(steps, rates, strict=True) if rate >= _NEARLY_ALL * max(rates))
        if best is not steps[-1]:
            found += [run.id for run in best]
    return sorted(found)
