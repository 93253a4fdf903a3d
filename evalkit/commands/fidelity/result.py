"""The result of `fidelity`: its verdict, and how it is shown."""

import json
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import msgspec

from ...analysis.run import Run
from ...analysis.verdict import Reason, Verdict, as_doubts, decide, run_faults
from ...report.cells import clip, kl_text, percent, plural
from ...report.presentation import Facts, Grid, Presentation, Prose, Section
from ...report.tables import run_cell
from ...results.runs import Runs
from ...results.selection import Selection
from .judgement import Divergence, Fidelity

_BOUND = "KL is in nats for each position. It covers only the likeliest tokens, so it is a lower bound."


class FidelityResult(Runs):
    """A test of fidelity, with the runs that it made. It has no `fidelity` if it only recorded a reference."""

    def __init__(self, runs: Sequence[Run], fidelity: Fidelity | None) -> None:
        verdict = Verdict()
        if fidelity:
            reasons = [_reason(at_load) for at_load in fidelity.levels or [fidelity]]
            verdict = decide(fidelity.candidate_server, {"max_kl": fidelity.max_kl}, reasons)
            verdict = msgspec.structs.replace(verdict, message=fidelity.message)
        super().__init__(runs, verdict.with_faults(as_doubts(run_faults(runs))))
        self.fidelity = fidelity

    def evidence(self) -> dict[str, Any]:
        return {"fidelity": self.fidelity and self.fidelity.to_dict()} | super().evidence()

    def presentation(self, *, all_percentiles: bool = False) -> Presentation:
        if fidelity := self.fidelity:
            kl, agreement = fidelity.kl, f"{percent(fidelity.top1_agreement)}%"
            numbers = [(kl_text(kl.mean), "mean KL"), (agreement, "same top token")] if kl else []
            return Presentation(self.judgement, _sections(fidelity), numbers=numbers)
        if self.verdict or not self:
            return super().presentation()
        run = self[0]
        failed = f", and {run.requests.failed} failures," if run.requests.failed else ""
        text = f"Recorded {run.requests.ok} replies of {clip(run.model or 'the model', 200)}{failed} as run {run.id}."
        section = Section("", [Prose(f"{text} Next: evalkit fidelity {run.name or run.id} URL")])
        return Presentation(self.judgement, [section], summary=text)


def stored_fidelity(selection: Selection) -> Fidelity | None:
    """Return what the command of these runs found, if it compared two sides."""
    return msgspec.convert(selection.findings.get("fidelity"), Fidelity | None)


def _reason(at_load: Fidelity) -> Reason:
    runs, kl = [at_load.reference_run, at_load.candidate_run], at_load.kl.mean if at_load.kl else None
    where = f"concurrency {at_load.concurrency}"
    return Reason("kl", at_load.verdict, at_load.message, where, runs, kl, at_load.max_kl)


def _sections(fidelity: Fidelity) -> list[Section]:
    reference = f"run {fidelity.reference_run}" if fidelity.reference_run else "in another database"
    sides = [
        ("Reference", f"{reference}, {clip(fidelity.reference_server, 400)}"),
        ("Candidate", clip(fidelity.candidate_server, 400)),
    ]
    rows = [
        ["Run", "Load", "KL", "95%", "Same top", "Identical", "Positions", ""],
        ["", "", "mean", "interval", "token %", "replies", "", ""],
        *map(_row, fidelity.levels or [fidelity]),
    ]
    table = Section("", [Grid(rows, text_columns=()), Prose(_method(fidelity), "note")])
    return [Section("", [Facts(sides)]), table, *map(_divergence, fidelity.worst)]


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _row(at_load: Fidelity) -> list[str]:
    kl = at_load.kl
    interval = f"{kl_text(kl.low)}..{kl_text(kl.high)}" if kl and kl.low is not None and kl.high is not None else "-"
    cells = [
        run_cell(at_load.candidate_run),
        str(at_load.concurrency or "-"),
        kl_text(kl.mean) if kl else "-",
        interval,
    ]
    counts = [f"{at_load.identical}/{at_load.prompts}", f"{at_load.positions:,}"]
    return [*cells, percent(at_load.top1_agreement), *counts, at_load.verdict]


def _divergence(worst: Divergence) -> Section:
    rows = [["Reference", "%", "Candidate", "%"]]
    for pair in zip_longest(worst.reference, worst.candidate):
        rows.append(
            [cell for top in pair for cell in ([clip(_quoted(top[0]), 24), percent(top[1])] if top else ["", ""])]
        )
    place = f"after {_quoted(worst.before)}" if worst.position else "at its start"
    title = f"KL {worst.kl:.2g} in the reply to {_quoted(clip(worst.prompt, 50))}, {place}"
    return Section("", [Prose(title), Grid(rows, 1, (0, 2))])


def _method(fidelity: Fidelity) -> str:
    sentences = [_BOUND]
    if fidelity.scored:
        sentences.append("Where the replies differ, the candidate scored the rest of the reference's.")
    else:
        sentences.append("Replies are compared up to the first token that differs.")
    if fidelity.skipped:
        sentences.append(f"It leaves out {plural(fidelity.skipped, 'prompt')} with no usable log probabilities.")
    return " ".join(sentences)
