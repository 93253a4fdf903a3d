"""A run's metrics by turn, model, label and class of traffic."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..store.rows import RunRow
from . import totals
from .attainment import goodput, judge
from .conversations import has_conversations
from .metrics import METRICS
from .rows import Rows
from .run import ClassResult, Group, Throughput
from .slo import Slo

_MOST_GROUPS = 1000


def _totals(kind: type[Group], rows: Rows, of: Rows, whole: Throughput) -> dict[str, Any]:
    """The counts, the throughput, and the statistics of each metric that `kind` has a field for."""
    metrics = {name: totals.statistics(rows.ok.values(name)) for name in METRICS if name in kind.__struct_fields__}
    throughput = totals.part_of(whole, rows.ok, of.ok)
    return {"requests": totals.counts(rows.measured), "throughput": throughput, **metrics}


def by_column(measured: Rows, column: str, usual: Any, whole: Throughput) -> list[Group]:
    """The metrics for each value of a column; none if every request has the `usual` one. Turns count from 1."""
    if column == "turn":
        keys = np.nan_to_num(measured[column]) + 1
    else:
        keys = measured[column]
        keys[keys == None] = usual  # noqa: E711
    distinct = sorted(set(keys.tolist())) if column == "turn" else list(dict.fromkeys(keys.tolist()))
    if distinct == [usual]:
        return []
    found = [
        Group(f"{key:g}" if column == "turn" else key, **_totals(Group, measured.where(keys == key), measured, whole))
        for key in distinct[:_MOST_GROUPS]
    ]
    return sorted(found, key=lambda group: group.name) if column == "model" else found


def by_class(
    run: RunRow, rows: Rows, unsent: int, whole: Throughput, blockers: Sequence[str]
) -> dict[str, ClassResult]:
    """If any class has an SLO, all are judged. A class without one must still succeed, with no growing queue."""
    declared, config, names = run.classes or {}, run.config or {}, rows["traffic_class"]
    names[names == None] = "-"  # noqa: E711
    seen = list(dict.fromkeys(names.tolist()))
    if not declared and seen in ([], ["-"]):
        return {}
    usual = {"slo": config.get("slo", []), "slo_attainment": config.get("slo_attainment", 0.99)}
    judged, found = any(own["slo"] for own in (usual, *declared.values())), {}
    for name in dict.fromkeys([*declared, *seen[:_MOST_GROUPS]]):
        own, settings = rows.where(names == name), declared.get(name, usual)
        slos = [Slo.parse(text) for text in settings["slo"]]
        fraction = settings.get("fraction", len(own.arrivals) / max(1, len(rows.arrivals)))
        slo = None
        if judged and (slos or len(own.measured)):
            slo = judge(
                own, slos, settings["slo_attainment"], run.rate is not None, math.ceil(unsent * fraction), blockers
            )
        own_totals = _totals(ClassResult, own, rows, whole)
        found[name] = ClassResult(
            name=name,
            **own_totals,
            goodput=goodput(own, slos, slo, own_totals["throughput"].requests) if slo else None,
            slo=slo,
            prefix_cache=totals.prefix_cache(own.ok, None),
            conversations=totals.of_conversations(own) if has_conversations(own) else None,
        )
    return found
