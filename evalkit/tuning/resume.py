"""`tune --resume`: finds the stored tuning to continue, and the settings that need not be tried again."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from ..analysis.ranking import DROPPED, FAILED, NOT_RUN, Entry, Ranking, goodput_to_beat
from ..config.results import local_database
from ..config.roles import named
from ..errors import EvalkitError
from ..store.queries import require_over
from ..store.rows import FIDELITY, InvocationRow, same_setting
from ..store.store import Store
from . import grid
from .plan import ANY_PORT, Plan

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
