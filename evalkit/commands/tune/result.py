"""The result of a tuning: its ranking, the sizing of its winner, and how they are shown."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...analysis.capacity import capacity_at_load, load_of
from ...analysis.ranking import REJECTED, Ranking, judge_ranking
from ...analysis.run import Run
from ...analysis.sizing import Sizing, sizing_at, unsized
from ...config.output import assumed_by
from ...report.cells import plural
from ...report.presentation import Curve, Presentation
from ...report.ranking import ranking_numbers, ranking_sections, sizing_section
from ...report.tables import failures_and_warnings
from ...results.runs import Runs
from ...store.rows import Json
from ...store.store import Store


class Tuning(Runs):
    """A tuning's runs and ranking. `sizing_options` override those that the winner was measured with."""

    tune: Ranking

    def __init__(
        self, store: Store, runs: Sequence[Run], ranking: Ranking, criteria: Json, sizing_options: Mapping[str, Any]
    ) -> None:
        gates = {name: criteria.get(name) for name in ("max_kl", "min_score", "max_perplexity")}
        super().__init__(runs, judge_ranking(ranking, plural(len(ranking.ranking), "setting"), gates))
        self.tune, self.sizing = ranking, _sizing(store, runs, ranking, sizing_options) if runs else None

    @property
    def main_run(self) -> Run | None:
        return next((run for run in self if self.tune.winner and run.id == self.tune.winner.run), None)

    def evidence(self) -> dict[str, Any]:
        answers = {"tune": self.tune, "sizing": self.sizing}
        return super().evidence() | {name: answer.to_dict() for name, answer in answers.items() if answer}

    def presentation(self, *, all_percentiles: bool = False) -> Presentation:
        ranking, deciding = self.tune, self.tune.deciding_runs
        curves = [
            Curve(
                entry.name,
                [run for run in self if run.id in entry.runs and run.kind == "perf"],
                gpus=entry.gpus,
                rounds=entry.rounds,
                rejected=entry.status == REJECTED,
                answer=entry.run if entry is ranking.winner else None,
            )
            for entry in ranking.ranking
        ]
        failures, warnings = failures_and_warnings([run for run in self if run.id in deciding], numbered=True)
        sections = [*ranking_sections(ranking, curves), sizing_section(self.sizing), failures]
        numbers = ranking_numbers(ranking, self.sizing, any(run.slo for run in self))
        best_runs = [entry.run for entry in ranking.ranking if entry.run]
        return Presentation(self.judgement, sections, warnings, "", numbers, deciding, best_runs)


def _sizing(store: Store, runs: Sequence[Run], ranking: Ranking, options: Mapping[str, Any]) -> Sizing | None:
    winner = ranking.winner
    best = next((run for run in runs if winner and run.id == winner.run), None)
    measured = best or next((run for run in runs if run.kind == "perf"), runs[0])
    if not any(assumed := assumed_by({**(store.runs(measured.id)[0].config or {}), **options})):
        return None
    if not (winner and best):
        return unsized("no setting won.", measured.rate_unit, assumed)
    tried = [run for run in runs if run.id in winner.runs and run.kind == "perf"]
    searched = "search" in (store.invocation(best.invocation_id).config or {})
    repeats = [run for run in tried if load_of(run) == load_of(best)]
    at_best = [run for run in repeats if run.id in winner.rounds] or ([best] if searched else repeats)
    command = f"evalkit tune FILE --search rate --expected-rate {assumed.expected_rate or 1:g}"
    return sizing_at(capacity_at_load(at_best, searched), tried, assumed, command)
