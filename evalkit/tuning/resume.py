"""`tune --resume`: finds the stored tuning to continue, and the settings that need not be tried again."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from ..analysis.ranking import DROPPED, FAILED, NOT_RUN, Entry, Ranking, goodput_to_beat
from ..config.results import local_database
from ..config.roles import named
from ..errors import EvalkitError
from ..store.liveness import require_over
from ..store.store import Store
from . import grid
from .plan import Plan

_MUST_NOT_CHANGE = ("url", "model", "gpus")  # an eval may change these on resuming, but a ranking rests on them


class Earlier(NamedTuple):
    invocation_id: int
    entries: dict[str, Entry]  # by name


def _first_values(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: values[0] for name, values in options["grid"].items()}


def _require_same(before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    free = named("resumable").difference(_MUST_NOT_CHANGE) | {"grid", "name"}
    differing = sorted(name for name in {*before, *now} - free if before.get(name) != now.get(name))
    if "max_kl" in now and _first_values(before) != _first_values(now):
        differing.append("first setting")
    if differing:
        raise EvalkitError(f"The tuning's {differing[0]} has changed. Change it back, or leave out --resume.")


def _was_measured(entry: Entry, plan: Plan) -> bool:
    lacks_fidelity = plan.gates.max_kl is not None and entry.kl is None
    return entry.status not in (FAILED, NOT_RUN) and not lacks_fidelity


def find_earlier(plan: Plan, which: str, db: str | None) -> Earlier:
    """`which` is a name, or `latest`. The grid may have gained or lost values."""
    now = plan.stored()
    name = now.get("name") if which == "latest" else which
    with Store(local_database(db)) as store:
        fitting = [own for own in store.invocations_with("tune") if name in (None, (own.config or {}).get("name"))]
        if not fitting:
            raise EvalkitError(f"There is no tuning{f' named {name}' if name else ''} to resume. Leave out --resume.")
        found = next((own for own in fitting if (own.config or {}).get("command") == now["command"]), fitting[0])
        _require_same(found.config or {}, now)
        runs = store.runs_of(found.id)
    require_over(runs)
    wanted = {grid.name_of(plan.redactor.values(values)) for values in plan.settings}
    stored_ids = {run.id for run in runs}
    kept = {
        own.name: own
        for own in msgspec.convert((found.findings or {})["tune"], Ranking).ranking
        if own.name in wanted and stored_ids.issuperset(own.runs) and _was_measured(own, plan)
    }
    # One that was dropped for a leader that has since left the grid may win after all.
    leader = goodput_to_beat(kept.values())
    return Earlier(
        found.id, {n: own for n, own in kept.items() if own.status != DROPPED or (own.goodput_per_gpu or 0) < leader}
    )
