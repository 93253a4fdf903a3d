"""The result of `predict`: a load test's, in which nothing passes."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

from msgspec.structs import replace

from ...analysis.capacity import first_to_miss, load_of
from ...analysis.load_names import load_name
from ...analysis.prediction import PredictedCapacity
from ...analysis.run import Run
from ...analysis.slo_result import Search
from ...analysis.verdict import Reason, Verdict
from ...config.build import Config
from ...config.settings import PerfSettings
from ...prediction.predictor import Predicted
from ...report import explanation
from ...report.cells import clip
from ...report.prediction import span
from ...report.presentation import Presentation, Prose, Section
from ..perf.result import LoadResult

S = TypeVar("S", bound=Search)
_MOST_LOADS = 3  # whose misses a message gives


class PredictedResult(LoadResult):
    """Predicted runs. One that meets its SLO is inconclusive, since only a measurement can pass."""

    def __init__(self, predicted: Predicted, config: Config[PerfSettings]) -> None:
        runs, searched, prediction = predicted.runs, predicted.searched, predicted.prediction
        self._prediction = prediction
        if isinstance(searched, list):
            searched = [_as_predicted(*pair, runs) for pair in zip(searched, prediction.capacities, strict=True)]
        elif searched:
            searched = _as_predicted(searched, prediction.capacities[0], runs)
        super().__init__(runs, {"fail_on_slo": config.settings.fail_on_slo}, config.redacted, searched, prediction)
        if self.sizing:
            self.sizing = replace(self.sizing, message=f"Predicted: {self.sizing.message}{self._gpu_range()}")

    def _judge(self, criteria: Mapping[str, Any]) -> Verdict:
        verdict, strict = super()._judge(criteria), criteria["fail_on_slo"]
        # A search asks a question, and its answer is no gate unless the user makes it one.
        is_waived = strict is False or (strict is None and bool(self.search or self.searches))
        reasons = [_without_a_pass(reason, is_waived) for reason in verdict.reasons]
        profile = clip(self._prediction.profile, 60)
        message = f"Predicted from the profile {profile}, not measured. {self._finding(verdict)}"
        decision = "inconclusive" if verdict.verdict == "pass" else verdict.verdict
        # JUnit shows a command without reasons as one that passed.
        reasons = reasons or [Reason("predicted", "inconclusive", "Nothing was measured.", waived=True)]
        return replace(verdict, verdict=decision, message=message.strip(), reasons=reasons)

    def _finding(self, verdict: Verdict) -> str:
        if self.search:
            return self.search.message
        if self.searches:
            answered = sum(bool(search.best) for search in self.searches)
            return f"Of {len(self.searches)} pairs of lengths, {answered} have an answer."
        if verdict.verdict != "pass":
            return " ".join([reason.text for reason in verdict.reasons if reason.verdict != "pass"][:_MOST_LOADS])
        loads = [load_name(run) for run in sorted(self, key=load_of) if run.passed]
        steps, passing = len({run.step for run in self}), len({run.step for run in self if run.passed})
        named = loads[0] if steps == 1 else f"{passing} of the {steps} loads, up to {loads[-1]}"
        return f"It should meet its SLO at {named}, but only `evalkit perf` can pass that."

    def _gpu_range(self) -> str:
        """Return a sentence on the GPUs that the ends of the capacity's range would need."""
        sized, capacities = self.sizing, self._prediction.capacities
        if not (sized and sized.gpus_needed and sized.expected_rate and sized.capacity and capacities):
            return ""
        if (best := capacities[0].best).low == best.high:
            return ""
        needed = sized.expected_rate / sized.capacity * best.value
        fewest, most = (f"{math.ceil(needed / end) * sized.gpus:,}" if end else "any" for end in (best.high, best.low))
        return f" Over the range of the prediction, that is {fewest} to {most}." if fewest != most else ""

    def presentation(self, *, all_percentiles: bool = False) -> Presentation:
        shown = super().presentation(all_percentiles=all_percentiles)
        shown = shown._replace(warnings=[]) if self.search or self.searches else shown  # they are about its probes
        missed = first_to_miss(self) if self.search and self.search.best else None
        if not (missed and missed.cause_of_miss):
            return shown
        why = Prose(f"What limits it: at {load_name(missed)}, {explanation.why(missed)}")
        return shown._replace(sections=[Section("", [why]), *shown.sections])


def _as_predicted(search: S, capacity: PredictedCapacity, runs: list[Run]) -> S:
    """Return a search's answer without the confidence that only real requests can give."""
    message = search.message
    if run := next((run for run in runs if run.id == search.best_run), None):
        load = f"{search.best:g} times the trace's speed" if search.variable == "speed" else load_name(run)
        in_range = "" if (ends := span(capacity.best)) == "-" else f", in a range of {ends}"
        message = f"The highest load that should pass is {load}{in_range}."
        if search.limit == "max_level":
            message += " No higher load was allowed; raise --max-level."
        elif search.variable != "parallel":
            message += " As a measured answer does, it keeps a margin below loads that pass a shorter run."
    elif capacity.best.high:
        message += f" Within the profile's error, a load of up to {capacity.best.high:.3g} might."
    return replace(search, confirmed=False, confidence=None, message=message)


def _without_a_pass(reason: Reason, is_waived: bool) -> Reason:
    reason = replace(reason, text=f"Predicted, not measured: {reason.text}")
    if reason.verdict != "pass":
        return reason
    return replace(reason, verdict="inconclusive", waived=reason.waived or is_waived)
