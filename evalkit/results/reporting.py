"""From the runs that a report's words name to its page."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ..analysis.comparison.shifts import History
from ..config.gate import Criteria
from ..config.sizing import assumed_by
from ..errors import EvalkitError
from ..report import page
from ..report.group import Group
from .comparing import compare_selected, history_of
from .selection import Selection


def _sides(chosen: Selection) -> list[Selection]:
    """The two sides of an `ab`, whose runs would otherwise pass for one server's."""
    if not (sides := chosen.ab_sides):
        return [chosen]
    return [
        replace(chosen, rows=rows, word=str(rows[0].id), label=f"side {name.upper()}") for name, rows in sides.items()
    ]


def _history(chosen: Selection) -> History | None:
    """The history of the commands that share its name, if there are others."""
    name = chosen.rows[0].name
    if not name or chosen.findings or not chosen.store.has_name(name):
        return None
    rows = chosen.store.runs(name, every=True)
    if len({run.invocation_id for run in rows}) > 1:
        with suppress(EvalkitError):  # they may have nothing in common
            return history_of(Selection(chosen.store, rows, name, name), Criteria())
    return None


def group_of(chosen: Selection, given: Mapping[str, Any], history: History | None = None) -> Group:
    runs, findings = chosen.runs(given), chosen.findings
    return Group(
        chosen.label,
        chosen.data,
        gpus=assumed_by(chosen.rows[-1].config or {}, given).gpus or 1,
        search=runs.search,
        under_load=runs.under_load,
        sizing=runs.sizing,
        tune=runs.tune,
        fidelity=chosen.fidelity,
        checks=findings.get("checks", []),
        history=history,
    )


def report_of(selections: Sequence[Selection], given: Mapping[str, Any], note: Callable[[str], None]) -> str:
    """`given` are sizing options. Exactly two sets of runs are a baseline and a candidate."""
    selections = [side for chosen in selections for side in _sides(chosen)]
    sizes = {assumed_by(chosen.rows[-1].config or {}, {}).gpus for chosen in selections}
    if given.get("gpus") and len(sizes) > 1:
        note("--gpus now holds for all of them, though they were run with different numbers of GPUs.")
    last_of_its_name = {chosen.rows[0].name: chosen for chosen in selections}
    groups = [
        group_of(chosen, given, _history(chosen) if last_of_its_name[chosen.rows[0].name] is chosen else None)
        for chosen in selections
    ]
    loads = [chosen for chosen, group in zip(selections, groups, strict=True) if group.is_one_server]
    if len(loads) == 2:
        title = f"{loads[1].label} against {loads[0].label}"
        try:
            comparison = compare_selected(loads[0], loads[1], Criteria())
        except EvalkitError as error:
            note(f"No comparison of {title}. {error}")
        else:
            return page.render(groups, (title, comparison))
    return page.render(groups)
