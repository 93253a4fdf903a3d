"""Measures a tuning's close leaders again, in alternation, which cancels the machine's drift."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

import msgspec

from ...analysis import capacity
from ...analysis.ranking import FAILED, MISSED, Entry, entry
from ...analysis.run import Run

_ROUNDS = 4  # for two settings, in the order ABBAABBA
_NOT_MEASURED_AGAIN = ("setting", "kl", "score", "perplexity", "may_take_more", "cause", "limit")  # of an entry

Visit = Callable[[Entry, Sequence[int]], list[Run] | Entry]  # gives a run at each concurrency, or a failed entry


def rematch(leaders: Sequence[Entry], runs: Sequence[Run], visit: Visit) -> list[Entry]:
    """Return the leaders' entries with the results of their rounds. `visit` starts a setting's server and loads it."""
    loads = {leader.name: _concurrencies(leader, leaders, runs) for leader in leaders}
    rounds: dict[str, list[list[Run]]] = {leader.name: [] for leader in leaders}
    failed: dict[str, Entry] = {}
    for index in range(_ROUNDS):
        for leader in reversed(leaders) if index % 2 else leaders:
            if leader.name in failed:
                continue
            if isinstance(made := visit(leader, loads[leader.name]), Entry):
                failed[leader.name] = msgspec.structs.replace(leader, status=FAILED, reason=made.reason, log=made.log)
            else:
                rounds[leader.name].append(made)
    return [failed.get(leader.name) or _with_rounds(leader, rounds[leader.name]) for leader in leaders]


def _concurrencies(leader: Entry, leaders: Sequence[Entry], runs: Sequence[Run]) -> list[int]:
    """Return the loads at which a setting is measured again. Drift may have chosen its own, so it also gets others'."""
    if leader.rate:  # at one rate all would have the same goodput, so they get as many requests as the leader bore
        peak = next(run.peak_in_flight for run in runs if run.id == leaders[0].run)
        return [max(1, round(peak * leader.gpus / leaders[0].gpus))]
    others = [other.concurrency for other in leaders if other.gpus == leader.gpus and other.concurrency]
    return sorted({leader.concurrency or 1, min(others), max(others)})


def _with_rounds(leader: Entry, rounds: Sequence[Sequence[Run]]) -> Entry:
    again_ids = [run.id for measured in rounds for run in measured]
    ids: dict[str, Any] = {"runs": [*leader.runs, *again_ids], "rounds": again_ids}
    by_load = list(zip(*rounds, strict=True))
    if leader.rate:
        speeds = [(run.throughput.requests or 0) / leader.gpus for run in by_load[0]]
        return msgspec.structs.replace(leader, **ids, rematch=speeds)
    passing = [runs for runs in by_load if fmean(run.passed for run in runs) >= 0.5]
    usable = [runs for runs in passing or by_load[:1] if all(run.requests.ok for run in runs)]
    if not usable:
        return msgspec.structs.replace(leader, **ids, status=FAILED, reason="No request succeeded in its rematch.")
    best = max(usable, key=lambda runs: capacity.capacity_at_load(runs).goodput)
    again = entry(leader.name, capacity.capacity_at_load(best), best, (), leader.gpus)
    kept = {name: getattr(leader, name) for name in _NOT_MEASURED_AGAIN}
    goodputs = [capacity.capacity_at_load([run]).goodput / leader.gpus for run in best]
    if not passing and best[0].slo:
        kept |= {"status": MISSED, "reason": "It missed the SLO in most rounds of its rematch."}
    return msgspec.structs.replace(again, **ids, rematch=goodputs, **kept)
