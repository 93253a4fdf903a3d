"""A fidelity result as text."""

import json
from itertools import zip_longest

from ..commands.fidelity.judgement import Divergence, Fidelity, kl_text
from .cells import clip, grid, percent, plural
from .terminal import wrap

_BOUND = "KL is in nats for each position. It covers only the likeliest tokens, so it is a lower bound."


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _row(level: Fidelity) -> list[str]:
    kl = level.kl
    interval = f"{kl_text(kl.low)}..{kl_text(kl.high)}" if kl and kl.low is not None and kl.high is not None else "-"
    cells = [str(level.candidate_run), str(level.concurrency or "-"), kl_text(kl.mean) if kl else "-", interval]
    return [
        *cells,
        percent(level.top1_agreement),
        f"{level.identical}/{level.prompts}",
        f"{level.positions:,}",
        level.verdict,
    ]


def side_by_side(found: Divergence) -> list[list[str]]:
    rows = [["Reference", "%", "Candidate", "%"]]
    for pair in zip_longest(found.reference, found.candidate):
        rows.append(
            [cell for own in pair for cell in ([clip(_quoted(own[0]), 24), percent(own[1])] if own else ["", ""])]
        )
    return rows


def title(found: Divergence) -> str:
    place = f"after {_quoted(found.before)}" if found.position else "at its start"
    return f"KL {found.kl:.2g} in the reply to {_quoted(clip(found.prompt, 50))}, {place}"


def rows(found: Fidelity) -> list[list[str]]:
    return [
        ["Run", "Load", "KL", "95%", "Same top", "Identical", "Positions", ""],
        ["", "", "mean", "interval", "token %", "replies", "", ""],
        *map(_row, found.levels or [found]),
    ]


def sides(found: Fidelity) -> list[str]:
    return [
        f"Reference: run {found.reference_run}, {clip(found.reference_server, 400)}",
        f"Candidate: {clip(found.candidate_server, 400)}",
    ]


def method(found: Fidelity) -> str:
    sentences = [_BOUND]
    if found.scored:
        sentences.append("Where the replies differ, the candidate scored the rest of the reference's.")
    else:
        sentences.append("Replies are compared up to the first token that differs.")
    if found.skipped:
        sentences.append(f"It leaves out {plural(found.skipped, 'prompt')} with no usable log probabilities.")
    return " ".join(sentences)


def as_text(found: Fidelity) -> str:
    lines = [
        wrap(found.message),
        "",
        *(wrap(line, "  ", "") for line in sides(found)),
        "",
        *grid(rows(found), left=()),
        wrap(method(found)),
    ]
    for own in found.worst:
        lines += ["", wrap(title(own), "  ", ""), *(f"    {line}" for line in grid(side_by_side(own), left=(0, 2)))]
    return "\n".join(lines)
