"""Measures a tuning's close leaders again, in alternation, so that a machine's drift cannot pick the winner."""

from collections.abc import Callable, Sequence
from statistics import fmean

import msgspec

from ...analysis import capacity
from ...analysis.ranking import FAILED, Entry, entry
from ...analysis.run import Run

ROUNDS = 4  # for two settings, in the order ABBAABBA

Visit = Callable[[Entry, Sequence[int]], list[Run] | Entry]  # gives a run at each concurrency, or a failed entry


def rematch(leaders: Sequence[Entry], runs: Sequence[Run], visit: Visit) -> list[Entry]:
    """Return the leaders' entries with the results of their rounds. `visit` starts a setting's server and loads it."""
    loads = {own.name: _concurrencies(own, leaders, runs) for own in leaders}
    rounds: dict[str, list[list[Run]]] = {own.name: [] for own in leaders}
    failed: dict[str, Entry] = {}
    for index in range(ROUNDS):
        for own in reversed(leaders) if index % 2 else leaders:
            if own.name not in failed:
                measured = visit(own, loads[own.name])
                if isinstance(measured, Entry):
                    failed[own.name] = msgspec.structs.replace(
                        own, status=FAILED, reason=measured.reason, log=measured.log
                    )
                else:
                    rounds[own.name].append(measured)
    return [failed.get(own.name) or _with_rounds(own, rounds[own.name]) for own in leaders]


def _concurrencies(own: Entry, leaders: Sequence[Entry], runs: Sequence[Run]) -> list[int]:
    """Return the loads at which a setting is measured again. Drift may have chosen its own, so it also gets others'."""
    if own.rate:  # at one rate all would have the same goodput, so they get as many requests as the leader bore
        peak = next(run.peak_in_flight for run in runs if run.id == leaders[0].run)
        return [max(1, round(peak * own.gpus / leaders[0].gpus))]
    others = [other.concurrency for other in leaders if other.gpus == own.gpus and other.concurrency]
    return sorted({own.concurrency or 1, min(others), max(others)})


def _with_rounds(own: Entry, rounds: Sequence[Sequence[Run]]) -> Entry:
    ids = [*own.runs, *(run.id for measured in rounds for run in measured)]
    by_load = list(zip(*rounds, strict=True))
    if own.rate:
        speeds = [(run.throughput.requests or 0) / own.gpus for run in by_load[0]]
        return msgspec.structs.replace(own, runs=ids, rematch=speeds)
    passing = [runs for runs in by_load if fmean(run.passed for run in runs) >= 0.5]
    usable = [runs for runs in passing or by_load[:1] if all(run.requests.ok for run in runs)]
    if not usable:
        return msgspec.structs.replace(own, runs=ids, status=FAILED, reason="No request succeeded in its rematch.")
    best = max(usable, key=lambda runs: capacity.capacity_at_load(runs).goodput)
    again = entry(own.name, capacity.capacity_at_load(best), best, (), own.gpus)
    kept = {name: getattr(own, name) for name in ("setting", "kl", "score", "may_take_more")}
    goodputs = [capacity.capacity_at_load([run]).goodput / own.gpus for run in best]
    return msgspec.structs.replace(again, runs=ids, rematch=goodputs, **kept)
