"""Runs at several loads: the knee of their throughput, the highest load that passed, and what the server did there."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from statistics import fmean
from typing import NamedTuple, TypeVar

from .run import BLOCKERS, MOST_FAILURES, Run
from .slo_result import Search

_NEARLY_ALL = 0.9  # of the highest throughput; more load adds little but latency
_KEPT_UP = 0.98  # of its rate, which a run must complete for that rate to be its capacity
_FELL_BEHIND = 0.9  # of the rate that was sent; a server that completes less is full

LoadKey = tuple[float, int, float]  # a rate, a concurrency and a speed
L = TypeVar("L", float, LoadKey)


def work_rate(run: Run) -> float:
    """Return the rate by which a run's saturation is judged: in output tokens, or without any in requests."""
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
    """Return whether its throughput leaves out filling and draining. One request at a time has neither.

    That of stages is what they delivered, which no filling or draining makes too low.
    """
    if run.stages and run.stages[0].complete:
        return True
    return run.steady_throughput is not None or run.peak_in_flight <= 1


def load_of(run: Run) -> LoadKey:
    """Return a run's load, as a key that sorts from light to heavy.

    An imported run may tell no load. Its peak in flight then stands in, so that unlike runs are not taken for repeats.
    """
    return run.rate or 0.0, run.concurrency or (0 if run.rate else run.peak_in_flight), run.speed or 1.0


def is_sweep(runs: Sequence[Run]) -> bool:
    """Return whether runs are steps on one curve. Several tasks are steps too, but their speeds are not."""
    return len({run.step for run in runs}) > 1 and len({run.dataset for run in runs if run.accuracy}) < 2


def last_tries(runs: Sequence[Run]) -> list[Run]:
    """Return the last run at each load, since a search may try one again. A finished run goes before any other."""
    tries: dict[LoadKey, Run] = {}
    for run in runs:
        if run.status == "complete" or load_of(run) not in tries:
            tries[load_of(run)] = run
    return list(tries.values())


def by_load(runs: Sequence[Run]) -> dict[LoadKey, list[Run]]:
    """Group runs by their load."""
    loads: dict[LoadKey, list[Run]] = {}
    for run in runs:
        loads.setdefault(load_of(run), []).append(run)
    return loads


def first_to_miss(runs: Sequence[Run]) -> Run | None:
    """Return the run at the lightest load that missed its SLO, above any that passed.

    If requests queued there, and only a higher load shows behind which limit, it is the run at that.
    """
    tries = last_tries(runs)
    missed = [run for run in runs if run.slo and run.slo.missed]
    # A short probe's pass no longer stands once a lighter load has missed.
    standing = [run for run in tries if not any(m.id > run.id and load_of(m) < load_of(run) for m in missed)]
    passed = max((load_of(run) for run in standing if run.passed), default=None)
    missed = [run for run in missed if passed is None or load_of(run) >= passed]
    missed = sorted([run for run in missed if run in tries] or missed, key=lambda run: (load_of(run), -run.id))
    queued = takewhile(lambda run: run.cause_of_miss == "queue", missed)
    return next((run for run in queued if _shows_its_limit(run)), missed[0] if missed else None)


def _shows_its_limit(run: Run) -> bool:
    return bool(run.explanation and run.explanation.limit and "kind_of_limit" not in run.explanation.unseen)


def knees(runs: Sequence[Run]) -> list[int]:
    """Return the ids of the runs at which throughput saturates, for each workload of a sweep."""
    usable = [run for run in runs if run.latency and reached_its_load(run) and not run.stages]
    ids = []
    for workload in {run.workload_hash for run in usable}:
        loads = by_load([run for run in usable if run.workload_hash == workload])
        if knee := saturation({load: fmean(map(work_rate, repeats)) for load, repeats in loads.items()}):
            ids += [run.id for run in loads[knee]]
    return sorted(ids)


class Capacity(NamedTuple):
    """What a server did at one load. Its rates are for each second and each replica, and are means over the repeats."""

    runs: list[Run]
    replicas: int
    arrivals: float  # in the runs' `rate_unit`
    requests: float  # with those that their users abandoned
    output_tokens: float | None
    goodput: float  # the requests that met the SLO, or all that succeeded if there is none
    basis: str  # offered, steady or overall
    is_searched: bool = False


def why_none_passed(runs: Sequence[Run]) -> str:
    """Return the end of a sentence on why these runs show no capacity."""
    if all(run.stages for run in runs):
        return "a run with --stages shows no capacity. --search rate finds it."
    if blockers := [code for run in runs if not (run.slo and run.slo.missed) for code in run.blockers]:
        return f"{BLOCKERS[blockers[0]]}."
    if runs[0].slo is None and any(run.requests.failed for run in runs):
        return f"over {MOST_FAILURES:.0%} of the requests failed."
    return "no run was completed." if all(run.status != "complete" for run in runs) else "no load passed."


def has_one_workload(runs: Sequence[Run]) -> bool:
    """Return whether runs differ only in their load, so that one is the highest. A trace is one at any speed."""
    kinds = {(run.url, run.model, run.dataset, run.input_tokens, run.output_tokens, run.kind) for run in runs}
    return len(kinds) == 1


def _rates(run: Run, searched: bool) -> tuple[tuple[float, ...], str]:
    """Return the four rates of one run's `Capacity`, for all of its replicas, and their basis."""
    completed, with_leavers = run.throughput.requests or 0.0, 1 + run.requests.abandoned / run.requests.ok
    turns = run.conversations.turns if run.conversations else 1
    arrivals, ok, basis = completed * with_leavers / turns, completed, "steady" if is_steady(run) else "overall"
    # Only a search shows that a rate can be kept up. Any other run counts only what it completed.
    if run.rate and (searched or arrivals >= run.rate * _KEPT_UP):
        arrivals, ok, basis = run.rate, run.rate * turns * run.requests.ok / run.requests.sent, "offered"
    tokens = ok * (run.throughput.output_tokens or 0) / (completed or 1)
    goodput = ok * (1 if run.goodput is None else run.goodput / (completed or 1))
    return (arrivals, ok * with_leavers, tokens, goodput), basis


def capacity_at_load(runs: Sequence[Run], searched: bool = False) -> Capacity:
    """Return the capacity shown at one load, averaged over its repeats."""
    rates, bases = zip(*(_rates(run, searched) for run in runs), strict=True)
    replicas, basis = runs[0].replicas, "overall" if "overall" in bases else bases[0]
    arrivals, requests, tokens, goodput = (fmean(repeats) / replicas for repeats in zip(*rates, strict=True))
    return Capacity(list(runs), replicas, arrivals, requests, tokens or None, goodput, basis, searched)


def capacity(runs: Sequence[Run], search: Search | None = None, *, fastest: bool = False) -> Capacity | None:
    """Return the capacity at the highest load whose repeats all passed.

    Without an SLO, or for the `fastest`, goodput chooses among those loads. Stages show none: a queue can absorb a
    surge that the server could never keep up with.
    """
    if search:
        answer = [run for run in runs if run.id == search.best_run and run.passed]
        return capacity_at_load(answer, searched=True) if answer else None
    steady = by_load([run for run in runs if not run.stages])
    passing = {load: capacity_at_load(repeats) for load, repeats in steady.items() if all(r.passed for r in repeats)}
    if not passing:
        return None
    knee = saturation({load: at.goodput for load, at in passing.items()}) if fastest or not runs[0].slo else None
    return passing[knee or max(passing)]


def may_take_more(best: Capacity, tried: Sequence[Run]) -> bool:
    """Return whether it is the highest load that was tried, with no sign that the server was full."""
    run = best.runs[0]
    if run.warns("queue_growing"):
        return False
    if run.rate and best.arrivals * best.replicas < _FELL_BEHIND * min(run.rate, run.achieved_rate or run.rate):
        return False
    return load_of(run) == max(map(load_of, tried)) and not knees(tried)
