"""Follows a load test's planner on a profile, and gives its runs a range."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import msgspec

from evalkit_server.engine_model import Profile

from ..analysis.explanation import Subject, explain
from ..analysis.prediction import PredictedCapacity, PredictedRun, Prediction, ranged_values
from ..analysis.run import PREDICTION, Interval, Run
from ..analysis.searches import Searched
from ..analysis.slo_result import Search
from ..analysis.summary import summarize
from ..config.build import build_config
from ..config.settings import PerfSettings
from ..errors import EvalkitError
from ..redact import Redactor
from ..run.measurement import Measurement
from ..run.planners import choose_planner
from ..run.planners.base import Note, Planner
from ..run.planners.probes import SearchProbes
from ..run.planners.search import Searcher, lengths_of, search
from ..run.runner import describe_run
from ..run.step import Step
from .execution import MOST_REQUESTS, TOO_LARGE, SimulatedRun, as_rows
from .ranges import capacity_if_slower
from .server_profile import Extent, ServerProfile
from .tokens import Sequences
from .workloads import Remembered, StandIn, options_for

T = TypeVar("T")
# A range reaches this many times the profile's error to each side, and at least this far. `benchmarks/predicting.py`
# counts how often that holds the measurement.
_ERRORS, _LEAST_ERROR, _LEAST_TTFT_ERROR = 2.0, 0.06, 0.1
_SEARCH_LUCK = 0.08  # by which two searches of one server differ, if their arrivals are random
_KV_DOUBT = 1.03  # the factor by which a profile may miss the size of the KV cache
_WELL_BEYOND = 1.25  # times what the profile covered; a load beyond that has its error counted twice
_EXTENTS = {"sequences": "sequences at once", "kv_tokens": "tokens at once", "request_tokens": "tokens in a request"}


class Simulated(NamedTuple):
    """A predicted run, with its step and what it asked of the engine."""

    step: Step
    run: Run
    extent: Extent


class Predicted(NamedTuple):
    """All that a load test is predicted to give."""

    runs: list[Run]
    searched: Searched | None
    prediction: Prediction
    answers: list[tuple[Search, Run | None]]  # of each search, with its run


def quiet(_: str) -> None:
    """Drop a planner's note, which tells how long a real server will take."""


def _with_run(answer: Search, done: list[Simulated]) -> tuple[Search, Run | None]:
    return answer, next((one.run for one in done if one.run.id == answer.best_run), None)


class Predictor:
    """Runs the steps of `perf`'s options on a profile."""

    def __init__(
        self, profile: ServerProfile, options: Mapping[str, Any], replicas: int, redactor: Redactor, note: Note
    ) -> None:
        self.config = build_config(options_for(profile, options, replicas), redactor, PerfSettings)
        self.profile, self._replicas, self._stand_in = profile, replicas, StandIn(profile)
        self.steps = Measurement(self.config, note, stand_in=self._stand_in).steps()
        for load in (step.load for step in self.steps):
            if (load.rate * load.seconds if load.rate else load.number or 0) > MOST_REQUESTS:
                raise EvalkitError(TOO_LARGE)
        self._prompts = {step.workload: Remembered(step.workload) for step in self.steps}
        self._sequences = Sequences()
        self.engine, measured = profile.engine, profile.measured
        if measured and measured.refused_tokens:
            most = min(measured.refused_tokens - 1, self.engine.max_model_len or math.inf)
            self.engine = msgspec.structs.replace(self.engine, max_model_len=most)
        self._error, self._ttft_errors = 0.0, dict[str, float]()
        if measured:
            self._error = max(_LEAST_ERROR, _ERRORS * max(measured.error("tpot"), measured.error("throughput")))
            median = max(_LEAST_TTFT_ERROR, _ERRORS * measured.error("ttft"), self._error)
            self._ttft_errors = {"ttft.p50": median, "ttft.p99": 2 * max(median, _ERRORS * measured.error("ttft_p90"))}

    def predict(self) -> Predicted:
        """Return the runs that the options lead to, their search's answer, and the ranges of both."""
        settings, searchers = self.config.settings, list[Searcher]()

        def make_searcher(pattern: Step) -> Searcher:
            searchers.append(Searcher(settings, pattern, quiet))
            return searchers[-1]

        plan = partial(search, make_searcher=make_searcher) if settings.search else choose_planner
        done, searched = self.follow(plan(settings, self.steps, quiet), self.engine, explains=True)
        answers = [] if searched is None else searched if isinstance(searched, list) else [searched]
        shown = [one for one in done if not answers or any(one.run.id == answer.best_run for answer in answers)]
        ranged = [self._ranged(one) for one in shown]
        beyond = {one.run.id for one, ranges in zip(shown, ranged, strict=True) if ranges.beyond}
        prediction = Prediction(
            profile=self.profile.name,
            model=self.profile.measured.model if self.profile.measured else None,
            replicas=self._replicas,
            error=self._error or None,
            runs=ranged,
            capacities=[
                self._capacity(searcher.probes, answer, answer.best_run in beyond)
                for searcher, answer in zip(searchers, answers, strict=True)
            ],
            assumptions=list(self._stand_in.assumptions),
        )
        return Predicted([one.run for one in done], searched, prediction, [_with_run(one, done) for one in answers])

    def follow(self, planner: Planner[T], engine: Profile, *, explains: bool = False) -> tuple[list[Simulated], T]:
        """Run a planner's steps on an engine, and return them with its conclusion."""
        done: list[Simulated] = []
        try:
            step = next(planner)
            while True:
                done.append(self._simulate(step, engine, len(done) + 1, explains))
                step = planner.send(done[-1].run)
        except StopIteration as end:
            return done, end.value

    def search_again(self, pattern: Step, engine: Profile, start: float | None = None) -> tuple[Search, Run | None]:
        """Return the answer of one search on an engine, with its run."""
        done, answer = self.follow(Searcher(self.config.settings, pattern, quiet, start).plan(), engine)
        return _with_run(answer, done)

    def _simulate(self, step: Step, engine: Profile, run_id: int, explains: bool = False) -> Simulated:
        config, measured = self.config, self.profile.measured
        prompts = self._prompts.get(step.workload, step.workload)  # a search of a trace's speed makes its own
        simulated = SimulatedRun(replace(step, workload=prompts), engine, self._sequences)
        row = describe_run(step, config.settings, config.redacted, config.redactor)
        row.id, row.kind, row.status, row.stop_reason = run_id, PREDICTION, "complete", simulated.stop_reason
        row.url, row.machine = None, None
        row.scheduled = None if simulated.stop_reason else simulated.schedule.scheduled()
        row.config = (row.config or {}) | {"replicas": self._replicas}
        row.versions = measured.versions if measured else None
        run = summarize(row, rows := as_rows(simulated.rows))
        if explains and run.slo and run.slo.missed:  # that takes as long as all the rest
            run = msgspec.structs.replace(run, explanation=explain(Subject(run, rows, row.config, ())))
        return Simulated(step, run, simulated.extent)

    def _beyond(self, extent: Extent) -> Iterator[str]:
        """Yield in words each way in which a run asked more of the engine than the profile did."""
        if not (measured := self.profile.measured):
            return
        for name, noun in _EXTENTS.items():
            reached, covered = getattr(extent, name), getattr(measured.covered, name)
            if name == "request_tokens" and measured.refused_tokens and reached > covered:
                yield f"{reached:,} {noun} (the server took {covered:,}, but refused {measured.refused_tokens:,})"
            elif reached > _WELL_BEYOND * covered:
                yield f"{reached:,} {noun} (the profile had {covered:,})"

    def _ranged(self, simulated: Simulated) -> PredictedRun:
        """Return a run's ranges, from the same step on a slower and a faster engine.

        Near saturation that magnifies the error, as a real difference in speed would.
        """
        run, beyond = simulated.run, list(self._beyond(simulated.extent))
        widening, values = 2 if beyond else 1, ranged_values(run)
        factor = 1 + widening * self._error
        step = replace(simulated.step, stop_rules=())
        engines = [self._varied(each, simulated.extent) for each in (factor, 1 / factor)] if self._error else []
        others = [ranged_values(self._simulate(step, engine, run.id).run) for engine in engines]
        metrics = {}
        for name, value in values.items():
            error = self._ttft_errors.get(name, self._error)
            ends = [value * (1 + widening * error), value / (1 + widening * error)]
            ends += [other[name] for other in others if name in other]
            metrics[name] = Interval(value, min(ends), max(ends))
        may_not_recover = "recovery" in values and any("recovery" not in other for other in others)
        return PredictedRun(run.step, run.repeat, metrics, beyond, may_not_recover)

    def _varied(self, factor: float, extent: Extent) -> Profile:
        """Return the engine with its times multiplied by a factor. Its KV cache, an estimate, errs that way too."""
        engine = self.engine.slower(factor)
        if not engine.kv_tokens:
            return engine
        kv_tokens = round(engine.kv_tokens / _KV_DOUBT if factor > 1 else engine.kv_tokens * _KV_DOUBT)
        return msgspec.structs.replace(engine, kv_tokens=max(kv_tokens, extent.request_tokens))

    def _capacity(self, probes: SearchProbes, answer: Search, is_beyond: bool) -> PredictedCapacity:
        """Return a search's answer, between those of a slower and a faster server."""
        low = high = best = answer.best or 0
        if self._error and probes.tried:
            factor = 1 + (2 if is_beyond else 1) * self._error
            luck = 1 + _SEARCH_LUCK * probes.has_random_arrivals
            waits = max(1.0, (1 + self._ttft_errors["ttft.p99"] / 2) / factor)
            low = min(capacity_if_slower(probes, best, factor, waits), best) / luck
            high = capacity_if_slower(probes, best, 1 / factor, 1 / waits)
            if high == math.inf and probes.failed:  # no probe shows where a faster server would stop
                faster = self.engine.slower(1 / (factor * waits))
                high = self.search_again(probes.pattern, faster, max(probes.tried))[0].best or 0
            high = min(max(high, best) * luck, probes.settings.max_level)
        interval = Interval(best, low, high) if probes.by_rate else Interval(best, math.floor(low), math.ceil(high))
        return PredictedCapacity(**lengths_of(probes.pattern), best=interval)
