"""A comparison's one verdict, and the number behind it."""

import math
from typing import NamedTuple

import msgspec

from ..grouping import grouped
from ..metrics import metric_of
from ..paired_scores import added_samples
from ..verdict import Decision, Reason
from . import Change, Comparison, Criteria, LoadChanges, Paired
from .estimates import MOST_REPEATS, MOST_TIMES, times_to_settle
from .gate import FAILURES, RESOLUTION, SCORES, limit_of

_MOST_TIMES_THE_SAMPLES = 1000  # of an eval; beyond that, the advice is not to send more
# A tail is too noisy to be shown within the threshold. It passes unless it is shown to be worse, or grew this much:
# by a quarter, or with too few samples for an interval, to double.
_TAIL_GROWTH, _TAIL_GROWTH_OF_FEW = 0.25, 1.0


def signed_percent(fraction: float) -> str:
    """Return a change in percent, with its sign and without a unit."""
    return f"{min(fraction, 99.99) * 100:+.{1 if abs(fraction) < 0.9995 else 0}f}"


def change_text(name: str, change: float) -> str:
    """Return a metric's change with its unit, such as +4.2% or -1.5pt."""
    return signed_percent(change) + ("pt" if metric_of(name).is_fraction else "%")


class _GatedMetric(NamedTuple):
    """One gated metric at one load. `estimate` and `at_worst` are signed so that positive is worse."""

    load: LoadChanges
    name: str
    change: Change
    verdict: Decision
    limit: float
    estimate: float | None
    at_worst: float | None

    @property
    def scores(self) -> Paired | None:
        """The paired scores, if it is an eval's score."""
        return self.load.accuracy if self.name in SCORES else None

    @property
    def repeats(self) -> int | None:
        """The runs of the side that has fewer, if its interval comes from their spread."""
        is_between = self.name not in SCORES and self.load.basis == "between_runs"
        return min(len(self.load.baseline_runs), len(self.load.candidate_runs)) if is_between else None

    def amount(self, fraction: float) -> str:
        unit = " points" if metric_of(self.name).is_fraction else "%"
        return f"{float(f'{min(fraction, 99.99) * 100:.3g}'):g}{unit}"


def _judged(comparison: Comparison, criteria: Criteria, load: LoadChanges, name: str, change: Change) -> _GatedMetric:
    limit = comparison.max_drop if name in SCORES else limit_of(name, change.baseline, comparison.threshold)
    if change.change is None or change.low is None or change.high is None:
        is_tail = name in comparison.tails
        passes = is_tail and change.change is not None and change.change <= max(limit, _TAIL_GROWTH_OF_FEW)
        return _GatedMetric(load, name, change, "pass" if passes else "inconclusive", limit, None, None)
    if metric_of(name).better == "lower":
        estimate, at_worst = change.change, change.high
    else:
        estimate, at_worst = -change.change, -change.low
    shown, fails = at_worst <= limit, change.verdict == "worse"
    if name in comparison.tails:
        shown = estimate <= limit or (estimate <= _TAIL_GROWTH and not change.within_drift)
    elif name == FAILURES:
        shown = not change.candidate or (shown and estimate <= limit / 10)
    elif name in SCORES and comparison.strict:
        fails = fails and (estimate > limit or criteria.fail_on_regression)
    elif name in SCORES:
        shown = shown or change.verdict == "same"  # no sample changed, however few there are
    verdict: Decision = "fail" if fails else "pass" if shown else "inconclusive"
    return _GatedMetric(load, name, change, verdict, limit, estimate, at_worst)


def concluded(comparison: Comparison, criteria: Criteria) -> Comparison:
    """Return a comparison with its verdict."""
    metrics, more = [_judged(comparison, criteria, *gated) for gated in comparison.gated_changes()], None
    failed, inconclusive = ([gated for gated in metrics if gated.verdict == word] for word in ("fail", "inconclusive"))
    if failed:
        verdict, message = "fail", f"FAIL: regression in {_largest_changes(failed)}."
        if any(gated.name in SCORES for gated in failed):  # a score may be only the low end of a range
            message = " ".join([message, *comparison.blockers])
    elif comparison.blockers:
        verdict, message = "inconclusive", f"Inconclusive. The gate cannot pass. {' '.join(comparison.blockers)}"
    elif drifted := [gated for gated in inconclusive if gated.change.within_drift]:
        advice = "A machine's drift or a restart can do that to an unchanged server. `evalkit ab` cancels both."
        verdict, message = "inconclusive", f"Inconclusive: it looks worse in {_largest_changes(drifted)}. {advice}"
    elif inconclusive:
        furthest = max(inconclusive, key=lambda gated: _times_needed(gated, comparison) or 0)
        more, advice = _settling(furthest, comparison)
        verdict, message = "inconclusive", f"Inconclusive: {_describe(furthest, comparison)}. {advice}"
    else:
        speeds = [gated for gated in metrics if gated.name not in (FAILURES, *comparison.tails)] or metrics
        nearest = max(speeds, key=lambda gated: (gated.at_worst or 0) - gated.limit)
        count = f"{len(metrics)} gated metric{'' if len(metrics) == 1 else 's'}"
        verdict, message = "pass", f"Pass: no regression in {count}; {_describe(nearest, comparison)}."
    worse = {
        name: None for load in comparison.levels for name, change in load.metrics.items() if change.verdict == "worse"
    }
    if verdict != "fail" and (aside := [name for name in worse if name not in comparison.gated]):
        message += f" Worse, but not gated: {', '.join(aside)}."
    reasons = [_reason(gated, comparison) for gated in metrics]
    reasons += [Reason("comparable", "inconclusive", text, waived=not criteria.strict) for text in comparison.blockers]
    error = None
    if criteria.fail_on_regression and comparison.blockers and not (failed or criteria.strict):
        error = f"The gate cannot pass. {' '.join(comparison.blockers)}"
        reasons = [msgspec.structs.replace(reason, waived=reason.name != "comparable") for reason in reasons]
    return msgspec.structs.replace(
        comparison, verdict=verdict, message=message, reasons=reasons, error=error, more_needed=more
    )


def _reason(gated: _GatedMetric, comparison: Comparison) -> Reason:
    load, runs, text = gated.load, gated.load.candidate_runs, _describe(gated, comparison)
    is_waived = gated.verdict == "inconclusive" and not comparison.strict
    return Reason(gated.name, gated.verdict, text, load.place, runs, gated.estimate, gated.limit, is_waived)


def _largest_changes(failed: list[_GatedMetric]) -> str:
    words = []
    for name, alike in grouped(failed, lambda gated: gated.name).items():
        largest = max((gated.change.change or 0.0 for gated in alike), key=abs)
        classes = dict.fromkeys(gated.load.traffic_class for gated in alike)
        where = "" if None in classes else f" of {' and '.join(filter(None, classes))}"
        words.append(f"{name}{where} ({change_text(name, largest)})")
    return ", ".join(words)


def _describe(gated: _GatedMetric, comparison: Comparison) -> str:
    name = gated.name if len(comparison.levels) == 1 else f"{gated.name} at {gated.load.name}"
    if gated.name in comparison.tails and gated.verdict == "pass":
        return f"{name} ({change_text(gated.name, gated.change.change or 0.0)}) is not shown to be worse"
    if gated.estimate is None or gated.at_worst is None:
        return f"for {name}, {gated.change.note}"
    if gated.name == FAILURES and not gated.change.candidate:
        return "no request of the candidate failed"
    if gated.verdict == "pass" and gated.at_worst > gated.limit:
        return "no sample's score changed"
    limit = f"{'--max-drop' if gated.name in SCORES else 'the threshold'} is {gated.amount(gated.limit)}"
    if gated.name not in SCORES and gated.limit > comparison.threshold:
        limit = f"{limit} here, since a change under {RESOLUTION * 1e3:g} ms does not count"
    if gated.verdict == "fail":
        return f"{name} is {gated.amount(gated.estimate)} worse, and {limit}"
    if gated.at_worst <= 0:
        return f"{name} is no worse"
    verb = "is at most" if gated.verdict == "pass" else "may be"
    return f"{name} {verb} {gated.amount(gated.at_worst)} worse, and {limit}"


def _times_needed(gated: _GatedMetric, comparison: Comparison) -> float | None:
    """Return how many times the data would get the interval clear of the limit, or of zero if it is beyond that."""
    if gated.estimate is None or gated.at_worst is None:
        return None
    limit = gated.limit / 10 if gated.name == FAILURES and gated.estimate > gated.limit / 10 else gated.limit
    room = gated.estimate if gated.estimate > limit else limit - gated.estimate
    half = gated.at_worst - gated.estimate
    change, pair = gated.change, gated.scores
    if not (is_fraction := metric_of(gated.name).is_fraction):
        half = math.log((1 + (change.high or 0)) / (1 + (change.change or 0)))
    times = times_to_settle(half, room, gated.repeats, comparison.confidence)
    # Where nothing has changed or failed, an interval narrows with the count itself, not with its root.
    has_events = pair.lost or pair.gained if pair else change.baseline or change.candidate
    return math.sqrt(times) if is_fraction and not has_events else times


def _settling(gated: _GatedMetric, comparison: Comparison) -> tuple[int | None, str]:
    """Return how many more requests or samples would settle an inconclusive metric, and that advice in words."""
    load, pair, repeats, times = gated.load, gated.scores, gated.repeats, _times_needed(gated, comparison)
    had, unit = (pair.samples, "samples") if pair else (load.requests, "requests")
    if times is None:
        return None, f"Each side has only {had:,} {unit}; send several times as many."
    if pair and times > _MOST_TIMES_THE_SAMPLES:
        return None, "No likely number of samples would settle it. Give another --max-drop."
    if not pair and (times > MOST_TIMES or times * (repeats or 0) > MOST_REPEATS):
        cure = "a quieter machine" if load.basis == "paired" else "`evalkit ab`"
        return None, f"No likely number of requests would settle it. Use {cure}, or another --threshold."
    if repeats:
        needed = max(repeats + 1, math.ceil(repeats * times - 1e-9))
        more = round(had * (needed / repeats - 1))
        return more, f"About {more:,} more requests on each side would settle it: --repeat {needed}."
    counted = had + (added_samples(comparison.confidence, pair.is_perplexity) if pair else 0)
    more = math.ceil(float(f"{counted * max(times - 1, 0.2):.2g}"))
    return more, f"About {more:,} more {unit} on each side would settle it."
