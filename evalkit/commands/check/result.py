"""The result of `check`: its verdict, and how it is shown."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import msgspec

from ...analysis.json_struct import JsonStruct
from ...analysis.run import Run, server_of
from ...analysis.verdict import OPENINGS, Decision, Reason, Verdict, decide
from ...report.presentation import Facts, Presentation, Section
from ...results.runs import Runs

_DECISIONS: dict[str, Decision] = {"pass": "pass", "fail": "fail"}  # any other result is inconclusive


class CheckResult(JsonStruct, frozen=True):
    """What one check found."""

    name: str
    result: str  # pass, fail, unsupported or skipped
    evidence: str
    requests: int


class CheckResults(list[CheckResult]):
    """Each check's result, with the `verdict` on them all and its `problems`."""

    def __init__(self, checks: Sequence[CheckResult], judgement: Verdict) -> None:
        super().__init__(checks)
        self.verdict, self.problems = judgement.verdict, judgement.problems


class CheckedEndpoint(Runs):
    """An endpoint's checks, with the run that holds their requests. It passes if some check does, and none fails."""

    def __init__(self, run: Run, checks: Sequence[CheckResult]) -> None:
        self.checks = list(checks)
        reasons = [Reason(c.name, _DECISIONS.get(c.result, "inconclusive"), c.evidence, runs=[run.id]) for c in checks]
        judged = [reason for reason in reasons if reason.verdict != "inconclusive"] or reasons
        verdict = decide(server_of(run), {}, judged, [r for r in reasons if r not in judged])
        failed = ", ".join(check.name for check in checks if check.result == "fail")
        what = failed or ("no check failed" if verdict.verdict == "pass" else "no check could tell")
        counts = ", ".join(f"{count} {result}" for count, result in self._counts()) or "none ended"
        decision = verdict.verdict or "inconclusive"
        message = f"{OPENINGS[decision]}: {what} ({counts}). The requests are in run {run.id}."
        super().__init__([run], msgspec.structs.replace(verdict, verdict=decision, message=message))

    def _counts(self) -> list[tuple[str, str]]:
        return [(str(count), result) for result, count in Counter(check.result for check in self.checks).items()]

    def evidence(self) -> dict[str, Any]:
        return {"checks": [check.to_dict() for check in self.checks], "run_id": self[0].id} | super().evidence()

    def presentation(self, *, all_percentiles: bool = False) -> Presentation:
        width = max((len(check.name) for check in self.checks), default=0) + 2
        pairs = [(f"{c.name:{width}}{'FAIL' if c.result == 'fail' else c.result}", c.evidence) for c in self.checks]
        return Presentation(self.judgement, [Section("", [Facts(pairs)])], numbers=self._counts())
