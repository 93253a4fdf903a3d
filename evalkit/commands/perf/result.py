"""The result of a load test, and how it is shown."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...analysis.capacity import Capacity, capacity, first_to_miss, has_one_workload, is_sweep, knees
from ...analysis.grouping import grouped
from ...analysis.load_names import id_list, load_name
from ...analysis.prediction import Prediction
from ...analysis.run import Run
from ...analysis.searches import Searched
from ...analysis.sizing import sizing
from ...analysis.slo_result import Search
from ...analysis.verdict import Verdict
from ...config.output import assumed_by
from ...report import explanation, scores, slo_verdict
from ...report.cells import clip, number, percent, shown_throughput, throughput_unit
from ...report.overview import workload
from ...report.prediction import prediction_sections
from ...report.presentation import Block, Chart, Curve, Presentation, Prose, Section
from ...report.ranking import sizing_numbers, sizing_section
from ...report.tables import failures_and_warnings, run_sections, runs_table, statistic_cell, throughput_note
from ...results.runs import Runs
from ...store.rows import SCORING
from .capacities import capacity_blocks, capacity_of, curve_sections, overall_sizing, sizing_blocks
from .judgement import judge_loads, judge_searches, upheld
from .rate_search import rate_search

_SWEEP = "The first panel gives each point's load. Past a knee, latency grows faster than throughput."
_SEARCH = " A search shows each load's last try. One that failed early was too short to reach its full throughput."


class LoadResult(Runs):
    """The runs of a load test, judged by their SLO, and sized if the `options` ask for that."""

    def __init__(
        self,
        runs: Sequence[Run],
        criteria: Mapping[str, Any],
        options: Mapping[str, Any],
        search: Searched | None = None,
        prediction: Prediction | None = None,
    ) -> None:
        super().__init__(runs)
        self._options, self.prediction = options, prediction
        if isinstance(search, list):
            self.searches = [capacity_of(one, runs, options) for one in search]
            self.sizing = overall_sizing(runs, options)
        else:
            self.search = search and upheld(search, runs)
            are_probes = bool(options.get("search")) and len(runs) > 1
            self.sizing = sizing(runs, self.search, assumed_by(options), rate_search(options), are_probes=are_probes)
        self.judgement = self._judge(criteria)

    def _judge(self, criteria: Mapping[str, Any]) -> Verdict:
        gate = {"fail_on_slo": criteria.get("fail_on_slo")}
        return judge_searches(self, self.searches, gate) if self.searches else judge_loads(self, self.search, gate)

    def evidence(self) -> dict[str, Any]:
        document = super().evidence()
        if self.searches:
            document["searches"] = [search.to_dict() for search in self.searches]
        elif len({run.step for run in self}) > 1 and not self.search:
            document["knees"] = knees(self)
        answers = {name: getattr(self, name) for name in ("search", "under_load", "sizing", "prediction")}
        return document | {name: answer.to_dict() for name, answer in answers.items() if answer}

    def presentation(self, *, all_percentiles: bool = False) -> Presentation:
        if not self:
            return super().presentation()
        if self.searches:
            return self._capacities()
        if len(self) == 1 and self[0].kind == SCORING:  # it has no key numbers worth reading
            failures, _ = self._doubts(self)
            return Presentation(self.judgement, [*run_sections(self[0], False), failures])
        search = self.search
        # A search's probes are short on purpose, and most are left behind.
        deciding = [run for run in self if not search or run.id == (search.best_run or self[-1].id)]
        failures, warnings = self._doubts(deciding)
        sections = run_sections(self[0], all_percentiles) if len(self) == 1 else [self._table()]
        if search and search.best_run and self.verdict != "pass" and not self[0].is_predicted:
            sections.append(Section("", [Prose(search.message)]))
        sections += [*self._predicted(), *self._conclusions(), sizing_section(self.sizing), failures]
        summary, numbers = self._answer()
        if self.sizing and self.sizing.runs:
            summary, numbers = f"{summary} {self.sizing.message}", [*numbers[:2], *sizing_numbers(self.sizing)[:4]]
        ids = [run.id for run in deciding]
        return Presentation(self.judgement, sections, warnings, summary, numbers, ids, ids if search else knees(self))

    def _capacities(self) -> Presentation:
        """Return what a search at each of several lengths shows. Its probes are left to `runs` and the report."""
        rows, ids = self.searches, [row.best_run or row.runs[-1] for row in self.searches if row.runs]
        failures, warnings = self._doubts([run for run in self if run.id in ids])
        table = Section(self._title(), capacity_blocks(rows, self))
        sized = Section("", sizing_blocks(rows, self._options))
        sections = [table, *self._predicted(), sized, *curve_sections(rows, self), failures]
        return Presentation(self.judgement, sections, warnings, deciding_runs=ids, marked_runs=ids)

    def _predicted(self) -> list[Section]:
        answers: Sequence[Search] = [self.search] if self.search else self.searches
        return prediction_sections(self.prediction, self, answers) if self.prediction else []

    def _doubts(self, deciding: Sequence[Run]) -> tuple[Section, list[str]]:
        """Return the failures and the warnings that bear on its answer."""
        doubtful = [run for run in self if run in deciding or run.warns("client_bound") or run.failures]
        return failures_and_warnings(doubtful, numbered=len(self) > 1)

    def _table(self) -> Section:
        notes = [f"Run {r.id}: {text}." for r in self if (text := scores.footnote(r))]
        notes += [f"Run {run.id}: {slo_verdict.verdict(run)}." for run in self if run.slo and not run.slo.passed]
        if not self.search and (missed := first_to_miss(self)) and missed.cause_of_miss:
            notes.append(f"Why, in run {missed.id}: {explanation.why_and_where(missed)}")
        notes.append(throughput_note(self) + " `evalkit show RUN` gives one run in full." * (not self[0].is_predicted))
        blocks: list[Block] = [runs_table(self, self.search), *(Prose(note, "note") for note in notes)]
        return Section(self._title(), blocks)

    def _title(self) -> str:
        servers = grouped(self, _server_name)
        names = [f"Run {id_list(run.id for run in runs)}: {name}" for name, runs in servers.items()]
        return f"{'; '.join(names if len(servers) > 1 else servers)}, {workload(*self)}"

    def _conclusions(self) -> list[Section]:
        return load_charts([Curve(self[0].name or str(self[0].model), self, self.search)])

    @property
    def main_run(self) -> Run | None:
        return self._answering()[1] if self and not self.searches else None

    def _answering(self) -> tuple[str | None, Run | None]:
        """Return the run that answers its question, after what picked it: a sentence's opening, or None for the SLO."""
        if len({run.step for run in self}) == 1 and not self.search:
            return "At", next((run for run in self if not run.passed), self[-1])
        if any(run.slo for run in self) and has_one_workload(self):
            best = capacity(self, self.search) if self.verdict == "pass" else None
            return None, best.runs[-1] if best else None
        # Past the knee, noise decides which load has the highest throughput.
        at_knee = knees(self) if has_one_workload(self) else []
        run = next((run for run in reversed(self) if run.id in at_knee), None) or max(self, key=shown_throughput)
        return f"Throughput {'levels off' if at_knee else 'is highest'} at", run

    def _answer(self) -> tuple[str, list[tuple[str, str]]]:
        """Return a sentence on its throughput, and the key numbers of the load that answers its question."""
        opening, run = self._answering()
        if opening and run:
            repeats = sum(other.step == run.step for other in self)
            which = f", in run {run.id} (one of {repeats} repeats)" * (repeats > 1)
            (value, label), *others = _numbers_of(run)
            return f"{opening} {load_name(run)}{which}: {_results_of(run)}", [(value, label + which), *others]
        best = run and capacity(self, self.search)
        return "", _numbers_at(best) if best else []


def load_charts(curves: Sequence[Curve]) -> list[Section]:
    """Return the charts of latency and of accuracy against speed, where the curves have those."""
    sections = []
    if any(run.accuracy and run.accuracy.score is not None for curve in curves for run in curve.runs):
        caption = (
            "Each run's score with its 95% interval and its load. Runs of the same samples are compared pair by pair, "
            "which can show a change where these intervals overlap."
        )
        sections.append(Section("Accuracy against speed", [Chart("accuracy", curves, caption)]))
    if len(curves) < 3 and any(is_sweep(curve.runs) for curve in curves):
        caption = _SWEEP + _SEARCH if any(curve.search for curve in curves) else _SWEEP
        sections.append(Section("Latency against throughput", [Chart("sweep", curves, caption)]))
    return sections


def _server_name(run: Run) -> str:
    where = ", as predicted" if run.is_predicted else f" at {run.url}" if run.url else ""
    return clip(run.model or "an unknown model", 200) + where


def _throughput_of(run: Run) -> tuple[str, str]:
    """Return a run's throughput with its unit. Without counts of tokens, it is in requests."""
    if shown_throughput(run) or run.throughput.output_tokens is not None:
        return number(shown_throughput(run)), throughput_unit(run)
    return number(run.throughput.requests), "requests/s"


def _results_of(run: Run) -> str:
    medians = [(name, getattr(run, name.lower())) for name in ("TTFT", "TPOT", "latency")]
    times = ", ".join(f"{name} {number(values.p50, 1e3)} ms" for name, values in medians if values)
    counts = f"{run.requests.failed:,} of {run.requests.sent:,} requests failed"
    speed = " ".join(_throughput_of(run))
    return f"{speed}, with a median {times}; {counts}." if times else f"{speed}; {counts}."


def _numbers_of(run: Run) -> list[tuple[str, str]]:
    numbers = [_throughput_of(run)]
    if run.ttft or run.latency:
        wait = "TTFT" if run.ttft else "latency"
        numbers.append((statistic_cell(run, f"{wait.lower()}.p99"), f"ms {wait}, at p99"))
    if run.tpot and run.tpot.p50:
        numbers.append((number(1 / run.tpot.p50), "tokens/s for each user"))
    if run.requests.failed:
        numbers.append((f"{percent(run.requests.failed / run.requests.sent)}%", "of requests failed"))
    if run.gpu and run.gpu.joules_per_token and not run.gpu.note:
        numbers.append((number(run.gpu.joules_per_token), "joules for each token"))
    return numbers


def _numbers_at(best: Capacity) -> list[tuple[str, str]]:
    run, each = best.runs[-1], " for each replica" if best.replicas > 1 else ""
    load = [(f"{run.concurrency:,}", "concurrency within the SLO")] if run.concurrency and not run.rate else []
    return [*load, (number(best.arrivals), f"{run.rate_unit}/s{each} within the SLO"), *_numbers_of(run)[1:]]
