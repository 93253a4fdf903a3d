"""A comparison's one verdict, and the number behind it."""

import math
from typing import NamedTuple

import msgspec

from ..metrics import metric_of
from .changes import Change, Comparison, LevelChanges
from .estimates import MOST_REPEATS, MOST_TIMES, times_to_settle
from .gate import FAILURES, RESOLUTION, SCORE, limit_of

_MOST_TIMES_THE_SAMPLES = 1000  # of an eval; beyond that, the advice is not to send more
# A tail is too noisy to be shown within the threshold. It passes unless it is shown to be worse, or grew this much.
_TAIL_GROWTH, _TAIL_GROWTH_OF_FEW = 0.25, 1.0


def signed_percent(fraction: float) -> str:
    return f"{min(fraction, 99.99) * 100:+.{1 if abs(fraction) < 0.9995 else 0}f}"


def change_text(name: str, change: float) -> str:
    """A metric's change with its unit, such as +4.2% or -1.5pt."""
    return signed_percent(change) + ("pt" if metric_of(name).is_fraction else "%")


class Check(NamedTuple):
    """One gated metric at one load. `estimate` and `at_worst` are signed so that positive is worse."""

    level: LevelChanges
    name: str
    change: Change
    verdict: str
    limit: float
    estimate: float | None
    at_worst: float | None

    def amount(self, fraction: float) -> str:
        unit = " points" if metric_of(self.name).is_fraction else "%"
        return f"{float(f'{min(fraction, 99.99) * 100:.3g}'):g}{unit}"


def checks(comparison: Comparison) -> list[Check]:
    return [_check(comparison, *gated) for gated in comparison.gated_changes()]


def _check(comparison: Comparison, level: LevelChanges, name: str, change: Change) -> Check:
    limit = comparison.max_drop if name == SCORE else limit_of(name, change.baseline, comparison.threshold)
    if change.change is None or change.low is None or change.high is None:
        if name in comparison.tails and change.change is not None and change.change <= max(limit, _TAIL_GROWTH_OF_FEW):
            return Check(level, name, change, "pass", limit, None, None)
        return Check(level, name, change, "inconclusive", limit, None, None)
    if metric_of(name).better == "lower":
        estimate, at_worst = change.change, change.high
    else:
        estimate, at_worst = -change.change, -change.low
    shown, fails = at_worst <= limit, change.verdict == "worse"
    if name in comparison.tails:
        shown = estimate <= limit or (estimate <= _TAIL_GROWTH and not change.within_drift)
    elif name == FAILURES:
        shown = not change.candidate or (shown and estimate <= limit / 10)
    elif name == SCORE and comparison.strict:
        fails = fails and estimate > limit
    elif name == SCORE:
        shown = shown or change.verdict == "same"  # no sample changed, however few there are
    verdict = "fail" if fails else "pass" if shown else "inconclusive"
    return Check(level, name, change, verdict, limit, estimate, at_worst)


def concluded(comparison: Comparison) -> Comparison:
    found, more = checks(comparison), None
    failed, inconclusive = ([check for check in found if check.verdict == word] for word in ("fail", "inconclusive"))
    if failed:
        verdict, message = "fail", f"FAIL: regression in {_largest_changes(failed)}."
    elif comparison.blockers:
        verdict, message = "inconclusive", f"Inconclusive. The gate cannot pass. {' '.join(comparison.blockers)}"
    elif drifted := [check for check in inconclusive if check.change.within_drift]:
        advice = "A machine's drift or a restart can do that to an unchanged server. `evalkit ab` cancels both."
        verdict, message = "inconclusive", f"Inconclusive: it looks worse in {_largest_changes(drifted)}. {advice}"
    elif inconclusive:
        furthest = max(inconclusive, key=lambda check: _times_needed(check, comparison) or 0)
        more, advice = _settling(furthest, comparison)
        verdict, message = "inconclusive", f"Inconclusive: {describe(furthest, comparison)}. {advice}"
    else:
        speeds = [check for check in found if check.name not in (FAILURES, *comparison.tails)] or found
        nearest = max(speeds, key=lambda check: (check.at_worst or 0) - check.limit)
        count = f"{len(found)} gated metric{'' if len(found) == 1 else 's'}"
        verdict, message = "pass", f"Pass: no regression in {count}; {describe(nearest, comparison)}."
    worse = {name: None for lv in comparison.levels for name, own in lv.metrics.items() if own.verdict == "worse"}
    if verdict != "fail" and (aside := [name for name in worse if name not in comparison.gated]):
        message += f" Worse, but not gated: {', '.join(aside)}."
    return msgspec.structs.replace(comparison, verdict=verdict, message=message, more_needed=more)


def _largest_changes(failed: list[Check]) -> str:
    words = []
    for name in dict.fromkeys(check.name for check in failed):
        largest = max((check.change.change or 0.0 for check in failed if check.name == name), key=abs)
        classes = dict.fromkeys(check.level.traffic_class for check in failed if check.name == name)
        where = "" if None in classes else f" of {' and '.join(filter(None, classes))}"
        words.append(f"{name}{where} ({change_text(name, largest)})")
    return ", ".join(words)


def describe(check: Check, comparison: Comparison) -> str:
    name = check.name if len(comparison.levels) == 1 else f"{check.name} at {check.level.name}"
    if check.name in comparison.tails and check.verdict == "pass":
        return f"{name} ({change_text(check.name, check.change.change or 0.0)}) is not shown to be worse"
    if check.estimate is None or check.at_worst is None:
        return f"for {name}, {check.change.note}"
    if check.name == FAILURES and not check.change.candidate:
        return "no request of the candidate failed"
    if check.verdict == "pass" and check.at_worst > check.limit:
        return "no sample's score changed"
    limit = f"{'--max-drop' if check.name == SCORE else 'the threshold'} is {check.amount(check.limit)}"
    if check.name != SCORE and check.limit > comparison.threshold:
        limit = f"{check.amount(check.limit)} is only {RESOLUTION * 1e3:g} ms"
    if check.verdict == "fail":
        return f"{name} is {check.amount(check.estimate)} worse, and {limit}"
    if check.at_worst <= 0:
        return f"{name} is no worse"
    verb = "is at most" if check.verdict == "pass" else "may be"
    return f"{name} {verb} {check.amount(check.at_worst)} worse, and {limit}"


def _repeats(check: Check) -> int | None:
    level = check.level
    if check.name == SCORE or level.basis != "between_runs":
        return None
    return min(len(level.baseline_runs), len(level.candidate_runs))


def _times_needed(check: Check, comparison: Comparison) -> float | None:
    """For the interval to clear the limit; or zero, if the estimate is beyond the limit."""
    if check.estimate is None or check.at_worst is None:
        return None
    limit = check.limit / 10 if check.name == FAILURES and check.estimate > check.limit / 10 else check.limit
    room = check.estimate if check.estimate > limit else limit - check.estimate
    half = check.at_worst - check.estimate
    is_fraction = metric_of(check.name).is_fraction
    if not is_fraction:
        half = math.log((1 + (check.change.high or 0)) / (1 + (check.change.change or 0)))
    times = times_to_settle(half, room, _repeats(check), comparison.confidence)
    # Where nothing has changed or failed, an interval narrows with the count itself, not with its root.
    return math.sqrt(times) if is_fraction and not _has_events(check) else times


def _has_events(check: Check) -> bool:
    if pair := check.level.accuracy if check.name == SCORE else None:
        return bool(pair.lost or pair.gained)
    return bool(check.change.baseline or check.change.candidate)


def _settling(check: Check, comparison: Comparison) -> tuple[int | None, str]:
    level, times = check.level, _times_needed(check, comparison)
    pair = level.accuracy if check.name == SCORE else None
    had, unit = (pair.samples, "samples") if pair else (level.requests, "requests")
    if times is None:
        return None, f"Each side has only {had:,} {unit}; send several times as many."
    repeats = _repeats(check)
    if pair and times > _MOST_TIMES_THE_SAMPLES:
        return None, "No likely number of samples would settle it. Give another --max-drop."
    if not pair and (times > MOST_TIMES or times * (repeats or 0) > MOST_REPEATS):
        cure = "a quieter machine" if level.basis == "paired" else "`evalkit ab`"
        return None, f"No likely number of requests would settle it. Use {cure}, or another --threshold."
    if repeats:
        needed = max(repeats + 1, math.ceil(repeats * times - 1e-9))
        more = round(had * (needed / repeats - 1))
        return more, f"About {more:,} more requests on each side would settle it: --repeat {needed}."
    more = math.ceil(float(f"{had * max(times - 1, 0.2):.2g}"))
    return more, f"About {more:,} more {unit} on each side would settle it."
