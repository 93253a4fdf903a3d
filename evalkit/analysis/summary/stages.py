"""The results of each stage of a run with `--stages`."""

import math

from ...load.stages import is_surge
from ...store.rows import RunRow
from ..attainment import all_of, judge
from ..backlog import Backlog
from ..recovery import Judged, Recovery, recovery
from ..rows import Rows
from ..run import FLATTERED, StageResult
from ..slo_result import SloResult
from ..staging import Staging
from . import throughput, totals


def _judged_parts(run: RunRow, rows: Rows) -> dict[str, Judged]:
    """Return each class of traffic, if any has an SLO; or else all requests under an empty name, if they have one."""
    config, classes = run.config or {}, run.classes or {}
    if not any(settings.get("slo") for settings in classes.values()):
        return {"": Judged(rows, config)} if config.get("slo") else {}
    members = {name: rows.where(rows["traffic_class"] == name) for name in classes}
    return {
        name: Judged(of_class, config | classes[name], len(of_class.arrivals) / max(1, len(rows.arrivals)))
        for name, of_class in members.items()
    }


def _slo(parts: dict[str, Judged], staging: Staging, index: int, unsent: int, blockers: list[str]) -> SloResult | None:
    results = {}
    for name, (rows, settings, fraction) in parts.items():
        due, waiting = staging.due_in(rows, index, index + 1), math.ceil(unsent * fraction)
        if len(due) or waiting:
            results[name] = judge(due, settings, Backlog.NONE, waiting, blockers)
    return results.get("") or (all_of(results) if results else None)


def _recovery(
    parts: dict[str, Judged], staging: Staging, surge: int, unsent: list[int], slo: SloResult | None
) -> Recovery:
    if not slo:
        return Recovery("no_slo")
    if slo.error or slo.unmeasured or FLATTERED.keys() & slo.blockers:
        return Recovery("unjudged")
    # A class without an SLO need only succeed. If it did, its few requests must not leave the answer unknown.
    telling = [
        part for part in parts.values() if part.settings.get("slo") or len(part.rows.measured.with_status("failed"))
    ]
    return recovery(telling, staging, surge, unsent)


def stage_results(run: RunRow, rows: Rows, staging: Staging, slo: SloResult | None) -> list[StageResult]:
    """Return the metrics of each stage, and the recovery from each surge. `slo` is the whole run's result."""
    parts, results = _judged_parts(run, rows), []
    due = [staging.due_in(rows, index, index + 1) for index in range(len(staging.stages))]
    unsent = [
        max(0, stage.arrivals - len(requests.arrivals)) if run.scheduled else 0
        for stage, requests in zip(staging.stages, due, strict=True)
    ]
    blockers = [code for code in slo.blockers if code in FLATTERED] if slo else []  # the others are about the end
    for index, (stage, requests) in enumerate(zip(staging.stages, due, strict=True)):
        begin, end, is_complete = staging.edges[index], staging.edges[index + 1], index < staging.completed
        after = _recovery(parts, staging, index, unsent, slo) if is_surge(staging.stages, index) else None
        results.append(
            StageResult(
                start=math.fsum(earlier.seconds for earlier in staging.stages[:index]),
                seconds=stage.seconds,
                rate=stage.rate,
                complete=is_complete,
                requests=totals.counts(requests),
                unsent_requests=unsent[index],
                throughput=throughput.delivered(rows, begin, end) if is_complete else None,
                ttft=totals.statistics(requests.ok.values("ttft")),
                tpot=totals.statistics(requests.ok.values("tpot")),
                latency=totals.statistics(requests.ok.values("latency")),
                send_delay=totals.statistics(requests.ok.values("send_delay")),
                slo=_slo(parts, staging, index, unsent[index], blockers) if is_complete else None,
                recovery=after.seconds if after else None,
                recovery_status=after.status if after else None,
            )
        )
    return results
