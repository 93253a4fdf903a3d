"""The highest load that a set of runs passed, and what the server did there."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from .run import Run, Search
from .sweeps import load_of, work_rate

_MOST_FAILURES = 0.01  # for a run without an SLO
# A server that completes this much of a rate has borne it. With an SLO, a growing backlog has been ruled out too.
_KEPT_UP, _KEPT_UP_WITH_SLO = 0.98, 0.9


class Capacity(NamedTuple):
    """The rates are for each second and each replica, and are means over the repeats."""

    runs: list[Run]
    replicas: int
    arrivals: float  # in the runs' `rate_unit`
    requests: float
    output_tokens: float | None
    goodput: float  # the requests that met the SLO, or all that succeeded if there is none
    basis: str  # offered, steady or overall


def passed(run: Run) -> bool:
    if run.status != "complete" or not run.throughput.requests or run.warns("prompt_truncated"):
        return False
    return run.slo.passed if run.slo else run.requests.failed <= _MOST_FAILURES * run.requests.sent


def why_none_passed(runs: Sequence[Run]) -> str:
    if any(run.warns("prompt_truncated") for run in runs):
        return "the server cut the prompts short."
    return "no run was completed." if all(run.status != "complete" for run in runs) else "no load passed."


def has_one_workload(runs: Sequence[Run]) -> bool:
    """Otherwise no load is the highest. A trace is one workload at any speed."""
    kinds = {(run.url, run.model, run.dataset, run.input_tokens, run.output_tokens, run.kind) for run in runs}
    return len(kinds) == 1


def _rates(run: Run, searched: bool) -> tuple[float, float, str]:
    """The arrivals and the successful requests of a second, and where those come from."""
    completed = (run.steady_throughput or run.throughput).requests or 0.0
    succeeded = run.requests.ok / run.requests.sent
    turns = run.conversations.turns if run.conversations else 1
    arrivals = completed / succeeded / turns
    # Random arrivals come a little faster or slower than their rate, which is luck and not the server's doing.
    if run.rate and (searched or arrivals >= run.rate * (_KEPT_UP_WITH_SLO if run.slo else _KEPT_UP)):
        return run.rate, run.rate * turns * succeeded, "offered"
    return arrivals, completed, "steady" if run.steady_throughput else "overall"


def at(runs: Sequence[Run], searched: bool = False) -> Capacity:
    """Of the repeats of one load."""
    replicas, rates = len((runs[0].url or "-").split()), [_rates(run, searched) for run in runs]
    requests, tokens, goodput = [], [], []
    for run, (_, own, basis) in zip(runs, rates, strict=True):
        source = run.steady_throughput if basis == "steady" and run.steady_throughput else run.throughput
        requests.append(own)
        tokens.append(own * (source.output_tokens or 0) / (source.requests or 1))
        goodput.append(own * (1 if run.goodput is None else run.goodput / (run.throughput.requests or 1)))
    arrivals = fmean(own for own, _, _ in rates)
    output = fmean(tokens) / replicas or None
    basis = "overall" if any(own == "overall" for *_, own in rates) else rates[0][2]
    return Capacity(
        list(runs), replicas, arrivals / replicas, fmean(requests) / replicas, output, fmean(goodput) / replicas, basis
    )


def capacity(runs: Sequence[Run], search: Search | None = None, *, fastest: bool = False) -> Capacity | None:
    """A load passes if all of its repeats do. Without an SLO, or for the `fastest`, throughput chooses the load."""
    if search:
        answer = [run for run in runs if run.id == search.best_run and passed(run)]
        return at(answer, searched=True) if answer else None
    loads: dict[tuple[float, int, float], list[Run]] = {}
    for run in runs:
        loads.setdefault(load_of(run), []).append(run)
    passing = {load: own for load, own in loads.items() if all(map(passed, own))}
    if not passing:
        return None
    if runs[0].slo and not fastest:
        return at(passing[max(passing)])
    return at(max(passing.values(), key=lambda own: fmean(map(work_rate, own))))
