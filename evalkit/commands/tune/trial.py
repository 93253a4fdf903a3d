"""One setting, from the start of its server to its entry in the ranking."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

import msgspec

from ...analysis.capacity import capacity, capacity_at_load, saturation, work_rate
from ...analysis.ranking import DROPPED, FAILED, RANKED, REJECTED, WITHIN_DRIFT, Entry, entry, goodput_to_beat
from ...analysis.run import Run
from ...config.build import Config
from ...config.settings import PerfSettings, Settings
from ...errors import EvalkitError
from ...report import slo_verdict
from ...results.summaries import data_of
from ...run.loads import load_for
from ...run.measurement import Measurement
from ...run.planners import choose_planner
from ...run.planners.base import Planner, each_step
from ...run.planners.search import Searcher
from ...run.runner import Runner
from ...run.step import Step
from ...store.rows import FIDELITY
from ...target import launch
from ...target.probe import has_models
from ..eval.measure import eval_planner
from ..eval.result import EvalResult
from ..fidelity.measure import compare_sides, recorded_sides
from ..fidelity.recording import Recording
from . import grid
from .plan import Plan

T = TypeVar("T")
_SATURATED_AT = 4  # times the knee's concurrency: a server may gain nothing at twice that, and much at four times
_DROPPED_PRECISION = 1.25  # a dropped setting's highest load is found to within this factor


class GoodputSearcher(Searcher):
    """A search that looks for goodput, and gives up on a setting that cannot win."""

    def __init__(self, settings: PerfSettings, pattern: Step, to_beat: float = 0.0) -> None:
        """`to_beat` is the leader's goodput, scaled to this setting's number of GPUs."""
        super().__init__(settings, pattern, note=lambda _: None)
        self._to_beat = to_beat
        self.dropped = False

    def stops_narrowing(self) -> bool:
        if self._is_saturated():
            return True
        passed, failed = self.probes.passed, self.probes.failed
        headroom = min(failed) / max(passed) if passed and failed else math.inf
        is_behind = headroom <= _DROPPED_PRECISION and self._cannot_win(headroom)
        self.dropped |= is_behind
        return is_behind

    def after_narrowing(self) -> None:
        if knee := self._knee():  # a higher concurrency would only add queueing
            self.probes.forget_passes_above(knee)
        self.dropped = self.dropped or self._cannot_win(headroom=1)

    def needs_confirming(self) -> bool:
        return not self.dropped

    def _cannot_win(self, headroom: float) -> bool:
        """Return whether it stays behind even if its load, and so its goodput, grows by the factor `headroom`."""
        if not (passed := self.probes.passed):
            return False
        goodput = capacity_at_load([passed[max(passed)]], searched=True).goodput
        return goodput * headroom < WITHIN_DRIFT * self._to_beat

    def _knee(self) -> float | None:
        passed = {} if self.probes.by_rate else self.probes.passed
        return saturation({value: work_rate(run) for value, run in passed.items()})

    def _is_saturated(self) -> bool:
        if not (knee := self._knee()):
            return False
        beyond_knee = max(self.probes.passed) / knee
        return beyond_knee >= _SATURATED_AT or (beyond_knee >= 2 and bool(self.probes.failed))


class _RunCutShortError(Exception):
    """A run was interrupted or aborted."""


@dataclass
class Trial:
    """One setting on a server of its own."""

    plan: Plan
    values: grid.Values
    runner: Runner  # the tuning's, which gets this setting's runs
    entries: Sequence[Entry] = ()  # the tuning's so far, which have the leader to beat and the first setting's runs
    runs: list[Run] = field(default_factory=list)
    _gate_results: dict[str, float | None] = field(default_factory=dict)  # its entry's `kl`, `score` and `perplexity`

    def run(self) -> Entry:
        """Return the setting's entry, after its gates and its load test."""

        def measure(config: Config[PerfSettings], measurement: Measurement, port: int) -> Entry:
            rejection, gpus = self._gates(port), config.settings.gpus or 1
            measured = self._load(config, measurement, math.inf if rejection else goodput_to_beat(self.entries) * gpus)
            return msgspec.structs.replace(measured, status=REJECTED, reason=rejection) if rejection else measured

        measured, shown = self._on_its_server(measure), self.plan.redactor.values(self.values)
        identity = {"name": grid.name_of(shown), "setting": shown, "runs": [run.id for run in self.runs]}
        return msgspec.structs.replace(measured, **identity, **self._gate_results)

    def run_at(self, concurrencies: Sequence[int]) -> list[Run] | Entry:
        """Return one more run at each concurrency, or a failed entry."""

        def measure(config: Config[PerfSettings], measurement: Measurement, _: int) -> list[Run]:
            pattern, number = measurement.steps()[0], next(iter(config.settings.number), None)
            loads = (load_for(config.settings, concurrency, None, number) for concurrency in concurrencies)
            steps = [replace(pattern, load=load, index=index) for index, load in enumerate(loads)]
            return self._follow(config, lambda _: each_step(steps, 1))[1]

        return self._on_its_server(measure)

    def _on_its_server(self, measure: Callable[[Config[PerfSettings], Measurement, int], T]) -> T | Entry:
        """Start the server, measure it and stop it. Raises KeyboardInterrupt if the user interrupts."""
        redactor, signals = self.plan.redactor, self.runner.signals
        signals.defer = False  # nothing is lost while a server starts
        port = self.plan.first.settings.port or launch.free_port()
        config = self.plan.perf(self.values, port)
        measurement = Measurement(config, self.runner.terminal.note)
        server, target = launch.Process(self.plan.command(self.values, port)), measurement.target
        try:
            with server.started(target.network, config.settings.wait, partial(has_models, target)):
                return measure(config, measurement, port)
        except (EvalkitError, _RunCutShortError) as error:
            if signals.received:
                raise KeyboardInterrupt from None
            reason, log = redactor.error(str(error)), redactor.error(server.log)
            return Entry(name="", status=FAILED, reason=reason, log=log, gpus=config.settings.gpus or 1)

    def _follow(self, config: Config[Settings], make: Callable[[Runner], Planner[T]]) -> tuple[T | None, list[Run]]:
        """Run a gate or the load test with a runner of its own. Its steps are numbered after all earlier ones."""
        whole, tags = self.runner, grid.tags_of(self.plan.redactor.values(self.values))
        part, first = replace(whole, config=config, runs=[]), max((run.step + 1 for run in whole.runs), default=0)

        def placed(step: Step) -> Step:
            return replace(step, index=first + step.index, tags={**step.tags, **tags})

        try:
            conclusion = part.follow(make(part), placed)
        finally:
            whole.runs += part.runs
            whole.has_lost_requests |= part.has_lost_requests
            self.runs += part.runs
        part.tell_last_run()
        if whole.signals.received or any(run.status != "complete" for run in part.runs):
            raise _RunCutShortError(f"A run was aborted: {part.runs[-1].stop_reason if part.runs else None}.")
        return conclusion, part.runs

    def _gates(self, port: int) -> str | None:
        """Return why the setting cannot win, if a gate says so. A gate that cannot be measured rejects it too."""
        gates, reasons = self.plan.gates, []
        for wanted, gate in ((gates.max_kl, self._fidelity), (gates.eval or None, self._score)):
            try:
                reasons.append(None if wanted is None else gate(port))
            except EvalkitError as error:
                reasons.append(self.plan.redactor.error(str(error)))
        return " ".join(filter(None, reasons)) or None

    def _fidelity(self, port: int) -> str | None:
        """Record the first setting's greedy replies, or compare another's with those."""
        store, unstored, first, reference = self.runner.store, self.plan.unstored, self.entries[0], None
        if self.values is not self.plan.settings[0]:
            recorded = [run for run in self.runner.runs if run.kind == FIDELITY and run.id in first.runs]
            if first.kl is None or not recorded:
                return "Its fidelity is unknown, since the first setting gave no reference."
            reference = min(recorded, key=lambda run: run.step).id
        test = self.plan.fidelity(self.values, port, reference)
        stored = [Recording(store, store.runs(reference), unstored), None] if reference else [None]
        sides, _ = self._follow(test.configs[-1], lambda part: recorded_sides(test, stored, part, unstored))
        assert sides
        if not (fidelity := compare_sides(sides, test.settings.max_kl)):
            self._gate_results["kl"] = 0.0  # the reference was only recorded, and does not differ from itself
            return None
        self._gate_results["kl"] = fidelity.kl.mean if fidelity.kl else None
        if fidelity.verdict == "pass":
            return None
        finding = "It fails on fidelity" if fidelity.verdict == "fail" else "Its fidelity is inconclusive"
        return f"{finding}: {fidelity.reason}"

    def _score(self, port: int) -> str | None:
        config = self.plan.evaluation(self.values, port)
        _, runs = self._follow(config, lambda part: eval_planner(config, part))
        scores = [run.accuracy.score for run in runs if run.accuracy and run.accuracy.score is not None]
        perplexities = [run.perplexity.per_token for run in runs if run.perplexity]
        self._gate_results |= {"score": min(scores, default=None), "perplexity": max(perplexities, default=None)}
        criteria = {"fail_on_slo": False, **self.plan.gates.eval_limits}
        return next(iter(EvalResult(runs, criteria, {}).problems), None)

    def _load(self, config: Config[PerfSettings], measurement: Measurement, to_beat: float) -> Entry:
        settings, steps = config.settings, measurement.steps()
        searcher = GoodputSearcher(settings, steps[0], to_beat)
        planner = searcher.plan() if settings.search else choose_planner(settings, steps, self.runner.terminal.status)
        search, runs = self._follow(config, lambda _: planner)
        best = capacity(runs, search, fastest=True)
        stored = [data_of(self.runner.store, run.id) for run in (best.runs if best else ())]
        measured = entry("", best, runs, stored, settings.gpus or 1)
        if measured.status != RANKED:
            return msgspec.structs.replace(measured, reason=_why_no_load_passed(runs))
        return msgspec.structs.replace(measured, status=DROPPED) if searcher.dropped else measured


def _why_no_load_passed(runs: list[Run]) -> str:
    if any(run.warns("prompt_truncated") for run in runs):
        return "The server truncated the prompts."
    run = min(reversed(runs), key=lambda run: (run.rate or 0, run.concurrency or 0))
    if run.failures:
        return f"No load passed: {run.requests.failed:,} requests failed. For example: {run.failures[0].example[:200]}"
    return f"No load passed: {slo_verdict.reasons_of(run)}." if run.slo else "No load passed."
