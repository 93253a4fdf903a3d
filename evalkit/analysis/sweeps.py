"""Runs at several loads: their order, and the knee of their throughput."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import TypeVar

from .run import Run

_NEARLY_ALL = 0.9
L = TypeVar("L", float, tuple[float, int, float])


def work_rate(run: Run) -> float:
    return run.throughput.output_tokens or run.throughput.requests or 0.0


def saturation(rates: Mapping[L, float]) -> L | None:
    """Return the lowest load that gives nearly all of the highest rate. This is what "the knee" means everywhere.

    The highest load tried is no knee, since the rate may go on growing.
    """
    knee = min((load for load, rate in rates.items() if rate >= _NEARLY_ALL * max(rates.values())), default=None)
    return None if knee is None or knee == max(rates) else knee


def reached_its_load(run: Run) -> bool:
    """Return whether a run's throughput is that of its load, and not of a server that was still filling."""
    return run.status == "complete" and "level_not_reached" not in run.blockers and is_steady(run)


def is_steady(run: Run) -> bool:
    """Return whether its throughput leaves out filling and draining. One request at a time has neither."""
    return run.steady_throughput is not None or run.peak_in_flight <= 1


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


def by_load(runs: Sequence[Run]) -> dict[tuple[float, int, float], list[Run]]:
    loads: dict[tuple[float, int, float], list[Run]] = {}
    for run in runs:
        loads.setdefault(load_of(run), []).append(run)
    return loads


def knees(runs: Sequence[Run]) -> list[int]:
    """Return the ids of the runs at which throughput saturates, for each workload of a sweep."""
    usable = [run for run in runs if run.latency and reached_its_load(run)]
    found = []
    for workload in {run.workload_hash for run in usable}:
        loads = by_load([run for run in usable if run.workload_hash == workload])
        if knee := saturation({load: fmean(map(work_rate, own)) for load, own in loads.items()}):
            found += [run.id for run in loads[knee]]
    return sorted(found)
