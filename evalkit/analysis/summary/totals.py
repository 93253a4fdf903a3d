"""The counts and statistics of a set of requests, and a run's breakdowns by turn, model, label and class of traffic."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...store.rows import RunRow
from .. import backlog
from ..attainment import goodput, judge
from ..backlog import has_conversations
from ..metrics import METRICS
from ..rows import Mask, Rows, is_looping
from ..run import (
    PERCENTILES,
    Breakdown,
    ClassResult,
    Conversations,
    Counts,
    FailureGroup,
    Isolation,
    PrefixCache,
    Statistics,
    Throughput,
)
from ..slo import Slo
from ..values import Values
from .throughput import part_of

_MOST_ERRORS = 8
_PARTICULARS = re.compile(r"""\S*\d\S*|'[^']{40,}'|"[^"]{40,}\"""")  # counts, ids, and quoted parts of a prompt

_MOST_GROUPS = 1000


def statistics(values: Values) -> Statistics | None:
    if not len(values):
        return None
    low, *percentiles, high = values.percentiles((0, *PERCENTILES, 100)).tolist()
    return Statistics(len(values), values.mean(), low, high, *percentiles)


def is_empty(rows: Rows) -> Mask:
    """Return which requests succeeded with a reply that held nothing: no text, reasoning or tool call."""
    is_whole = np.isnan(rows["output_events"])  # its reasoning, if it had any, shows only in its count
    streamed_nothing = (rows["output_events"] == 0) | (is_whole & ~(rows["completion_tokens"] > 1))
    is_blank = streamed_nothing & (rows["output_characters"] == 0) & ~(rows["tool_call_count"] > 0)
    empty: Mask = (rows["status"] == "ok") & is_blank
    return empty


def counts(rows: Rows) -> Counts:
    statuses = Counter(rows["status"])
    ok, failed, cancelled, abandoned = (statuses[status] for status in ("ok", "failed", "cancelled", "abandoned"))
    return Counts(
        len(rows),
        ok,
        failed,
        cancelled,
        abandoned,
        int(is_empty(rows).sum()),
        statuses["replayed"],
        int(np.nansum(rows["filtered"])),
        int((is_looping(rows) & (rows["status"] == "ok")).sum()),
    )


def prefix_cache(ok: Rows, by_server_metrics: float | None) -> PrefixCache | None:
    ok = ok.where(ok["prompt_tokens"] > 0)
    told, total = ok.known("cached_tokens"), ok["prompt_tokens"].sum()
    if not (total and (len(told) or np.nansum(ok["shared_tokens"]) or by_server_metrics is not None)):
        return None
    allowed = float(np.minimum(np.nan_to_num(ok["shared_tokens"]), ok["prompt_tokens"]).sum() / total)
    if (ok["cached_tokens"] > ok["prompt_tokens"]).any():
        return PrefixCache(allowed, by_server_metrics)
    # Some servers report cached tokens only where there were any.
    return PrefixCache(allowed, float(told.sum() / total) if len(told) else by_server_metrics)


def of_conversations(rows: Rows) -> Conversations:
    started, duration = len(rows.measured.arrivals), statistics(Values.of(backlog.durations(rows)))
    ended = (duration.count if duration else 0) if len(rows.known("ends_conversation")) else None
    return Conversations(started, backlog.mean_turns(rows), backlog.build_up(rows), duration, ended)


def isolation(rows: Rows) -> Isolation | None:
    marked = rows.where(~np.isnan(rows["foreign_marker"]))
    if not len(marked):
        return None
    own, foreign = int(marked["own_marker"].sum()), marked["seq"][marked["foreign_marker"] == 1]
    result = "fail" if len(foreign) else "pass" if own else "skipped"
    return Isolation(result, len(marked), own, len(foreign), int(foreign[0]) if len(foreign) else None)


def failure_groups(measured: Rows) -> list[FailureGroup]:
    """Return a group for each error, the commonest first. Messages that differ only in particulars are one error."""
    failed = measured.where(measured["status"] == "failed")
    attempts = Counter(zip(failed["error_kind"], failed["http_status"].astype(str), failed["error"], strict=True))
    counts: Counter[tuple[str, str, str]] = Counter()
    examples: dict[tuple[str, str, str], str] = {}
    for (kind, status, message), count in attempts.most_common():
        error = kind or "unknown", status, _PARTICULARS.sub("", (message or "")[:300])
        counts[error] += count
        examples.setdefault(error, message or "")
    groups = [FailureGroup(error[0], count, examples[error]) for error, count in counts.most_common()]
    rare: dict[str, list[FailureGroup]] = {}
    for group in groups[_MOST_ERRORS:]:
        rare.setdefault(group.kind, []).append(group)
    return groups[:_MOST_ERRORS] + [
        FailureGroup(kind, sum(group.count for group in rest), f"other errors, such as: {rest[0].example}")
        for kind, rest in rare.items()
    ]


def _totals(kind: type[Breakdown], rows: Rows, of: Rows, whole: Throughput) -> dict[str, Any]:
    """The counts, the throughput, and the statistics of each metric that `kind` has a field for."""
    metrics = {name: statistics(rows.ok.values(name)) for name in METRICS if name in kind.__struct_fields__}
    throughput = part_of(whole, rows.ok, of.ok)
    return {"requests": counts(rows.measured), "throughput": throughput, **metrics}


def by_column(measured: Rows, column: str, usual: Any, whole: Throughput) -> list[Breakdown]:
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
        Breakdown(
            f"{key:g}" if column == "turn" else key, **_totals(Breakdown, measured.where(keys == key), measured, whole)
        )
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
            prefix_cache=prefix_cache(own.ok, None),
            conversations=of_conversations(own) if has_conversations(own) else None,
        )
    return found
