"""The counts and statistics of a set of requests, and a run's breakdowns by turn, model, label and class of traffic."""

import re
from collections import Counter
from itertools import islice
from typing import Any

import numpy as np
from msgspec.structs import replace

from .. import backlog
from ..attainment import goodput
from ..grouping import grouped
from ..json_struct import JsonStruct
from ..metrics import METRICS
from ..rows import Rows, is_looping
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
from ..slo_result import SloResult
from ..values import Values
from .throughput import part_of

_MOST_ERRORS = 8  # rarer ones are grouped by their kind alone
_PARTICULARS = re.compile(r"""\S*\d\S*|'[^']{40,}'|"[^"]{40,}\"""")  # counts, ids, and quoted parts of a prompt
_MOST_GROUPS = 1000


def statistics(values: Values) -> Statistics | None:
    """Return the distribution of a metric's values, or None if there are none."""
    if not len(values):
        return None
    low, *percentiles, high = values.percentiles((0, *PERCENTILES, 100)).tolist()
    return Statistics(len(values), values.mean(), low, high, *percentiles)


def statistics_for(kind: type[JsonStruct], ok: Rows) -> dict[str, Any]:
    """Return the statistics of each metric that a `kind` of result has a field for."""
    return {name: statistics(ok.values(name)) for name in METRICS if name in kind.__struct_fields__}


def counts(rows: Rows) -> Counts:
    """Count requests by their outcome."""
    statuses, ok = Counter(rows["status"]), rows.with_status("ok")
    is_whole = np.isnan(ok["output_events"])  # its reasoning, if it had any, shows only in its count
    streamed_nothing = (ok["output_events"] == 0) | (is_whole & ~(ok["completion_tokens"] > 1))
    return Counts(
        sent=len(rows),
        **{status: statuses[status] for status in ("ok", "failed", "cancelled", "abandoned", "replayed")},
        empty=int((streamed_nothing & (ok["output_characters"] == 0) & ~(ok["tool_call_count"] > 0)).sum()),
        filtered=int(np.nansum(rows["filtered"])),
        looped=int(is_looping(ok).sum()),
    )


def prefix_cache(ok: Rows, by_server_metrics: float | None) -> PrefixCache | None:
    """Return how much of the prompts a cache could hold and did hold, or None if nothing tells either."""
    ok = ok.where(ok["prompt_tokens"] > 0)
    told, total = ok.known("cached_tokens"), ok["prompt_tokens"].sum()
    if not (total and (len(told) or np.nansum(ok["shared_tokens"]) or by_server_metrics is not None)):
        return None
    allowed = float(np.minimum(np.nan_to_num(ok["shared_tokens"]), ok["prompt_tokens"]).sum() / total)
    if (ok["cached_tokens"] > ok["prompt_tokens"]).any():
        return PrefixCache(allowed, by_server_metrics)
    # Some servers report cached tokens only where there were any.
    return PrefixCache(allowed, float(told.sum() / total) if len(told) else by_server_metrics)


def conversations(rows: Rows) -> Conversations:
    """Return how many conversations began, their turns, and how long those took that ran to their end."""
    first, last = rows.measured.arrivals, rows.where(rows["ends_conversation"] == 1)
    _, began, ended = np.intersect1d(first["conversation"], last["conversation"], return_indices=True)
    planned = backlog.planned_turns(rows)
    return Conversations(
        started=len(first),
        turns=float(planned.mean()) if len(planned) else len(rows) / max(1, len(rows.arrivals)),
        build_up=backlog.build_up(rows),
        duration=statistics(Values.of(last["end_time"][ended] - first["due_time"][began])),
        ended=len(ended) if len(rows.known("ends_conversation")) else None,
    )


def isolation(rows: Rows) -> Isolation | None:
    """Return whose markers the replies repeated, or None without `--isolation`."""
    if not len(marked := rows.having("foreign_marker")):
        return None
    echoed, foreign = int(marked["own_marker"].sum()), marked["seq"][marked["foreign_marker"] == 1]
    result = "fail" if len(foreign) else "pass" if echoed else "skipped"
    return Isolation(result, len(marked), echoed, len(foreign), int(foreign[0]) if len(foreign) else None)


def failure_groups(measured: Rows) -> list[FailureGroup]:
    """Return a group for each error, the commonest first. Messages that differ only in particulars are one error."""
    failed = measured.with_status("failed")
    attempts = zip(failed["error_kind"], np.nan_to_num(failed["http_status"]).tolist(), failed["error"], strict=True)
    exact = [
        FailureGroup(kind or "unknown", count, message or "", int(status) or None)
        for (kind, status, message), count in Counter(attempts).most_common()
    ]
    errors = grouped(exact, lambda group: (group.kind, group.http_status, _PARTICULARS.sub("", group.example[:300])))
    joined = (replace(alike[0], count=sum(group.count for group in alike)) for alike in errors.values())
    groups = sorted(joined, key=lambda group: -group.count)
    return groups[:_MOST_ERRORS] + [
        FailureGroup(kind, sum(group.count for group in rare), f"other errors, such as: {rare[0].example}")
        for kind, rare in grouped(groups[_MOST_ERRORS:], lambda group: group.kind).items()
    ]


def by_column(measured: Rows, column: str, usual: str, whole: Throughput) -> list[Breakdown]:
    """Return the metrics for each value of a column, or none if every request has the `usual` one."""
    keys = measured[column]
    if column == "turn":  # they are shown counting from 1
        keys = np.nan_to_num(keys) + 1
        names = {turn: f"{turn:g}" for turn in np.unique(keys).tolist()}
    else:
        keys[keys == None] = usual  # noqa: E711
        names = {key: key for key in keys.tolist()}
    if list(names.values()) == [usual]:
        return []
    parts = []
    for key, name in islice(names.items(), _MOST_GROUPS):
        rows = measured.where(keys == key)
        throughput = part_of(whole, rows.ok, measured.ok)
        parts.append(Breakdown(name, counts(rows), throughput, **statistics_for(Breakdown, rows.ok)))
    return sorted(parts, key=lambda part: part.name) if column == "model" else parts


def of_class(name: str, rows: Rows, slo: SloResult | None, throughput: Throughput) -> ClassResult:
    """Return the metrics of one class of traffic, given its part of the run's throughput."""
    return ClassResult(
        name,
        counts(rows.measured),
        throughput,
        **statistics_for(ClassResult, rows.ok),
        goodput=goodput(rows, slo, throughput.requests),
        slo=slo,
        prefix_cache=prefix_cache(rows.ok, None),
        conversations=conversations(rows) if backlog.has_conversations(rows) else None,
    )
