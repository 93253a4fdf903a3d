"""`ab`, from its settings to its comparison."""

import secrets
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import msgspec

from ...analysis.comparison.changes import Comparison
from ...analysis.comparison.compare import require_known
from ...analysis.comparison.gate import SCORE
from ...analysis.comparison.sides import AB_KEY, SIDE_TAG
from ...config.ab import AbConfig
from ...errors import EvalkitError
from ...report import junit
from ...report.cells import plural
from ...report.terminal import Terminal
from ...results.comparing import compare_selected
from ...results.runs import Runs
from ...results.selection import Selection
from ...run.dry_run import preview
from ...run.invocation import invocation, run_planner
from ...run.measurement import Measurement
from ...run.planners.probes import Pace
from ...run.step import Step
from ...store.store import Store
from ...workload.marks import Twin
from .alternation import Alternation, Limits, block_load

_MIN_ROUNDS = 12  # requests per unit of concurrency that a verdict needs: six pairs of blocks, with two in each


class AbResult(NamedTuple):
    comparison: Comparison | None  # None in a dry run, or if a side has no run
    runs: Runs


def run_ab(config: AbConfig, terminal: Terminal) -> AbResult:
    require_known(config.criteria.metrics)
    if SCORE in config.criteria.metrics:
        raise EvalkitError("ab compares speed. For scores, run `evalkit eval` on each server, and `compare` the two.")
    first, settings, text_seed = config.sides[0], config.sides[0].settings, secrets.randbits(62)
    sides = [Measurement(side, terminal.note, Twin(index, text_seed)) for index, side in enumerate(config.sides)]
    warmup = None if settings.warmup_num is None else int(settings.warmup_num)
    limits = Limits(config.seconds, next(iter(settings.number), None), warmup)

    if limits.requests and limits.requests < (least := _MIN_ROUNDS * max(settings.parallel, default=1)):
        terminal.note(
            f"--number {limits.requests} is too few for a verdict at this load, which needs at least {least}."
        )

    def steps_of(side: int) -> list[Step]:
        name, stored = "ab"[side], {**config.sides[side].redacted, AB_KEY: f"{text_seed:x}"}
        try:
            return [replace(step, tags={SIDE_TAG: name}, options=stored) for step in sides[side].steps()]
        except EvalkitError as error:
            raise EvalkitError(f"On side {name.upper()}: {error}") from error

    if settings.dry_run:
        size = partial(block_load, pace=Pace(), sent=0, most=limits.requests, warmup=warmup)
        blocks = [
            replace(one, load=size(one.load, conversations=one.workload.has_conversations)) for one in steps_of(0)
        ]
        return AbResult(None, Runs(plan=preview(blocks, 2, first.redactor, open_ended=True)))
    with invocation(first, terminal, sides[0].loads[0], other_urls=sides[1].target.network.urls) as runner:
        compare = partial(_compared, runner.store, config)
        steps = [steps_of(0), steps_of(1)]
        if any("ignore_eos" in side.target.adapted for side in sides):  # both must be asked the same
            for measurement in sides:
                measurement.target.adapted["ignore_eos"] = None
            steps = [steps_of(0), steps_of(1)]
        alternation = Alternation(list(zip(*steps, strict=True)), limits, compare, terminal.status)
        runs = run_planner(runner, alternation.plan(), sides[0].target.model, own_verdict=True)
        found = alternation.comparison()
        for run in runs if settings.no_test_connection else ():  # or the probe would have said it
            if any(row.http_status in (401, 403) for row in runner.store.requests([run.id])):
                side = run.tags[SIDE_TAG]
                terminal.note(f"Side {side.upper()} refused requests. {sides['ab'.index(side)].target.key_cure}")
    if found and found.verdict == "inconclusive":
        ending = f" It stopped after {plural(alternation.pairs, 'pair')} of blocks, as {alternation.ending}."
        found = msgspec.structs.replace(found, message=found.message + ending)
    if settings.junit:
        cases = junit.of_comparison(found) if found else junit.of_runs(runs, None, ["A side has no run."])
        junit.write(settings.junit, "evalkit ab", list(cases), first.redactor)
    return AbResult(found, runs)


def _compared(store: Store, config: AbConfig, baseline: Sequence[int], candidate: Sequence[int]) -> Comparison:
    def side(ids: Sequence[int], label: str) -> Selection:
        rows = [run for run_id in ids for run in store.runs(run_id)]
        return Selection(store, rows, str(ids[0]), f"{label} ({rows[0].url})")

    return compare_selected(side(baseline, "A"), side(candidate, "B"), config.criteria)
