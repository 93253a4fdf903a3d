"""The HTML report: one file, with no script and nothing to fetch."""

import json
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from ..analysis import sweeps
from ..analysis.comparison.changes import Comparison
from ..analysis.comparison.shifts import History
from ..analysis.run import Run, load_name
from ..analysis.run_data import RunData
from . import answer, charts, contest, fidelity, history, ranking, run_tables, scores, tables
from . import comparison as compared
from .group import Group
from .overview import overview, workload
from .terminal import harmless

_MOST_DETAILED = 12  # runs that get charts of their own


def setting(group: Group) -> str:
    """What was measured, for a reader who did not run it."""
    runs = [run for run in group.runs if run.kind == "perf"] or group.runs
    sizes = {"in": runs[-1].prompt_tokens, "out": runs[-1].completion_tokens}
    lengths = " and ".join(f"{values.mean:,.0f} tokens {way}" for way, values in sizes.items() if values)
    parts = [f"{len(group.tune.ranking)} settings" if group.tune else str(runs[-1].url), workload(*runs)]
    if len({run.dataset for run in runs}) > 1:
        return ", ".join(parts)
    if len({(run.input_tokens, run.output_tokens) for run in runs}) > 1:
        parts.append("several lengths")
    elif lengths:
        parts.append(f"{lengths} on average")
    return ", ".join(parts)


def _warnings(runs: Iterable[Run]) -> list[tuple[str, str]]:
    """One warning of each kind, with every run that has it."""
    found: dict[str, tuple[list[int], str]] = {}
    for run in runs:
        doubts = {warning.code: warning.message for warning in run.warnings}
        if run.status != "complete":
            doubts[run.status] = run.stop_reason or "It did not run to its end."
        for code, message in doubts.items():
            found.setdefault(code, ([], message))[0].append(run.id)
    return [
        (f"{code} (run {', '.join(map(str, ids))})", f"In run {ids[0]}: {message}" if len(ids) > 1 else message)
        for code, (ids, message) in found.items()
    ]


def _doubtful(group: Group) -> list[Run]:
    """The runs whose warnings bear on the answer. The client may have set a search's limit in any probe."""
    deciding = {stored.run.id for stored in group.deciding}
    if group.tune:
        return [run for run in group.runs if run.id in deciding]
    return [run for run in group.runs if run.id in deciding or run.status != "complete" or run.warns("client_bound")]


def _detailed(groups: Sequence[Group]) -> list[RunData]:
    """The runs that matter most: answers and knees, and then the latest. A tuning's are each setting's best."""
    found = []
    for group in groups:
        best = {entry.run for entry in group.tune.ranking} if group.tune else None
        own = [stored for stored in group.stored if group.is_load and (best is None or stored.run.id in best)]
        marked = group.marked
        found += [(stored.run.id in marked, stored.run.id, stored) for stored in own]
    return [stored for *_, stored in sorted(found, key=lambda item: item[:2])[-_MOST_DETAILED:]]


def _template(name: str) -> jinja2.Template:
    jinja = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: harmless(value) if type(value) is str else value,
    )
    filters: dict[str, Any] = {
        "svg": lambda figure: Markup(charts.as_svg(figure)),
        "shown": lambda value: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False),
        "date": lambda moment: f"{datetime.fromtimestamp(moment, UTC):%Y-%m-%d %H:%M} UTC",
    }
    jinja.filters.update(filters)
    modules = {"answer": answer, "charts": charts, "compared": compared, "fidelity": fidelity, "history": history}
    jinja.globals.update(modules, ranking=ranking, scores=scores, tables=tables, run_tables=run_tables)
    jinja.globals.update(load_name=load_name, overview=overview)
    return jinja.get_template(name)


def render_history(found: History) -> str:
    return _template("history.html").render(found=found)


def render(groups: Sequence[Group], comparison: tuple[str, Comparison] | None = None) -> str:
    """`comparison` is of a baseline and a candidate, with its title."""
    loads = [group for group in groups if group.is_one_server]
    rankings = [(group.tune, contest.curves_of(group)) for group in groups if group.tune]
    if len(loads) > 1:
        rankings.append(contest.of_groups(loads))
    if comparison:
        lead, answered = answer.of_comparison(*comparison), []
    elif len(loads) > 1:
        lead, answered = answer.of_ranking(rankings[-1][0], loads), loads
    else:
        answered = [next((group for group in groups if group.is_load), groups[0])]
        lead = answer.of_group(answered[0])
    detailed, winner = _detailed(groups), rankings[-1][0].winner if rankings else None
    return _template("page.html").render(
        groups=groups,
        loads=loads,
        stored=[stored for group in groups for stored in group.stored],
        lead=lead,
        conclusions=[(group, list(_conclusions(group, answered, winner.name if winner else None))) for group in groups],
        comparison=comparison,
        rankings=rankings,
        curves=[charts.Curve(group.label, group.runs, group.search) for group in loads],
        is_sweep=any(sweeps.is_sweep(group.runs) for group in loads),
        setting=setting,
        warnings=_warnings(run for group in groups for run in _doubtful(group)),
        detailed=detailed,
        timed=_timed(loads),
        title=_title(groups),
    )


def _conclusions(group: Group, answered: Sequence[Group], winner: str | None) -> Iterable[str]:
    """In a ranking, a set's row stands for its answer and its details."""
    is_answered = any(group is own for own in answered)
    if not is_answered:
        yield answer.of_group(group).sentence
    if len(answered) < 2 or not is_answered:
        yield from answer.conclusions(group)
    elif group.sizing and group.label == winner:
        yield f"The GPUs and costs above are its own. {ranking.assumptions(group.sizing)}"
    yield from answer.spikes_of(group)


def _timed(loads: Sequence[Group]) -> RunData | None:
    """The run whose chart over time is not folded away: a lone one, or the first with a spike."""
    if len(loads) == 1 and len(loads[0].stored) == 1 and not loads[0].stored[0].scores:
        return loads[0].stored[0]
    return next((stored for group in loads for stored in group.deciding if stored.spikes), None)


def _title(groups: Sequence[Group]) -> str:
    if groups[0].tune:
        return f"Tuning {groups[0].runs[0].name or ''}".strip()
    models = ", ".join(dict.fromkeys(str(run.model) for group in groups for run in group.runs))
    name = groups[0].runs[0].name
    return f"{name}: {models}" if name and len(groups) == 1 else models
