"""`tune`, from its plan to its ranking, whether it is new or resumed."""

import shlex
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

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
from ...config.output import local_database
from ...config.stored import names_with
from ...errors import EvalkitError
from ...report.cells import about
from ...report.ranking import outcome
from ...report.terminal import wrap
from ...results.runs import Runs
from ...results.summaries import summaries_of
from ...run.dry_run import preview
from ...run.invocation import conclude
from ...run.measurement import Measurement
from ...run.runner import Runner
from ...store.queries import require_over
from ...store.rows import FIDELITY, InvocationRow, same_setting
from ...store.store import Store
from ..base import Call
from ..eval.measure import check_samples
from . import grid
from .plan import ANY_PORT, Plan
from .rematch import rematch
from .result import Tuning
from .trial import Trial

# An eval may change these on resuming, but a ranking rests on them.
_MUST_NOT_CHANGE = ("url", "model", "gpus", "min_score", "max_perplexity")


def run_tune(call: Call, plan: Plan, resume: str | None) -> Runs:
    """Try each setting that is left, measure close leaders again, and return the ranking."""
    terminal, gates = call.terminal, {"max_kl": plan.gates.max_kl, **plan.gates.eval_limits}
    earlier, measured = _find_earlier(plan, resume) if resume else (None, {})
    if earlier and (name := (earlier.config or {}).get("name")):
        plan = replace(plan, options={**plan.options, "name": name})
    first, settings, measurement = plan.first, plan.first.settings, Measurement(plan.first, terminal.note)
    if settings.dataset_path:  # a bad file must not fail each setting in turn
        Measurement(replace(first, settings=replace(settings, dry_run=True)), lambda _: None).steps()
    if plan.gates.eval:
        check_samples(plan.evaluation(plan.settings[0], ANY_PORT), terminal.note)
    entries = _untried_entries(plan) | measured
    if settings.dry_run:
        port, is_open_ended = settings.port or ANY_PORT, bool(settings.search or settings.sweep)
        left = [
            {"setting": entry.setting, "command": shlex.join(plan.shown_command(plan.command(values, port)))}
            for values, entry in zip(plan.settings, entries.values(), strict=True)
            if entry.status == NOT_RUN
        ]
        return preview(measurement.steps(), settings.repeat, plan.redactor, is_open_ended, settings=left, gates=gates)
    whole = replace(first, redacted=plan.stored())
    with call.measuring(whole, gates, measurement.loads[0], earlier_id=earlier and earlier.id) as runner:
        runner.runs = summaries_of(runner.store, runner.store.runs_of(runner.invocation_id))
        runner.trackers.start(settings.name or f"tune_{time.strftime('%Y%m%d_%H%M%S')}", whole.redacted)
        with suppress(KeyboardInterrupt):
            _measure(plan, runner, entries)
        return conclude(runner, Tuning(runner.store, runner.runs, _ranked(entries), gates, {}))


def _untried_entries(plan: Plan) -> dict[str, Entry]:
    shown = [plan.redactor.values(values) for values in plan.settings]
    return {grid.name_of(values): Entry(name=grid.name_of(values), setting=values, status=NOT_RUN) for values in shown}


def _ranked(entries: dict[str, Entry]) -> Ranking:
    doubt = None
    if left := sum(entry.status == NOT_RUN for entry in entries.values()):
        doubt = f"{left} of the {len(entries)} settings have not been tried yet. Use --resume to try them."
    elif _await_rematch(entries):
        doubt = "the leaders are close, and have not been measured again yet. Use --resume to do that."
    return rank(list(entries.values()), doubt)


def _await_rematch(entries: dict[str, Entry]) -> list[Entry]:
    return [] if any(entry.rematch for entry in entries.values()) else close_leaders(entries.values())


def _measure(plan: Plan, runner: Runner, entries: dict[str, Entry]) -> None:
    """Try each setting that is left, and then any close leaders again. `entries` is updated, and stored, as it goes."""
    values, status = dict(zip(entries, plan.settings, strict=True)), runner.terminal.status

    def save() -> None:
        runner.signals.defer = True
        findings, config = {"tune": _ranked(entries).to_dict()}, runner.config.redacted
        runner.store.update_invocation(runner.invocation_id, findings=findings, config=config, verdict=None)

    def visit(entry: Entry, concurrencies: Sequence[int]) -> list[Run] | Entry:
        status(f"The leaders are close, so they are measured again in turn: {entry.name}")
        return Trial(plan, values[entry.name], runner).run_at(concurrencies)

    save()
    began, tried = time.monotonic(), 0
    for place, name in enumerate(values, 1):
        if entries[name].status != NOT_RUN or runner.signals.received:
            continue
        left = sum(entry.status == NOT_RUN for entry in entries.values())
        ahead = f" (about {about((time.monotonic() - began) / tried * left)} left)" if tried else ""
        status(f"Setting {place} of {len(entries)}: {name}{ahead}")
        tried += 1
        entries[name] = Trial(plan, values[name], runner, list(entries.values())).run()
        checked = without_loops(list(entries.values()), dict.fromkeys(entries, runner.runs))
        # The new one may lead, so any rematch must be held again.
        entries |= {entry.name: msgspec.structs.replace(entry, rematch=[]) for entry in checked}
        save()
        status(wrap(f"{name}: {outcome(entries[name])}", "  ", "") + "\n")
    while not runner.signals.received and (leaders := _await_rematch(entries)):
        entries |= {entry.name: entry for entry in rematch(leaders, runner.runs, visit)}
        save()


def _first_values(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: values[0] for name, values in options["grid"].items()}


def _require_same(before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    free = names_with("resumable").difference(_MUST_NOT_CHANGE) | {"grid", "name"}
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


def _find_earlier(plan: Plan, which: str) -> tuple[InvocationRow, dict[str, Entry]]:
    """Return the tuning of this name, or the `latest`, with the entries that still hold. The grid may have changed."""
    now = plan.stored()
    name = now.get("name") if which == "latest" else which
    with Store(local_database(plan.first.settings.db)) as store:
        fitting = [one for one in store.invocations_with("tune") if name in (None, (one.config or {}).get("name"))]
        if not fitting:
            raise EvalkitError(f"There is no tuning{f' named {name}' if name else ''} to resume. Leave out --resume.")
        tuning = next((one for one in fitting if _options_of(one, plan)["command"] == now["command"]), fitting[0])
        _require_same(_options_of(tuning, plan), now)
        runs = store.runs_of(tuning.id)
    require_over(runs)
    wanted, stored_ids = list(_untried_entries(plan)), {run.id for run in runs}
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
    return tuning, kept
