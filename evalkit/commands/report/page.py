"""What a report shows: the result that answers its question, and then the other results and each run."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, NamedTuple

import msgspec

from ...analysis.capacity import capacity, first_to_miss, has_one_workload
from ...analysis.comparison import Comparison, Criteria
from ...analysis.comparison.shifts import History
from ...analysis.load_names import load_name
from ...analysis.ranking import Ranking, entry, judge_ranking, rank, without_loops
from ...analysis.run import Run
from ...analysis.run_data import RunData
from ...analysis.verdict import Verdict
from ...config.output import ScoreGateSettings, assumed_by, criteria_of
from ...errors import EvalkitError
from ...plugin.options import flag_of
from ...report import spikes
from ...report.cells import clip, plural, tags_text
from ...report.explanation import explanation_sections
from ...report.overview import load_or_purpose, workload
from ...report.page import as_page
from ...report.presentation import Block, Chart, Curve, Facts, Presentation, Prose, Section
from ...report.ranking import ranking_numbers, ranking_sections, sizing_section
from ...report.tables import classes_table, failures_and_warnings, run_sections
from ...results.comparing import compare_selected, history_of
from ...results.runs import Runs
from ...results.selection import Selection
from ...store.rows import FIDELITY, SCORING
from ..base import Call, result_of
from ..compare.result import ComparisonResult
from ..history.result import findings, history_sections
from ..perf.result import LoadResult, load_charts

_MOST_DETAILED = 12  # runs that get charts of their own
_NOT_RANKED = "A table of capacities is shown by itself, and not ranked or compared. `evalkit compare` compares two."


class Part(NamedTuple):
    """The runs that one word of the command line names, with their command's result."""

    selection: Selection
    result: Runs
    shown: Presentation

    @classmethod
    def of(cls, selection: Selection) -> "Part":
        """Return the part for a selection."""
        result = result_of(selection)
        return cls(selection, result, result.presentation())

    @property
    def loads(self) -> list[RunData]:
        """Its runs that say something of speed, as those of `fidelity` and `check` do not."""
        return [data for data in self.selection.data if data.run.kind not in (FIDELITY, SCORING, "check")]

    @property
    def is_one_server(self) -> bool:
        """Whether it can be compared with another part, or ranked. A table of capacities has no one goodput."""
        is_one = not (self.selection.mixes_servers or self.result.searches)
        return isinstance(self.result, LoadResult) and bool(self.loads) and is_one

    @property
    def labelled_verdict(self) -> Verdict:
        """Its verdict, with its label before the message, for a page that has other parts too."""
        message = f"{self.selection.label}: {self.shown.verdict.message or self.shown.summary}"
        return msgspec.structs.replace(self.shown.verdict, message=message)

    @property
    def deciding(self) -> list[RunData]:
        """The runs that its answer rests on."""
        return [data for data in self.loads if data.run.id in self.shown.deciding_runs]


def report_of(selections: Sequence[Selection], call: Call) -> str:
    """Return the page for some selections. Exactly two servers are a baseline and a candidate."""
    parts, note = [Part.of(selection) for selection in selections], call.terminal.message
    for doubt in filter(None, (selection.superseded() for selection in selections)):
        note(doubt)
    if "gpus" in call.values and len({(selection.rows[-1].config or {}).get("gpus") for selection in selections}) > 1:
        note("--gpus now holds for all of them, though they were run with different numbers of GPUs.")
    servers = [part for part in parts if part.is_one_server]
    if len(servers) != 2 and (given := call.values.keys() & ScoreGateSettings.declared().keys()):
        raise EvalkitError(
            f"{flag_of(min(given))} is for a report of two sets of runs. Any other has its own criteria."
        )
    remarks = [_NOT_RANKED] if len(parts) > 1 and any(part.result.searches for part in parts) else []
    for remark in remarks:
        note(remark)
    first = min(parts, key=lambda part: (not part.result.problems, not part.loads))  # one that failed, if any did
    if leader := None if len(servers) > 1 else first:
        lead = leader.shown._replace(verdict=leader.labelled_verdict) if len(parts) > 1 else leader.shown
    else:
        lead = of_servers(servers, criteria_of(call.values), note)
        has_an_answer = isinstance(lead.verdict, Comparison) or lead.verdict.verdict == "pass"
        if first.result.problems and not has_an_answer:
            remarks.append(lead.verdict.message)
            lead = lead._replace(verdict=first.labelled_verdict)
    warnings, charts = [] if leader else list(lead.warnings), _Charts(parts, leader)
    sections, details = [*lead.sections, *charts.in_the_open()], charts.distributions()
    last_of_its_name = {part.result[0].name: part for part in parts}
    for part in parts:
        label, shown = part.selection.label, part.shown
        history = _history(part.selection) if last_of_its_name[part.result[0].name] is part else None
        sentences = [] if part is leader else [shown.verdict.message or shown.summary]
        sentences += findings(history) if history and any(series.changes for series in history.series) else []
        for data in part.deciding:
            where = f"Run {data.run.id}, {load_name(data.run)}. " if len(part.result) > 1 else ""
            described = spikes.sentences(data.explained_spikes, data.windows.origin) if data.windows else []
            sentences += [where + sentence for sentence in described]
        whose = f"{label}: " if len(parts) > 1 else ""
        remarks += [whose + sentence for sentence in sentences]
        warnings += [whose + warning for warning in shown.warnings]
        if part is not leader:
            is_aside = part.is_one_server and not leader  # the charts of several servers are drawn together
            kept = [s for s in shown.sections if not (is_aside and any(isinstance(b, Chart) for b in s.blocks))]
            (details if is_aside else sections).append(Section(label, kept, is_aside))
        for run in (data.run for data in part.deciding[-1:] if data.run.by_class):
            sections.append(Section(f"Classes of {label}, at {load_name(run)}", [classes_table(run)]))
        if history:
            details.append(Section(f"History of {history.name}", history_sections(history), is_aside=True))
        runs = [charts.run_details(data) for data in part.selection.data]
        details += runs if len(runs) == 1 else [Section(f"The {len(runs)} runs of {label}", runs, is_aside=True)]
    whole = lead._replace(sections=[*sections, Section("Details", details)], warnings=warnings)
    return as_page(_title(parts), _subtitles(parts), whole, remarks)


def of_servers(servers: Sequence[Part], criteria: Criteria, note: Callable[[str], None]) -> Presentation:
    """Return the comparison of two servers; or the ranking of more, or of two that cannot be compared."""
    ranking, curves = ranked(servers)
    sections = [*ranking_sections(ranking, curves), *load_charts(curves)]
    if len(servers) == 2:
        try:
            comparison = compare_selected(servers[0].selection, servers[1].selection, criteria)
        except EvalkitError as error:
            note(f"No comparison of {servers[1].selection.label} against {servers[0].selection.label}. {error}")
        else:
            shown = ComparisonResult((), comparison).presentation()
            return shown._replace(sections=[*shown.sections, Section("By goodput", sections)])
    results = {part.selection.label: part.result for part in servers}
    winner = results[ranking.winner.name] if ranking.winner else Runs()
    numbers = ranking_numbers(ranking, winner.sizing, any(run.slo for run in winner))
    verdict = judge_ranking(ranking, f"{len(servers)} sets of runs", {})
    return Presentation(verdict, [*sections, sizing_section(winner.sizing)], numbers=numbers)


def ranked(servers: Sequence[Part]) -> tuple[Ranking, list[Curve]]:
    """Return several servers' ranking by their goodput for each GPU, and the curves of its chart."""
    if any(part.result.searches for part in servers):
        raise EvalkitError(_NOT_RANKED)
    results, entries = {part.selection.label: part.result for part in servers}, []
    for selection, result, _ in servers:
        best, gpus = capacity(result, result.search, fastest=True), assumed_by(selection.options).gpus or 1
        placed = entry(selection.label, best, result, selection.data, gpus)
        entries.append(msgspec.structs.replace(placed, runs=selection.ids))
    ranking, curves = rank(without_loops(entries, results), _why_unlike(list(results.values()))), []
    for one in ranking.ranking:
        result, answer = results[one.name], one.run if one is ranking.winner else None
        curves.append(Curve(one.name, result, result.search, one.gpus, answer=answer))
    return ranking, curves


def _why_unlike(results: Sequence[Runs]) -> str | None:
    runs = [run for result in results for run in result]
    if not all(has_one_workload(result) and result[0].workload_hash == runs[0].workload_hash for result in results):
        return "their workloads differ, in their prompts, their lengths or the way that requests arrive."
    if len({(*sorted(run.slo.targets), run.slo.required) if run.slo else () for run in runs}) > 1:
        return "their SLOs differ."
    if any(run.accuracy for run in runs):
        return "the ranking is by speed alone. `evalkit compare` compares scores."
    return None


def _history(selection: Selection) -> History | None:
    """Return the history of the commands that share a selection's name, if there are others."""
    name = selection.rows[0].name
    if not name or selection.invocation.command in ("tune", "fidelity", "check") or not selection.store.has_name(name):
        return None
    rows = selection.store.runs(name, every=True)
    if len({run.invocation_id for run in rows}) > 1:
        with suppress(EvalkitError):  # they may have nothing in common
            return history_of(Selection(selection.store, rows, name, name), Criteria())
    return None


class _Charts:
    """Which runs of a report get charts, and which of those are not folded away."""

    def __init__(self, parts: Sequence[Part], leader: Part | None) -> None:
        runs = [(data.run.id in part.shown.marked_runs, data.run.id, data) for part in parts for data in part.loads]
        # Answers and knees get charts first, and then the latest runs.
        self._detailed = [data for *_, data in sorted(runs, key=lambda item: item[:2])[-_MOST_DETAILED:]]
        # A lone load test is shown over time, or else the first run with a spike.
        spiked = (data for part in parts if not part.result.tune for data in part.deciding if data.spikes)
        self._timed = self._detailed[0] if len(runs) == 1 and not self._detailed[0].scores else next(spiked, None)
        chosen = (leader and _first_miss(leader)) or self._timed
        self._explained = chosen if chosen and chosen.run.explanation and chosen.run.explanation.slow else None

    def in_the_open(self) -> list[Section]:
        """Return the causes of one run's slow requests, and one run over time."""
        sections = []
        if data := self._explained:
            sections += explanation_sections(data.run, f"Why run {data.run.id}'s slow requests were slow")
            sections.append(Section("", [_requests(data)] if data.windows else []))
        if (data := self._timed) and data.windows:
            sections.append(Section(f"Over time, in run {data.run.id}", [_over_time(data)]))
        return sections

    def distributions(self) -> list[Section]:
        chart = Chart("distributions", self._detailed, "Of the requests that succeeded, outside the warm-up.")
        return [Section("Distributions", [chart], is_aside=True)] if self._detailed else []

    def run_details(self, data: RunData) -> Section:
        """Return all of one run that is not shown in the open."""
        run = data.run
        failures, warnings = failures_and_warnings([run], numbered=False)
        blocks: list[Block] = [*run_sections(run, all_percentiles=True)]
        if run.kind != SCORING:  # which measures no speed
            blocks += [] if data is self._explained else explanation_sections(run, "Why the slow requests were slow")
            blocks += [Prose(text, "note") for text in warnings]
        if any(data is other for other in self._detailed) and data.windows:
            blocks += [] if data is self._timed else [_over_time(data)]
            blocks += [] if data is self._explained else [_requests(data)]
        kind = "" if run.kind in ("perf", "eval", SCORING) else f"{run.kind}, "
        tags = clip(tags_text(run.tags), 200) if run.tags else ""
        title = f"Run {run.id}: {kind}{load_or_purpose(run)}, {run.status} {tags}"
        return Section(title, [*blocks, failures, Section("Settings", [settings_of(data.config)])], is_aside=True)


def _first_miss(part: Part) -> RunData | None:
    """Return the first run to miss its SLO, of one server's loads or of any of its searches."""
    groups = [part.result] if part.is_one_server else [search.its_runs(part.result) for search in part.result.searches]
    missed = next(filter(None, map(first_to_miss, groups)), None)
    return next((data for data in part.loads if missed and data.run.id == missed.id), None)


def _over_time(data: RunData) -> Chart:
    assert data.windows
    caption = f"Windows of {data.windows.width:g} s. A wait counts where it began, and a spike is shaded."
    return Chart("over_time", data, caption + (" The server's counters are rates." if data.samples else ""))


def _requests(data: RunData) -> Chart:
    return Chart("requests", data, "Each request to its end, with its waits in the colours of their causes.")


def _title(parts: Sequence[Part]) -> str:
    name = parts[0].result[0].name
    if parts[0].result.tune:
        return f"Tuning {name or ''}".strip()
    models = models_of([run for part in parts for run in part.result])
    return f"{name}: {models}" if name and len(parts) == 1 else models


def _subtitles(parts: Sequence[Part]) -> list[str]:
    """Return what was measured and when, for a reader who did not run it."""
    count, began = sum(len(part.result) for part in parts), datetime.fromtimestamp(parts[0].result[0].started_at, UTC)
    lines = [f"evalkit report of {plural(count, 'run')}, from {began:%Y-%m-%d %H:%M} UTC"]
    for selection, result, _ in parts if len(parts) < 3 else ():
        lines.append((f"{selection.label}: " if len(parts) > 1 else "") + what_was_measured(result))
    return lines


def models_of(runs: Sequence[Run]) -> str:
    """Return the names of some runs' models, each once."""
    return ", ".join(dict.fromkeys(run.model or "an unknown model" for run in runs))


def what_was_measured(result: Runs) -> str:
    """Return a result's server and workload."""
    # A scoring pass's prompts hold whole replies, and it asks for one token.
    runs = [run for run in result if run.kind == "perf"] or [run for run in result if run.kind != SCORING] or result
    urls = " and ".join(dict.fromkeys(run.url or "an unknown address" for run in runs))
    words = [result.judgement.subject if result.tune else urls, workload(*runs)]
    sizes = {"in": runs[-1].prompt_tokens, "out": runs[-1].completion_tokens}
    lengths = " and ".join(f"{values.mean:,.0f} tokens {way}" for way, values in sizes.items() if values)
    if lengths and len({(run.dataset, run.input_tokens, run.output_tokens) for run in runs}) == 1:
        words.append(f"{lengths} on average")
    return ", ".join(words)


def settings_of(config: Mapping[str, Any]) -> Facts:
    """Return a run's options."""
    texts = {name: v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for name, v in config.items()}
    return Facts([(name, clip(text, 500)) for name, text in texts.items()])
