"""`fidelity`, from its settings to its verdict."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

import msgspec

from ...analysis.comparison import gate
from ...analysis.run import NOT_THE_MODELS
from ...config.fidelity import FidelityConfig, is_url
from ...config.results import database_path, local_database
from ...errors import EvalkitError
from ...files.output import clear_junit
from ...load.schedule import Load
from ...plugin import Turn
from ...plugin.options import flag_of
from ...report import junit
from ...report.terminal import Terminal
from ...results.runs import Runs
from ...results.selection import Finder
from ...results.summaries import summaries_of
from ...run.invocation import invocation, run_planner
from ...run.planners.base import Planner
from ...run.step import Step
from ...store.rows import CANDIDATE, RECORDING, REFERENCE, RunRow
from ...store.store import Store
from . import prompts
from .judgement import TOO_FEW_POSITIONS, Fidelity, fidelity, has_too_few_positions, server_of, worst_of
from .recording import Recording, Unstored
from .server import GreedyServer
from .stored_sides import stored_side

_LEAST_ANSWERED = 0.5  # of the reference's prompts


class FidelityResult(NamedTuple):
    fidelity: Fidelity | None  # None if a reference was only recorded
    runs: Runs  # those that this command made

    def to_dict(self) -> dict[str, Any]:
        return {"fidelity": self.fidelity and self.fidelity.to_dict(), "runs": [run.to_dict() for run in self.runs]}


def run_fidelity(config: FidelityConfig, terminal: Terminal) -> FidelityResult:
    settings = config.sides[0].config.settings
    clear_junit(settings.junit)
    finder = Finder(database_path(settings.db), terminal.note)
    stored = [
        None
        if is_url(side.word)
        else stored_side(finder.select(side.word), is_candidate=place > 0, is_tested=side is config.sides[-1])
        for place, side in enumerate(config.sides)
    ]
    _check_options(config, stored, terminal.note)
    runs = Runs()
    if None in stored:
        first = config.sides[stored.index(None)].config
        with invocation(first, terminal, Load(max(settings.parallel, default=1), None, None, None)) as runner:
            measuring = _Measuring(config, stored, runner.store, terminal.note)
            runs = run_planner(runner, measuring.plan(), measuring.model, own_verdict=True)
        stored = list(measuring.sides)
    found = None if runs.interrupted or runs.problems else _compared([side for side in stored if side], config)
    if found and runs:
        with Store(local_database(settings.db), create=True) as store:
            store.set_findings(runs[0].invocation_id, {"fidelity": found.to_dict()})
    if settings.junit:
        junit.write(settings.junit, "evalkit fidelity", _junit_cases(found, runs), terminal.redactor)
    return FidelityResult(found, runs)


def _junit_cases(found: Fidelity | None, runs: Runs) -> list[junit.Case]:
    if found is None:
        problems = [*runs.problems, "It was interrupted."] if runs.interrupted else runs.problems
        return [junit.Case("fidelity", "could be measured", "failure", " ".join(problems))] if problems else []
    return [
        junit.Case(
            "fidelity", f"concurrency {own.concurrency}", None if own.verdict == "pass" else "failure", own.message
        )
        for own in found.levels or [found]
    ]


def fidelity_planner(
    reference: int | None, config: FidelityConfig, store: Store, note: Callable[[str], None], unstored: Unstored
) -> Planner[Fidelity | None]:
    """Plan `fidelity` within another command. The last side is a server; without a `reference`, it becomes that.

    If no text may be stored, `unstored` keeps it from one call to the next.
    """
    held = unstored if config.sides[0].config.settings.store_text == "none" else None
    stored = [Recording(store, store.runs(reference), held), None] if reference else [None]
    measuring = _Measuring(config, stored, store, note, held)
    yield from measuring.plan()
    return _compared(measuring.sides, config)


def _check_options(config: FidelityConfig, stored: Sequence[Recording | None], note: Callable[[str], None]) -> None:
    if any(stored) and (given := config.given & {"dataset_path", "number", "output_tokens"}):
        note(f"A stored run brings its own prompts and output cap, so {flag_of(min(given))} has no effect.")
    if len(stored) == 1:
        loads = len(stored[0].load_runs) if stored[0] else len(config.sides[0].config.settings.parallel)
        if loads < 2 and (stored[0] or config.given & {"max_kl", "junit"}):
            raise EvalkitError("There is nothing to compare. Give a candidate too, or several values for --parallel.")


class _Measuring:
    """Sends the prompts to each side that is a server, not a stored run."""

    def __init__(
        self,
        config: FidelityConfig,
        stored: Sequence[Recording | None],
        store: Store,
        note: Callable[[str], None],
        unstored: Unstored | None = None,
    ) -> None:
        settings, pairs = config.sides[0].config.settings, zip(config.sides, stored, strict=True)
        self._servers = [None if recorded else GreedyServer(side.config, note, unstored) for side, recorded in pairs]
        self.sides = [recorded or Recording(store, [], unstored) for recorded in stored]
        self._loads, self._indices, self._note = settings.parallel or (1,), count(), note
        server, number = next(filter(None, self._servers)), next(iter(settings.number), None)
        self.model = server.pattern.target.model
        self._turns: list[Turn]
        if known := next(filter(None, stored), None):
            self._turns = prompts.of_rows(known.answered(known.load_runs[0]))
        else:
            self._turns = prompts.of_workload(server.pattern.workload, number, settings.output_tokens[0], note)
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
            own = [row for run in candidate.load_runs for row in candidate.answered(run)]
            if step := server.scoring(self._turns, replies, own):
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


def _compared(sides: Sequence[Recording], config: FidelityConfig) -> Fidelity | None:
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
    found, scored = [], last.scores()
    for run in candidates:
        candidate = last.replies(run)
        if candidate and not candidate.keys() & reference.keys():
            raise EvalkitError(
                "The two sides were sent different prompts. Give the candidate as a URL, or record it again."
            )
        level = fidelity(reference, candidate, scored, config.max_kl, (against.id, run.id), run.concurrency)
        if level.verdict == "pass" and (doubt := _not_the_models(first, against) or _not_the_models(last, run)):
            level = msgspec.structs.replace(level, verdict="inconclusive", message=f"Inconclusive: {doubt}")
        found.append(
            msgspec.structs.replace(level, reference_server=server_of(against), candidate_server=server_of(run))
        )
    if not found:
        return None
    worst = worst_of(found)
    return worst if len(reference) == asked else msgspec.structs.replace(worst, message=f"{worst.message} {had}")
