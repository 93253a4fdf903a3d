"""The result of `explain`, and how it is shown."""

from collections.abc import Sequence
from typing import Any

from ...analysis.capacity import first_to_miss, load_of
from ...analysis.grouping import grouped
from ...analysis.load_names import load_name
from ...analysis.run import Run
from ...analysis.searches import lengths_name
from ...analysis.verdict import Verdict
from ...report.cells import clip, load_cell, table_of, tags_text
from ...report.explanation import explanation_sections, headline
from ...report.presentation import Grid, Presentation, Prose, Section
from ...results.runs import Runs


class Explained(Runs):
    """Runs with their explanations. Of each server's runs, the one that shows its limit is given in full."""

    def __init__(self, selections: Sequence[Sequence[Run]]) -> None:
        super().__init__(run for runs in selections for run in runs)
        self._has_several_lengths = len({(run.input_tokens, run.output_tokens) for run in self}) > 1
        self._chosen = [
            first_to_miss(alike) or max(reversed(alike), key=load_of)
            for runs in selections
            for alike in grouped([run for run in runs if run.explanation], lambda run: str(run.tags)).values()
        ]
        self._chosen.sort(key=lambda run: not (run.slo and run.slo.missed))
        first = (self._chosen or self)[0]
        where = f"Run {first.id}, {load_name(first)}{self._lengths(first)}: " if len(self) > 1 and self._chosen else ""
        self.judgement = Verdict(message=where + headline(first))

    def _lengths(self, run: Run) -> str:
        """Return a run's lengths, to follow its load, if the runs differ in those."""
        return f" at {lengths_name(run.input_tokens, run.output_tokens)}" if self._has_several_lengths else ""

    def evidence(self) -> dict[str, Any]:
        return super().evidence() | {"findings": [{"run": run.id, "text": headline(run)} for run in self]}

    def presentation(self, *, all_percentiles: bool = False) -> Presentation:
        sections = []
        for run in self._chosen:
            title = _title(run) + self._lengths(run)
            sections += explanation_sections(run, title, without_headline=run is self._chosen[0])
        if len(explained := [run for run in self if run.explanation]) > len(self._chosen):
            rows = table_of([_cells(run, self._has_several_lengths) for run in explained])
            table = Grid(rows, text_columns=range(2, len(rows[0])))
            sections.append(Section("", [table, Prose("`evalkit explain RUN` gives one run in full.", "note")]))
        doubts = [f"Run {run.id} is unfinished ({run.status})." for run in self._chosen if run.status != "complete"]
        return Presentation(self.judgement, sections, doubts)


def _title(run: Run) -> str:
    label = " ".join(filter(None, [run.name, tags_text(run.tags)]))
    load = load_name(run) if run.rate or run.concurrency else f"up to {run.peak_in_flight:,} in flight"
    return f"Run {run.id}{f' ({clip(label, 60)})' if label else ''}{f': {load}' if run.peak_in_flight else ''}"


def _cells(run: Run, with_lengths: bool) -> dict[tuple[str, str], str]:
    explanation = run.explanation
    assert explanation
    row = {
        ("Run", ""): str(run.id),
        ("Load", ""): load_cell(run.concurrency, run.rate, "/s", is_staged=bool(run.stages)),
    }
    if with_lengths:
        row["In/out", ""] = f"{run.input_tokens or '-'}/{run.output_tokens or '-'}"
    for wait, heading in (("ttft", "Slow TTFTs"), ("itl", "Slow gaps")):
        cause = explanation.slow[wait].cause if wait in explanation.slow else None
        row[heading, "cause"] = f"{cause} {getattr(explanation, wait)[cause]:.0%}" if cause else "-"
    limit = explanation.limit
    return row | {("Limit", ""): f"{limit.kind} {limit.value:,}" if limit else "-"}
