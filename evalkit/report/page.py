"""The HTML report: one file, with no script and nothing to fetch."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from ..analysis import sweeps
from ..analysis.changes import Comparison
from ..analysis.history import History
from ..analysis.run import Run, Search, load_name
from ..analysis.run_data import RunData
from ..analysis.under_load import under_load
from . import charts, history, scores, tables
from . import comparison as compared
from .cells import number
from .terminal import harmless

_MOST_DETAILED = 12  # runs that get charts of their own


@dataclass(frozen=True)
class Group:
    """The runs that one word of the command line names."""

    label: str
    stored: Sequence[RunData]
    search: Search | None
    server: Mapping[int, charts.Series]

    @property
    def runs(self) -> list[Run]:
        return [stored.run for stored in self.stored]


def setting(group: Group) -> str:
    """What was measured, for a reader who did not run it."""
    last = group.runs[-1]
    sizes = {"in": last.prompt_tokens, "out": last.completion_tokens}
    lengths = " and ".join(f"{values.mean:,.0f} tokens {way}" for way, values in sizes.items() if values)
    parts = [str(last.url), tables.workload(*group.runs)]
    if len({run.dataset for run in group.runs}) > 1:
        return ", ".join(parts)
    if len({run.workload_hash for run in group.runs}) > 1:
        parts.append("several lengths")
    elif lengths:
        parts.append(f"{lengths} on average")
    return ", ".join(parts)


def _results_of(run: Run) -> str:
    medians = [(name, getattr(run, name.lower())) for name in ("TTFT", "TPOT", "latency")]
    times = ", ".join(f"{name} {number(values.p50, 1e3)} ms" for name, values in medians if values)
    counts = f"{run.requests.failed:,} of {run.requests.sent:,} requests failed"
    speed = f"{number(charts.work(run))} {charts.work_unit(run)}"
    return f"{speed}, with a median {times}; {counts}." if times else f"{speed}; {counts}."


def conclusions(group: Group) -> list[str]:
    runs = group.runs
    if group.search:
        answer = [run for run in runs if run.id == group.search.best_run]
        return [group.search.message, *(f"At that load: {_results_of(run)}" for run in answer)]
    best, found = max(runs, key=charts.work), []
    if effect := under_load([(stored.run, stored.scores) for stored in group.stored]):
        found += [effect.message, *scores.load_levels(effect)]
    for run in runs:
        if run.accuracy:
            words = "; ".join(filter(None, [scores.headline(run.accuracy), scores.gaps(run.accuracy)]))
            found.append(f"On {run.dataset} at {load_name(run)}: {words}.")
    if len({run.dataset for run in runs}) > 1:
        return found  # the speeds of different tasks say nothing of each other
    if len({run.step for run in runs}) == 1:
        opening = "The best run, at" if len(runs) > 1 else "At"
        found += [f"{opening} {load_name(best)}: {_results_of(best)}"]
    else:
        found += [f"Throughput is highest at {load_name(best)}: {_results_of(best)}"]
        knees = {run.step: run for run in runs if run.id in sweeps.knees(runs)}.values()
        for run in knees:
            load = load_name(run)
            found.append(
                "That is also the knee." if run.step == best.step else f"The knee is at {load}: {_results_of(run)}"
            )
    if judged := [(run, run.slo) for run in runs if run.slo]:
        missed = {run.step for run, slo in judged if not slo.passed}
        passing = dict.fromkeys(load_name(run) for run, _ in judged if run.step not in missed)
        found.append(f"The SLO {', '.join(judged[0][1].targets)} is met at {', '.join(passing) or 'no load'}.")
    return found


def _warnings(groups: Sequence[Group]) -> list[tuple[str, str]]:
    """One warning of each kind, with every run that has it."""
    found: dict[str, tuple[list[int], str]] = {}
    for group in groups:
        for run in group.runs:
            doubts = {w.code: w.message for w in run.warnings if not (group.search and w.code == "few_samples")}
            if run.status != "complete":
                doubts[run.status] = run.stop_reason or "It did not run to its end."
            for code, message in doubts.items():
                found.setdefault(code, ([], message))[0].append(run.id)
    return [
        (f"{code} (run {', '.join(map(str, ids))})", f"In run {ids[0]}: {message}" if len(ids) > 1 else message)
        for code, (ids, message) in found.items()
    ]


def _detailed(groups: Sequence[Group]) -> set[int]:
    """The runs that matter most: a search's answer and the knees, and then the latest."""
    runs = [run for group in groups for run in group.runs]
    marked = {i for g in groups for i in ([g.search.best_run] if g.search else sweeps.knees(g.runs))}
    return {run.id for run in sorted(runs, key=lambda run: (run.id in marked, run.id))[-_MOST_DETAILED:]}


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
    return jinja.get_template(name)


def render_history(found: History) -> str:
    return _template("history.html").render(history=found, words=history, charts=charts)


def render(groups: Sequence[Group], comparisons: Sequence[tuple[str, Comparison]]) -> str:
    stored = [item for group in groups for item in group.stored]
    return _template("page.html").render(
        groups=groups,
        comparisons=comparisons,
        stored=stored,
        sweeps=[(group.runs, group.search) for group in groups],
        is_sweep=any(sweeps.is_sweep(group.runs) for group in groups),
        conclusions=conclusions,
        setting=setting,
        warnings=_warnings(groups),
        detailed=_detailed(groups),
        load_name=load_name,
        charts=charts,
        tables=tables,
        scores=scores,
        compared=compared,
    )
