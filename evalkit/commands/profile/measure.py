"""Runs a profile's loads on a server, fits the engine model to them, tests it on others, and stores it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from evalkit_server.engine_model import Profile

from ...analysis.run import Run
from ...config.build import Config
from ...config.settings import PerfSettings
from ...prediction.server_profile import HeldOut, Provenance, ServerProfile
from ...prediction.workloads import require_text_generation
from ...report.cells import about
from ...results.runs import Runs
from ...results.summaries import data_of
from ...run.invocation import conclude
from ...run.measurement import Measurement
from ...run.step import Step
from ...run.workers import most_concurrency
from ..base import Call
from .chunk_times import ChunkTimes
from .plan import Budget, Obstacle, Profiler
from .result import Planned, Profiled

if TYPE_CHECKING:
    from . import BudgetSettings


_LONG = 2.5  # times a stream's usual gap
_WATCHED, _LEAST_SEEN = 40, 10  # streams whose long gaps are looked at; and the others beside those, in all


def run_profile(call: Call, config: Config[PerfSettings], allowed: "BudgetSettings") -> Runs:
    """Profile the server of a config, and return the result."""
    note, measurement = call.terminal.note, Measurement(config, call.terminal.note)
    require_text_generation(measurement.target)
    concurrency = int(min(allowed.max_parallel, most_concurrency(config.settings, measurement.loads[0])))
    budget = Budget(allowed.max_duration, allowed.max_total_tokens, concurrency)
    if config.settings.dry_run:
        return Planned(budget)
    with call.measuring(config, allowed.changed(), measurement.loads[0]) as runner, measurement.target.running(note):
        (pattern,) = measurement.steps()
        profiler = Profiler(pattern, budget, lambda run: data_of(runner.store, run.id).rows)
        note(f"Profiling takes up to about {about(budget.seconds)}, and loads the server to its limits.")
        profile = obstacle = None
        try:
            if runner.follow(profiler.plan()):
                profile = fitted_profile(profiler, pattern, runner.runs)
        except Obstacle as error:
            obstacle = str(error)
        findings = {"profile": profile and profile.to_dict(), "obstacle": obstacle}
        return conclude(runner, Profiled(runner.runs, profile, obstacle), findings=findings)


def fitted_profile(profiler: Profiler, pattern: Step, runs: Sequence[Run]) -> ServerProfile:
    """Return the profile that a finished plan's runs give."""
    evidence, run, counter = profiler.evidence, runs[0], pattern.workload.counter
    engine, has_filled_a_chunk = evidence.fitted()
    reached = evidence.limits._asdict() | {"prefill_chunk": has_filled_a_chunk}
    measured = Provenance(
        model=run.model or "",
        url=run.url or "",
        api=run.api or "",
        is_chat=counter.chat,
        started_at=run.started_at,
        covered=evidence.covered,
        held_out=[_held_out(streams, rate, engine) for streams, rate in profiler.held_out],
        unreached=[name for name in ("prefill_chunk", "max_sequences", "kv_tokens") if not reached[name]],
        least_chunk=max(1, int(evidence.least_chunk)),
        unseparated=evidence.observations(engine).unseparated(),
        tokenizer=counter.tokenizer.name if counter.tokenizer else None,
        template_tokens=counter.overhead,
        refused_tokens=profiler.refused_tokens,
        out_of_step=_out_of_step([*evidence.mixed, *(one for one, _ in profiler.held_out)]),
        stops_early=any(run.warns("short_output") for run in runs),
        speculates=any(run.speculation for run in runs),
        versions=run.versions,
    )
    return ServerProfile(run.name or str(run.id), engine, measured)


def _held_out(measured: ChunkTimes, rate: float | None, engine: Profile) -> HeldOut:
    """Return how well an engine predicts one load."""
    predicted = measured.replayed(engine)
    # In order of length, since which request meets which prompt is a matter of chance.
    ratios = np.log(np.sort(predicted.tpots) / np.sort(measured.tpots))
    return HeldOut(
        concurrency=measured.concurrency,
        rate=rate,
        requests=len(measured),
        prompt_tokens=float(measured.prompt.mean()),
        output_tokens=float(measured.output.mean()),
        measured=measured.metrics(),
        predicted=predicted.metrics(),
        scatter=float(np.abs(ratios - ratios.mean()).mean()),
    )


def _out_of_step(loads: Sequence[ChunkTimes]) -> float | None:
    """Return the fraction of other streams that went on while one waited for a prompt, or None if few did wait.

    A long step holds up every stream of its engine, so those that go on are another engine's. Only younger ones count,
    since older ones also go on while a stream is preempted.
    """
    went_on = beside = 0
    for streams in loads:
        for times in streams.times[:: 1 + len(streams) // _WATCHED]:
            if len(gaps := np.diff(times)) < 2:
                continue
            usual = float(np.median(gaps))
            long = np.flatnonzero(gaps > _LONG * usual)
            begins, ends = times[long] + usual / 4, times[long + 1] - usual / 4
            for index in np.flatnonzero((times[0] < streams.first) & (streams.first < times[-1])).tolist():
                other = streams.times[index]
                spans = (other[0] < begins) & (other[-1] > ends)
                chunks = np.searchsorted(other, ends) - np.searchsorted(other, begins)
                went_on, beside = went_on + int((spans & (chunks >= 2)).sum()), beside + int(spans.sum())
    return went_on / beside if beside >= _LEAST_SEEN else None
