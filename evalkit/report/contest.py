"""Several named sets of runs, or the settings of a tuning, as one ranking and the curves of its chart."""

from collections.abc import Sequence

import msgspec

from ..analysis.capacity import capacity, has_one_workload
from ..analysis.ranking import REJECTED, Entry, Ranking, entry, rank, without_loops
from .charts import Curve
from .group import Group


def _entry(group: Group) -> Entry:
    runs = group.runs
    found = entry(group.label, capacity(runs, group.search, fastest=True), runs, group.stored, group.gpus)
    return msgspec.structs.replace(found, runs=[run.id for run in runs])


def _doubt(groups: Sequence[Group]) -> str | None:
    first = groups[0].stored[0]
    if not all(has_one_workload(group.runs) and group.stored[0].same_workload(first) for group in groups):
        return "their workloads differ, in their prompts, their lengths or the way that requests arrive."
    slos = {(*sorted(slo.targets), slo.required) if (slo := run.slo) else () for group in groups for run in group.runs}
    if len(slos) > 1:
        return "their SLOs differ."
    if any(run.accuracy for group in groups for run in group.runs):
        return "the ranking is by speed alone. `evalkit compare` compares scores."
    return None


def of_groups(groups: Sequence[Group]) -> tuple[Ranking, list[Curve]]:
    entries = without_loops(list(map(_entry, groups)), {group.label: group.runs for group in groups})
    ranking = rank(entries, _doubt(groups))
    winner, by_name = ranking.winner, {group.label: group for group in groups}
    curves = [
        Curve(own.name, group.runs, group.search, own.gpus, answer=own.run if own is winner else None)
        for own in ranking.ranking
        for group in [by_name[own.name]]
    ]
    return ranking, curves


def curves_of(group: Group) -> list[Curve]:
    """Of a tuning."""
    assert group.tune
    return [
        Curve(
            own.name,
            [run for run in group.runs if run.id in own.runs and run.kind == "perf"],
            gpus=own.gpus,
            rejected=own.status == REJECTED,
            answer=own.run if own is group.tune.winner else None,
        )
        for own in group.tune.ranking
    ]
