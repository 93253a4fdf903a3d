"""The verdict of a command. The console, JSON, JUnit, Markdown, HTML and the exit status all derive from it."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Literal, Self

import msgspec

from .json_struct import JsonStruct
from .load_names import load_name
from .run import Run

Decision = Literal["pass", "fail", "inconclusive"]
OPENINGS = {"pass": "Pass", "fail": "FAIL", "inconclusive": "Inconclusive"}  # the first word of a message
_MOST_IN_A_MESSAGE = 3  # reasons


class Reason(JsonStruct, frozen=True):
    """One thing that was judged, such as a metric at a load. JUnit shows it as a test."""

    name: str  # such as slo, min_score, ttft.p50 or a check's name
    verdict: Decision
    text: str
    where: str = ""  # the load, class or task
    runs: list[int] = []
    value: float | None = None
    limit: float | None = None
    waived: bool = False  # it does not affect the exit status

    @property
    def is_problem(self) -> bool:
        """Whether it makes the command exit with an error."""
        return self.verdict != "pass" and not self.waived


class Verdict(JsonStruct, frozen=True, kw_only=True):
    """What a command concluded, of what, by which criteria and why."""

    verdict: Decision | None = None  # None if there was nothing to judge, and nothing went wrong
    message: str = ""
    subject: str = ""
    criteria: dict[str, Any] = {}
    reasons: list[Reason] = []
    error: str | None = None  # why the criteria cannot be applied at all

    @property
    def exit_status(self) -> int:
        """The status with which the command exits."""
        return 2 if self.error else int(any(reason.is_problem for reason in self.reasons))

    @property
    def problems(self) -> list[str]:
        """What makes the command exit with an error."""
        return list(dict.fromkeys(reason.text for reason in self.reasons if reason.is_problem))

    def without_sentences(self) -> dict[str, Any]:
        """Return what is stored. Sentences name runs by their ids, which differ between databases."""
        reasons = [{key: value for key, value in reason.to_dict().items() if key != "text"} for reason in self.reasons]
        return {"verdict": self.verdict, "subject": self.subject, "reasons": reasons}

    def with_faults(self, faults: Sequence[Reason]) -> Self:
        """Return it with reasons that no option waives, such as an aborted run. It can then not be a pass."""
        if not faults:
            return self
        decision, known = worst(faults), {reason.text for reason in self.reasons}
        if self.verdict in (decision, "fail"):
            decision, message = self.verdict, " ".join([self.message, *(f.text for f in faults if f.text not in known)])
        else:
            message = _against(decision, faults)
        return msgspec.structs.replace(self, verdict=decision, message=message, reasons=[*self.reasons, *faults])


def worst(reasons: Iterable[Reason]) -> Decision:
    """Return the worst of the reasons' verdicts: fail, then inconclusive, then pass."""
    decisions = {reason.verdict for reason in reasons}
    return "fail" if "fail" in decisions else "inconclusive" if "inconclusive" in decisions else "pass"


def waived(reasons: Iterable[Reason]) -> list[Reason]:
    """Return the reasons, without their effect on the exit status."""
    return [msgspec.structs.replace(reason, waived=True) for reason in reasons]


def decide(
    subject: str, criteria: dict[str, Any], reasons: Sequence[Reason], aside: Sequence[Reason] = (), if_passed: str = ""
) -> Verdict:
    """Return the verdict that the worst of the reasons gives. Those `aside` are only reported."""
    decision, message = worst(reasons), f"Pass. {if_passed or ' '.join(reason.text for reason in reasons)}"
    return Verdict(
        verdict=decision if reasons else None,
        message=_against(decision, reasons) if decision != "pass" else message if reasons else "",
        subject=subject,
        criteria=criteria,
        reasons=[*reasons, *waived(aside)],
    )


def _against(decision: Decision, reasons: Sequence[Reason]) -> str:
    texts = [reason.text for word in ("fail", "inconclusive") for reason in reasons if reason.verdict == word]
    if len(texts) > _MOST_IN_A_MESSAGE + 1:
        texts[_MOST_IN_A_MESSAGE:] = [f"--json gives {len(texts) - _MOST_IN_A_MESSAGE} more reasons."]
    return " ".join([f"{OPENINGS[decision]}.", *texts])


def run_faults(runs: Sequence[Run], *, is_search: bool = False) -> list[Reason]:
    """Return what went wrong with some runs, whatever they are judged by. A search's probes may each fail."""
    faults = []
    for run in runs:
        fault = partial(Reason, where=load_name(run), runs=[run.id])
        if run.status == "aborted":
            faults.append(fault("completed", "fail", f"Run {run.id} was aborted: {run.stop_reason}."))
        elif run.status != "complete":
            faults.append(fault("completed", "inconclusive", f"Run {run.id} is unfinished ({run.status})."))
        elif not (run.requests.ok or run.requests.replayed or (is_search and any(r.requests.ok for r in runs))):
            faults.append(fault("answered", "fail", f"No request of run {run.id} succeeded."))
        if run.isolation and (count := run.isolation.foreign):
            faults.append(
                fault("isolation", "fail", f"In run {run.id}, {count:,} replies hold another request's marker.")
            )
    return faults


def as_doubts(faults: Iterable[Reason]) -> list[Reason]:
    """Return faults as inconclusive reasons, for a verdict on a difference, which they do not show."""
    return [msgspec.structs.replace(fault, verdict="inconclusive") for fault in faults]
