"""`fidelity`, from its settings to its verdict."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count

import msgspec

from ...analysis.comparison import gate
from ...analysis.run import NOT_THE_MODELS, server_of
from ...analysis.verdict import run_faults
from ...config.output import database_path
from ...errors import EvalkitError
from ...load.schedule import Load
from ...plugin.options import flag_of
from ...results.runs import Runs
from ...results.selection import Finder
from ...results.summaries import summaries_of
from ...run.invocation import conclude
from ...run.planners.base import Planner
from ...run.runner import Runner
from ...run.step import Step
from ...store.rows import CANDIDATE, RECORDING, REFERENCE, RunRow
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
        sides = runner.follow(recorded_sides(plan, stored, runner, {}))
        is_sound = not (runner.signals.received or run_faults(runner.runs))
        fidelity = compare_sides(sides, plan.settings.max_kl) if sides and is_sound else None
        findings = fidelity and {"fidelity": fidelity.to_dict()}
        return conclude(runner, FidelityResult(runner.runs, fidelity), findings=findings)


def recorded_sides(
    plan: FidelityPlan, stored: Sequence[Recording | None], runner: Runner, unstored: Unstored
) -> Planner[list[Recording]]:
    """Send the prompts to each side that is not `stored`, and return all the sides.

    If no text may be stored, `unstored` keeps it, also for a later call.
    """
    settings, store, note = plan.settings, runner.store, runner.terminal.note
    servers = {
        place: GreedyServer(plan.configs[place], note, unstored) for place, side in enumerate(stored) if not side
    }
    sides, indices, last = [side or Recording(store, [], unstored) for side in stored], count(), len(stored) - 1
    if known := next(filter(None, stored), None):
        rows = known.answered(known.load_runs[0])
        turns = prompts_of_rows(rows)
        if masked := len(rows) - len(turns):
            why = f"{masked} of the {len(rows)} stored prompts have secrets masked, so they cannot be sent again."
            if known is sides[0] or not turns:  # a candidate would fail for not having answered them
                raise EvalkitError(f"{why} Use two URLs.")
            note(why)
    else:
        workload, is_given = servers[0].pattern.workload, "number" in plan.configs[0].given
        turns = prompts_of_workload(workload, settings.number, settings.output_tokens, note, is_number_given=is_given)

    def record(step: Step, place: int) -> Planner[None]:
        run = yield replace(step, index=next(indices))
        store.set_role(run.id, CANDIDATE if place else REFERENCE if len(servers) == 2 else RECORDING)
        sides[place].runs += store.runs(run.id)

    for place, server in servers.items():
        for concurrency in settings.parallel if place == last else settings.parallel[:1]:
            yield from record(server.asking(turns, concurrency), place)
        if place < last and has_too_few_positions(sides[0].replies(sides[0].runs[0]).values()):
            note(f"No candidate can pass, since the reference gave {TOO_FEW_POSITIONS}")
    if last in servers:
        answered = [row for run in sides[last].load_runs for row in sides[last].answered(run)]
        if step := servers[last].scoring(turns, sides[0].replies(sides[0].load_runs[0]), answered):
            yield from record(step, last)
    return sides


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
        at_load = measure_fidelity(reference, candidate, scored, max_kl, (against.id, run.id), run.concurrency)
        if at_load.verdict == "pass" and (doubt := _not_the_models(first, against) or _not_the_models(last, run)):
            at_load = at_load.decided("inconclusive", doubt)
        levels.append(
            msgspec.structs.replace(at_load, reference_server=server_of(against), candidate_server=server_of(run))
        )
    if not levels:
        return None
    worst = worst_of(levels)
    return worst if len(reference) == asked else worst.decided(worst.verdict, f"{worst.reason} {had}")
