"""The results of each stage of a run with `--stages`."""

import math

from ...load.stages import is_surge
from ..attainment import SloGroup, all_of, judge
from ..backlog import Backlog
from ..rows import Rows
from ..run import FLATTERED, StageResult
from ..slo_result import SloResult
from ..staging import Staging
from . import throughput, totals
from .recovery import Recovery, recovery


def _slo(
    judged: dict[str, SloGroup], staging: Staging, index: int, unsent: int, blockers: list[str]
) -> SloResult | None:
    results = {}
    for name, group in judged.items():
        if len(due := staging.due_in(group.rows, index)) or group.unsent_of(unsent):
            results[name] = judge(group._replace(rows=due), Backlog.NONE, unsent, blockers)
    return results.get("") or (all_of(results) if results else None)


def _recovery(
    judged: dict[str, SloGroup], staging: Staging, surge: int, unsent: list[int], slo: SloResult | None
) -> Recovery:
    if not slo:
        return Recovery("no_slo")
    if slo.error or slo.unmeasured or FLATTERED.keys() & slo.blockers:
        return Recovery("unjudged")
    # A class without an SLO need only succeed. If it did, its few requests must not leave the answer unknown.
    telling = [part for part in judged.values() if part.slos or len(part.rows.measured.with_status("failed"))]
    return recovery(telling, staging, surge, unsent)


def stage_results(
    rows: Rows, judged: dict[str, SloGroup], staging: Staging, is_scheduled: bool, slo: SloResult | None
) -> list[StageResult]:
    """Return the metrics of each stage, and the recovery from each surge. `slo` is the whole run's result."""
    due, results = [staging.due_in(rows, index) for index in range(len(staging.stages))], []
    unsent = [
        max(0, stage.arrivals - len(requests.arrivals)) if is_scheduled else 0
        for stage, requests in zip(staging.stages, due, strict=True)
    ]
    blockers = [code for code in slo.blockers if code in FLATTERED] if slo else []  # the others are about the end
    for index, (stage, requests) in enumerate(zip(staging.stages, due, strict=True)):
        begin, end, is_complete = staging.edges[index], staging.edges[index + 1], index < staging.completed
        after = _recovery(judged, staging, index, unsent, slo) if is_surge(staging.stages, index) else None
        results.append(
            StageResult(
                start=math.fsum(earlier.seconds for earlier in staging.stages[:index]),
                seconds=stage.seconds,
                rate=stage.rate,
                complete=is_complete,
                requests=totals.counts(requests),
                unsent_requests=unsent[index],
                throughput=throughput.delivered(rows, begin, end) if is_complete else None,
                **totals.statistics_for(StageResult, requests.ok),
                slo=_slo(judged, staging, index, unsent[index], blockers) if is_complete else None,
                recovery=after.seconds if after else None,
                recovery_status=after.status if after else None,
            )
        )
    return results
