"""The highest load that a set of runs passed, and what the server did there."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from .run import BLOCKERS, MOST_FAILURES, Run, Search
from .sweeps import by_load, is_steady, knees, load_of, saturation

_KEPT_UP = 0.98  # of the rate
_FELL_BEHIND = 0.9  # of the rate that was sent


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
    if blockers := [code for run in runs if not (run.slo and run.slo.missed) for code in run.blockers]:
        return f"{BLOCKERS[blockers[0]]}."
    if runs[0].slo is None and any(run.requests.failed for run in runs):
        return f"over {MOST_FAILURES:.0%} of the requests failed."
    return "no run was completed." if all(run.status != "complete" for run in runs) else "no load passed."


def has_one_workload(runs: Sequence[Run]) -> bool:
    """Return whether runs differ only in their load, so that one is the highest. A trace is one at any speed."""
    kinds = {(run.url, run.model, run.dataset, run.input_tokens, run.output_tokens, run.kind) for run in runs}
    return len(kinds) == 1


def _with_leavers(run: Run) -> float:
    return 1 + run.requests.abandoned / run.requests.ok


def _rates(run: Run, searched: bool) -> tuple[float, float, str]:
    """Return the arrivals and the successful requests of a second, and where those come from."""
    completed = run.throughput.requests or 0.0
    turns = run.conversations.turns if run.conversations else 1
    arrivals = completed * _with_leavers(run) / turns
    # Only a search shows that a rate can be kept up. Any other run counts only what it completed.
    if run.rate and (searched or arrivals >= run.rate * _KEPT_UP):
        return run.rate, run.rate * turns * run.requests.ok / run.requests.sent, "offered"
    return arrivals, completed, "steady" if is_steady(run) else "overall"


def capacity_at_load(runs: Sequence[Run], searched: bool = False) -> Capacity:
    """Return the capacity shown at one load, averaged over its repeats."""
    replicas, rates = len((runs[0].url or "-").split()), [_rates(run, searched) for run in runs]
    requests, tokens, goodput = [], [], []
    for run, (_, own, _) in zip(runs, rates, strict=True):
        requests.append(own * _with_leavers(run))
        tokens.append(own * (run.throughput.output_tokens or 0) / (run.throughput.requests or 1))
        goodput.append(own * (1 if run.goodput is None else run.goodput / (run.throughput.requests or 1)))
    arrivals = fmean(own for own, _, _ in rates)
    output = fmean(tokens) / replicas or None
    basis = "overall" if any(own == "overall" for *_, own in rates) else rates[0][2]
    return Capacity(
        list(runs),
        replicas,
        arrivals / replicas,
        fmean(requests) / replicas,
        output,
        fmean(goodput) / replicas,
        basis,
        searched,
    )


def capacity(runs: Sequence[Run], search: Search | None = None, *, fastest: bool = False) -> Capacity | None:
    """Return the capacity at the highest load whose repeats all passed.

    Without an SLO, or for the `fastest`, goodput chooses among those loads.
    """
    if search:
        answer = [run for run in runs if run.id == search.best_run and run.passed]
        return capacity_at_load(answer, searched=True) if answer else None
    passing = {load: own for load, own in by_load(runs).items() if all(run.passed for run in own)}
    if not passing:
        return None
    if runs[0].slo and not fastest:
        return capacity_at_load(passing[max(passing)])
    return capacity_at_load(
        passing[saturation({load: capacity_at_load(own).goodput for load, own in passing.items()}) or max(passing)]
    )


def may_take_more(found: Capacity, tried: Sequence[Run]) -> bool:
    """Return whether it is the highest load that was tried, with no sign that the server was full."""
    run = found.runs[0]
    if run.warns("queue_growing"):
        return False
    if run.rate and found.arrivals * found.replicas < _FELL_BEHIND * min(run.rate, run.achieved_rate or run.rate):
        return False
    return load_of(run) == max(map(load_of, tried)) and not knees(tried)
