"""`tune`, from its plan to its ranking."""

import shlex
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec

from ...analysis.ranking import (
    DROPPED,
    FAILED,
    NOT_RUN,
    Entry,
    Ranking,
    close_leaders,
    goodput_to_beat,
    rank,
    without_loops,
)
from ...analysis.run import Run
from ...config.build import Config
from ...config.results import local_database
from ...config.roles import named
from ...config.settings import PerfSettings
from ...errors import EvalkitError
from ...report import junit
from ...report.ranking import outcome
from ...report.terminal import Terminal, wrap
from ...results.runs import Runs
from ...results.summaries import summaries_of
from ...results.tuned import tuned
from ...run.dry_run import preview
from ...run.invocation import invocation
from ...run.measurement import Measurement
from ...run.runner import Runner
from ...store.queries import require_over
from ...store.rows import FIDELITY, InvocationRow, same_setting
from ...store.store import Store
from ..eval.measure import check_samples
from . import grid
from .plan import ANY_PORT, Plan
from .rematch import rematch
from .trial import Trial


def run_tune(plan: Plan, terminal: Terminal, resume: str | None = None) -> Runs:
    earlier = find_earlier(plan, resume) if resume else None
    if earlier and earlier.name:
        plan = replace(plan, options={**plan.options, "name": earlier.name})
    first = plan.perf(plan.settings[0], ANY_PORT)
    settings, measurement = first.settings, Measurement(first, terminal.note)
    terminal.quiet = settings.quiet
    if settings.dataset_path:  # a bad file must not fail each setting in turn
        Measurement(replace(first, settings=replace(settings, dry_run=True)), lambda _: None).steps()
    if plan.gates.eval:
        check_samples(plan.evaluation(plan.settings[0], ANY_PORT), terminal.note)
    entries = _untried_entries(plan) | (earlier.entries if earlier else {})
    if settings.dry_run:
        return _dry_run(plan, first, measurement, entries)
    whole = replace(first, redacted=plan.stored())
    with invocation(whole, terminal, measurement.loads[0], earlier and earlier.invocation_id) as runner:
        runner.runs = summaries_of(runner.store, runner.store.runs_of(runner.invocation_id))
        runner.trackers.start(settings.name or f"tune_{time.strftime('%Y%m%d_%H%M%S')}", whole.redacted)
        with suppress(KeyboardInterrupt):
            _try_each(plan, runner, entries, settings.port)
            _measure_leaders_again(plan, runner, entries, settings.port)
        runs = tuned(runner.store, runner.runs, _ranked(entries), {})
        runner.trackers.finish(runs)
        runs.interrupted = runner.signals.received
    if settings.junit and runs.tune:
        junit.write(settings.junit, "evalkit tune", list(junit.of_tuning(runs.tune)), plan.redactor)
    return runs


def _untried_entries(plan: Plan) -> dict[str, Entry]:
    shown = [plan.redactor.values(values) for values in plan.settings]
    return {grid.name_of(own): Entry(name=grid.name_of(own), setting=own, status=NOT_RUN) for own in shown}


def _ranked(entries: dict[str, Entry]) -> Ranking:
    left = sum(own.status == NOT_RUN for own in entries.values())
    doubt = (
        f"{left} of the {len(entries)} settings have not been tried yet. Use --resume to try them." if left else None
    )
    if not left and _await_rematch(entries):
        doubt = "the leaders are close, and have not been measured again yet. Use --resume to do that."
    return rank(list(entries.values()), doubt)


def _await_rematch(entries: dict[str, Entry]) -> list[Entry]:
    return [] if any(own.rematch for own in entries.values()) else close_leaders(entries.values())


def _save_ranking(runner: Runner, entries: dict[str, Entry]) -> None:
    runner.signals.defer = True
    runner.store.set_findings(runner.invocation_id, {"tune": _ranked(entries).to_dict()}, runner.config.redacted)


def _try_each(plan: Plan, runner: Runner, entries: dict[str, Entry], port: int | None) -> None:
    _save_ranking(runner, entries)
    for place, (values, name) in enumerate(zip(plan.settings, list(entries), strict=True), 1):
        if entries[name].status != NOT_RUN or runner.signals.received:
            continue
        runner.terminal.status(f"Setting {place} of {len(entries)}: {name}")
        reference = _reference_run(next(iter(entries.values())), runner.runs)
        entries[name] = Trial(plan, values, runner, port, reference, goodput_to_beat(entries.values())).run()
        checked = without_loops(list(entries.values()), dict.fromkeys(entries, runner.runs))
        entries |= {one.name: one for one in checked}
        entries |= {other: msgspec.structs.replace(own, rematch=[]) for other, own in entries.items()}  # it may lead
        _save_ranking(runner, entries)
        runner.terminal.status(wrap(f"{name}: {outcome(entries[name])}", "  ", "") + "\n")


def _measure_leaders_again(plan: Plan, runner: Runner, entries: dict[str, Entry], port: int | None) -> None:
    values = dict(zip(entries, plan.settings, strict=True))

    def visit(own: Entry, concurrencies: Sequence[int]) -> list[Run] | Entry:
        runner.terminal.status(f"The leaders are close, so they are measured again in turn: {own.name}")
        return Trial(plan, values[own.name], runner, port, None, 0.0).run_at(concurrencies)

    while not runner.signals.received and (leaders := _await_rematch(entries)):
        entries |= {own.name: own for own in rematch(leaders, runner.runs, visit)}
        _save_ranking(runner, entries)


def _reference_run(first: Entry, runs: Sequence[Run]) -> int | None:
    """The run with the first setting's greedy replies, if its fidelity could be measured."""
    if first.kl is None:
        return None
    recorded = [run for run in runs if run.kind == FIDELITY and run.id in first.runs]
    return min(recorded, key=lambda run: run.step).id if recorded else None


def _dry_run(plan: Plan, first: Config[PerfSettings], measurement: Measurement, entries: dict[str, Entry]) -> Runs:
    settings = first.settings
    planned = preview(measurement.steps(), settings.repeat, plan.redactor, bool(settings.search or settings.sweep))
    planned["settings"] = [
        {
            "setting": own.setting,
            "command": shlex.join(plan.shown_command(plan.command(values, settings.port or ANY_PORT))),
        }
        for values, own in zip(plan.settings, entries.values(), strict=True)
        if own.status == NOT_RUN
    ]
    planned["gates"] = {"max_kl": plan.gates.max_kl, "min_score": plan.gates.min_score}
    return Runs(plan=planned)


_MUST_NOT_CHANGE = ("url", "model", "gpus")  # an eval may change these on resuming, but a ranking rests on them


class Earlier(NamedTuple):
    invocation_id: int
    name: str | None
    entries: dict[str, Entry]  # by name


def _first_values(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: values[0] for name, values in options["grid"].items()}


def _require_same(before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    free = named("resumable").difference(_MUST_NOT_CHANGE) | {"grid", "name"}
    differing = sorted(name for name in {*before, *now} - free if not same_setting(before.get(name), now.get(name)))
    if "max_kl" in now and _first_values(before) != _first_values(now):
        differing.append("first setting")
    if differing:
        raise EvalkitError(f"The tuning's {differing[0]} has changed. Change it back, or leave out --resume.")


def _was_measured(entry: Entry, plan: Plan) -> bool:
    lacks_fidelity = plan.gates.max_kl is not None and entry.kl is None
    return entry.status not in (FAILED, NOT_RUN) and not lacks_fidelity


def _options_of(tuning: InvocationRow, plan: Plan) -> dict[str, Any]:
    """Return a tuning's stored options, with its command masked by today's rules."""
    options = tuning.config or {}
    return options | {"command": plan.redactor.values(plan.shown_command(options.get("command", ())))}


def find_earlier(plan: Plan, which: str) -> Earlier:
    """Find the tuning of this name, or the `latest`. The grid may have gained or lost values."""
    now, settings = plan.stored(), plan.perf(plan.settings[0], ANY_PORT).settings
    name = now.get("name") if which == "latest" else which
    with Store(local_database(settings.db)) as store:
        fitting = [one for one in store.invocations_with("tune") if name in (None, (one.config or {}).get("name"))]
        if not fitting:
            raise EvalkitError(f"There is no tuning{f' named {name}' if name else ''} to resume. Leave out --resume.")
        tuning = next((one for one in fitting if _options_of(one, plan)["command"] == now["command"]), fitting[0])
        _require_same(_options_of(tuning, plan), now)
        runs = store.runs_of(tuning.id)
    require_over(runs)
    wanted = [grid.name_of(plan.redactor.values(values)) for values in plan.settings]
    stored_ids = {run.id for run in runs}
    measured = {
        entry.name: entry
        for entry in msgspec.convert((tuning.findings or {})["tune"], Ranking).ranking
        if entry.name in wanted and stored_ids.issuperset(entry.runs) and _was_measured(entry, plan)
    }
    # One that was dropped for a leader that has since left the grid may win after all.
    leader = goodput_to_beat(measured.values())
    kept = {
        n: entry for n, entry in measured.items() if entry.status != DROPPED or (entry.goodput_per_gpu or 0) < leader
    }
    lacks_reference = any(run.kind == FIDELITY and (run.config or {}).get("store_text") == "none" for run in runs)
    if lacks_reference and len(kept) < len(wanted):
        kept.pop(wanted[0], None)  # its replies were not stored, and the others must be compared with them
    return Earlier(tuning.id, (tuning.config or {}).get("name"), kept)
