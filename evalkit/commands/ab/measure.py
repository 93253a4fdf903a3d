"""`ab`, from its settings to its comparison."""

import secrets
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import msgspec

from ...analysis.comparison import Comparison, Criteria
from ...analysis.comparison.compare import require_known
from ...analysis.comparison.gate import SCORES
from ...analysis.verdict import Reason, as_doubts, decide, run_faults
from ...config.build import Config
from ...config.settings import PerfSettings
from ...errors import EvalkitError
from ...report.cells import plural
from ...results.comparing import compare_selected
from ...results.runs import Runs
from ...results.selection import Selection
from ...results.summaries import summaries_of
from ...run.dry_run import preview
from ...run.invocation import conclude, start_trackers
from ...run.measurement import Measurement
from ...run.planners.probes import Pace
from ...run.step import Step
from ...store.store import Store
from ...workload.marks import Twin
from ..base import Call
from ..compare.result import ComparisonResult
from .alternation import Alternation, BlockLimits, block_load

_ONE_SIDED = Reason("comparable", "inconclusive", "A side has no run.")
_MIN_ROUNDS = 12  # requests per unit of concurrency that a verdict needs: six pairs of blocks, with two in each


def run_ab(call: Call, configs: Sequence[Config[PerfSettings]], criteria: Criteria, seconds: float) -> Runs:
    """Load two servers in turn, for at most `seconds`, and return the result."""
    require_known(criteria.metrics)
    if set(SCORES) & set(criteria.metrics):
        raise EvalkitError("ab compares speed. For scores, run `evalkit eval` on each server, and `compare` the two.")
    terminal, settings, text_seed = call.terminal, configs[0].settings, secrets.randbits(62)
    sides = [Measurement(side, terminal.note, Twin(index, text_seed)) for index, side in enumerate(configs)]
    warmup = None if settings.warmup_num is None else int(settings.warmup_num)
    limits = BlockLimits(seconds, next(iter(settings.number), None), warmup)

    if limits.requests and limits.requests < (least := _MIN_ROUNDS * max(settings.parallel, default=1)):
        terminal.note(
            f"--number {limits.requests} is too few for a verdict at this load, which needs at least {least}."
        )

    def steps_of(side: int) -> list[Step]:
        name, stored = "ab"[side], {**configs[side].redacted, "interleaved": f"{text_seed:x}"}
        try:
            return [replace(step, tags={"side": name}, options=stored) for step in sides[side].steps()]
        except EvalkitError as error:
            raise EvalkitError(f"On side {name.upper()}: {error}") from error

    if settings.dry_run:
        size = partial(block_load, pace=Pace(), sent=0, most=limits.requests, warmup=warmup)
        blocks = [
            replace(one, load=size(one.load, conversations=one.workload.has_conversations)) for one in steps_of(0)
        ]
        return preview(blocks, 2, call.redactor, open_ended=True)
    other_urls = sides[1].target.network.urls
    with call.measuring(configs[0], criteria._asdict(), sides[0].loads[0], other_urls=other_urls) as runner:
        steps = [steps_of(0), steps_of(1)]
        if any("ignore_eos" in side.target.adapted for side in sides):  # both must be asked the same
            for measurement in sides:
                measurement.target.adapted["ignore_eos"] = None
            steps = [steps_of(0), steps_of(1)]
        compare = partial(_compared, runner.store, criteria)
        alternation = Alternation(list(zip(*steps, strict=True)), limits, compare, terminal.status)
        start_trackers(runner, sides[0].target.model)
        runner.follow(alternation.plan())
        for run in runner.runs if settings.no_test_connection else ():  # or the probe would have said it
            if any(failure.http_status in (401, 403) for failure in run.failures):
                side = run.tags["side"]
                terminal.note(f"Side {side.upper()} refused requests. {sides['ab'.index(side)].target.key_cure}")
        stop = {"pairs": alternation.pairs, "ending": alternation.ending}
        runner.store.update_invocation(runner.invocation_id, findings={"ab": stop})
        return conclude(runner, ab_result(runner.store, runner.invocation_id))


def ab_result(store: Store, invocation_id: int) -> Runs:
    """Return the result of a stored `ab`, judged by its own criteria."""
    command, runs = store.invocation(invocation_id), summaries_of(store, store.runs_of(invocation_id))
    faults, paired = as_doubts(run_faults(runs)), [run.step for run in runs]
    sides = [[run.id for run in runs if run.tags["side"] == side and paired.count(run.step) == 2] for side in "ab"]
    if not sides[0]:
        return Runs(runs, decide("", command.criteria or {}, [*faults, _ONE_SIDED]))
    comparison = _compared(store, Criteria(**command.criteria or {}), *sides)
    if command.criteria is None:
        comparison.warnings.append("Its criteria were not stored, so these are the default ones.")
    if comparison.verdict == "inconclusive" and (stop := (command.findings or {}).get("ab")):
        ending = f" It stopped after {plural(stop['pairs'], 'pair')} of blocks, as {stop['ending']}."
        comparison = msgspec.structs.replace(comparison, message=comparison.message + ending)
    return ComparisonResult(runs, comparison.with_faults(faults))


def _compared(store: Store, criteria: Criteria, baseline: Sequence[int], candidate: Sequence[int]) -> Comparison:
    def side(ids: Sequence[int], label: str) -> Selection:
        rows = [run for run_id in ids for run in store.runs(run_id)]
        return Selection(store, rows, str(ids[0]), f"{label} ({rows[0].url})")

    return compare_selected(side(baseline, "A"), side(candidate, "B"), criteria)
