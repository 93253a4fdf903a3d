"""A run's metrics by turn, model, label and class of traffic."""

import math
from typing import Any

import numpy as np

from ..store.rows import RunRow
from . import totals
from .attainment import goodput, judge
from .conversations import has_conversations
from .metrics import METRICS
from .rows import Rows
from .run import ClassResult, Group
from .slo import Slo

_BY_GROUP = [name for name in METRICS if name in Group.__struct_fields__]
_BY_CLASS = [name for name in METRICS if name in ClassResult.__struct_fields__]
_MOST_GROUPS = 1000


def by_column(measured: Rows, column: str, usual: Any, seconds: float | None) -> list[Group]:
    """The metrics for each value of a column; none if every request has the `usual` one. Turns count from 1."""
    keys = np.nan_to_num(measured[column]) + 1 if column == "turn" else measured[column]
    if column != "turn":
        keys[keys == None] = usual  # noqa: E711
    found, distinct = [], list(dict.fromkeys(keys.tolist()))
    for key in [] if distinct == [usual] else distinct[:_MOST_GROUPS]:
        rows = measured.where(keys == key)
        throughput = totals.throughput(rows.ok, np.ones(len(rows.ok)), seconds)
        metrics = {name: totals.statistics(rows.ok.values(name)) for name in _BY_GROUP}
        found.append(Group(f"{key:g}" if column == "turn" else key, totals.counts(rows), throughput, **metrics))
    return sorted(found, key=lambda group: group.name) if column == "model" else found


def by_class(run: RunRow, rows: Rows, unsent: int, seconds: float | None) -> dict[str, ClassResult]:
    """Once any class has an SLO, all are judged: one without must still be served, and keep up."""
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
            slo = judge(own, slos, settings["slo_attainment"], run.rate is not None, math.ceil(unsent * fraction))
        found[name] = ClassResult(
            name=name,
            requests=totals.counts(own.measured),
            throughput=totals.throughput(own.ok, np.ones(len(own.ok)), seconds),
            **{metric: totals.statistics(own.ok.values(metric)) for metric in _BY_CLASS},
            goodput=goodput(own, slos, slo, seconds) if slo else None,
            slo=slo,
            prefix_cache=totals.prefix_cache(own.ok, None),
            conversations=totals.of_conversations(own) if has_conversations(own) else None,
        )
    return found
