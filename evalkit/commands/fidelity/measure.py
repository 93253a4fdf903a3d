"""`fidelity`, from its settings to its verdict."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count

import msgspec

from ...analysis.comparison import gate
from ...analysis.run import NOT_THE_MODELS, server_of
from ...analysis.verdict import run_faults
from ...config.output import database_path
from ...errors import EvalkitError
from ...load.schedule import Load
from ...plugin import Turn
from ...plugin.options import flag_of
from ...results.runs import Runs
from ...results.selection import Finder
from ...results.summaries import summaries_of
from ...run.invocation import conclude
from ...run.planners.base import Planner
from ...run.step import Step
from ...store.rows import CANDIDATE, RECORDING, REFERENCE, RunRow
from ...store.store import Store
from ..base import Call
from . import FidelityPlan, is_url
from .judgement import TOO_FEW_POSITIONS, Fidelity, has_too_few_positions, measure_fidelity, worst_of
from .recording import Recording, Unstored, prompts_of_rows, prompts_of_workload
from .result import FidelityResult
from .server import GreedyServer
from .stored_sides import stored_side

_LEAST_ANSWERED = 0.5  # of the reference's prompts


def run_fidelity(call: Call, plan: FidelityPlan) -> Runs:
    """Ask each side that is a server, compare the two, and return the result."""
    finder = Finder(database_path(plan.configs[0].settings.db), call.terminal.note)
    last = len(plan.words) - 1
    stored = [
        None if is_url(word) else stored_side(finder.select(word), is_candidate=place > 0, is_tested=place == last)
        for place, word in enumerate(plan.words)
    ]
    if any(stored) and (given := call.values.keys() & {"dataset_path", "number", "output_tokens"}):
        call.terminal.note(
            f"A stored run brings its own prompts and output cap, so {flag_of(min(given))} has no effect."
        )
    if len(stored) == 1:
        loads = len(stored[0].load_runs) if stored[0] else len(plan.settings.parallel)
        if loads < 2 and (stored[0] or call.values.keys() & {"max_kl", "junit"}):
            raise EvalkitError("There is nothing to compare. Give a candidate too, or several values for --parallel.")
    if None not in stored:
        if given := call.values.keys() & {"name", "tag"}:
            raise EvalkitError(f"Comparing stored runs makes no new one. Leave out {flag_of(min(given))}.")
        return FidelityResult([], compare_sides(list(filter(None, stored)), plan.settings.max_kl))
    first_load, criteria = Load(max(plan.settings.parallel), None, None, None), {"max_kl": plan.settings.max_kl}
    with call.measuring(plan.configs[stored.index(None)], criteria, first_load) as runner:
        measuring = _Measuring(plan, stored, runner.store, call.terminal.note)
        runner.follow(measuring.plan())
        is_sound = not (runner.signals.received or run_faults(runner.runs))
        fidelity = compare_sides(measuring.sides, plan.settings.max_kl) if is_sound else None
        findings = fidelity and {"fidelity": fidelity.to_dict()}
        return conclude(runner, FidelityResult(runner.runs, fidelity), findings=findings)


def fidelity_planner(
    reference: int | None, plan: FidelityPlan, store: Store, note: Callable[[str], None], unstored: Unstored
) -> Planner[Fidelity | None]:
    """Plan `fidelity` within another command. The last side is a server; without a `reference`, it becomes that.

    If no text may be stored, `unstored` keeps it from one call to the next.
    """
    held = unstored if plan.configs[0].settings.store_text == "none" else None
    stored = [Recording(store, store.runs(reference), held), None] if reference else [None]
    measuring = _Measuring(plan, stored, store, note, held)
    yield from measuring.plan()
    return compare_sides(measuring.sides, plan.settings.max_kl)


class _Measuring:
    """Sends the prompts to each side that is a server, not a stored run."""

    def __init__(
        self,
        plan: FidelityPlan,
        stored: Sequence[Recording | None],
        store: Store,
        note: Callable[[str], None],
        unstored: Unstored | None = None,
    ) -> None:
        settings, pairs = plan.settings, zip(plan.configs, stored, strict=True)
        self._servers = [None if recorded else GreedyServer(config, note, unstored) for config, recorded in pairs]
        self.sides = [recorded or Recording(store, [], unstored) for recorded in stored]
        self._loads, self._indices, self._note = settings.parallel, count(), note
        self._turns: list[Turn]
        if known := next(filter(None, stored), None):
            self._turns = prompts_of_rows(known.answered(known.load_runs[0]))
        else:
            workload = next(filter(None, self._servers)).pattern.workload
            self._turns = prompts_of_workload(workload, settings.number, settings.output_tokens, note)
        if not self._turns:
            raise EvalkitError("The stored prompts have secrets masked, so they cannot be sent again. Use two URLs.")

    def plan(self) -> Planner[None]:
        for place, (server, side) in enumerate(zip(self._servers, self.sides, strict=True)):
            if server is None:
                continue
            is_last = place == len(self.sides) - 1
            for concurrency in self._loads if is_last else self._loads[:1]:
                yield from self._record(server.asking(self._turns, concurrency), place)
            if not is_last and has_too_few_positions(side.replies(side.runs[0]).values()):
                self._note(f"No candidate can pass, since the reference gave {TOO_FEW_POSITIONS}")
        reference, candidate = self.sides[0], self.sides[-1]
        if server := self._servers[-1]:
            replies = reference.replies(reference.load_runs[0])
            answered = [row for run in candidate.load_runs for row in candidate.answered(run)]
            if step := server.scoring(self._turns, replies, answered):
                yield from self._record(step, len(self.sides) - 1)

    def _record(self, step: Step, place: int) -> Planner[None]:
        side, has_two_servers = self.sides[place], len(list(filter(None, self._servers))) == 2
        run = yield replace(step, index=next(self._indices))
        side.store.set_role(run.id, CANDIDATE if place else REFERENCE if has_two_servers else RECORDING)
        side.runs += side.store.runs(run.id)


def _not_the_models(side: Recording, run: RunRow) -> str | None:
    """Return a sentence if a cache or another model gave a run's replies."""
    (summary,) = summaries_of(side.store, [run])
    return next((gate.flattery(summary, code) for code in summary.blockers if code in NOT_THE_MODELS), None)


def compare_sides(sides: Sequence[Recording], max_kl: float) -> Fidelity | None:
    """Return the fidelity of the last side to the first; or of one side's loads to its first, if it has several."""
    first, last = sides[0], sides[-1]
    against = first.load_runs[0]
    candidates = last.load_runs[1:] if len(sides) == 1 else last.load_runs
    reference = first.replies(against)
    asked = len({row.prompt_id for row in first.rows(against)})
    had = f"The reference has replies to {len(reference)} of its {asked} prompts; see `evalkit show {against.id}`."
    if len(reference) < _LEAST_ANSWERED * asked or not reference:
        raise EvalkitError(f"{had} Fix that, and record it again.")
    if not candidates and has_too_few_positions(reference.values()):
        raise EvalkitError(f"Run {against.id} is of no use as a reference. The server gave {TOO_FEW_POSITIONS}")
    if any(run.started_at == against.started_at for run in candidates):
        raise EvalkitError(f"Run {against.id} is on both sides. Name two different ones; `evalkit runs` lists them.")
    levels, scored = [], last.scores()
    for run in candidates:
        candidate = last.replies(run)
        if candidate and not candidate.keys() & reference.keys():
            raise EvalkitError(
                "The two sides were sent different prompts. Give the candidate as a URL, or record it again."
            )
        level = measure_fidelity(reference, candidate, scored, max_kl, (against.id, run.id), run.concurrency)
        if level.verdict == "pass" and (doubt := _not_the_models(first, against) or _not_the_models(last, run)):
            level = level.decided("inconclusive", doubt)
        levels.append(
            msgspec.structs.replace(level, reference_server=server_of(against), candidate_server=server_of(run))
        )
    if not levels:
        return None
    worst = worst_of(levels)
    return worst if len(reference) == asked else worst.decided(worst.verdict, f"{worst.reason} {had}")
