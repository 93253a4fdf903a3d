"""The replies of a fidelity test side by side, and where their tokens part."""

import json
import math
from typing import Any, NamedTuple

from ....analysis.run import server_of
from ....plugin import Logprob
from ....report.cells import kl_text
from ....report.dialogue import question_in
from ...fidelity import divergence
from ...fidelity.judgement import Greedy, shared_length
from ...fidelity.recording import Recording
from ...fidelity.result import stored_fidelity
from .base import Opened

_SIZE, _ALTERNATIVES = 20, 4


class Side(NamedTuple):
    """One side's reply: the text that both have, the token at which they part, and the rest."""

    opened: Opened
    shared: str
    token: str | None = None
    rest: str = ""
    likeliest: list[tuple[str, float, bool]] = []  # at that token: each, its probability, and whether it was chosen


class Pair(NamedTuple):
    """The replies to one prompt."""

    prompt: str
    sides: list[Side]
    place: int | None = None  # at which they part
    kl: float | None = None  # there


def reference_of(opened: Opened) -> str:
    """Return the run that a candidate was tested against, if its database has that."""
    fidelity = stored_fidelity(opened.selection)
    loads, store = fidelity.levels or [fidelity] if fidelity else [], opened.database.store
    at_load = next((at_load for at_load in loads if at_load.candidate_run == opened.run_id), None)
    if not (at_load and store.states(at_load.reference_run)):
        return ""
    # The same id in another database is told apart by its server.
    is_here = at_load.reference_server in ("", server_of(store.runs(at_load.reference_run)[0]))
    return opened.database.reference(at_load.reference_run) if is_here else ""


def _replies(opened: Opened) -> dict[str, Greedy]:
    run = opened.selection.rows[0]
    return Recording(opened.database.store, [run]).replies(run)


def _likeliest(position: Logprob) -> list[tuple[str, float, bool]]:
    ranked = sorted(position.top, key=lambda entry: -entry[1])[:_ALTERNATIVES]
    return [
        (json.dumps(token, ensure_ascii=False), math.exp(min(0, p)), token == position.token) for token, p in ranked
    ]


def _side(opened: Opened, reply: Greedy, place: int) -> Side:
    tokens = [position.token for position in reply.positions]
    if not tokens:
        return Side(opened, "", None, reply.text)
    if place >= len(tokens):
        return Side(opened, "".join(tokens), "")
    rest = "".join(tokens[place + 1 :])
    return Side(opened, "".join(tokens[:place]), tokens[place], rest, _likeliest(reply.positions[place]))


def _pair(sides: list[tuple[Opened, Greedy]]) -> Pair:
    reference, candidate = sides[0][1], sides[-1][1]
    prompt, place = question_in(candidate.prompt), shared_length(reference, candidate)
    if reference.text == candidate.text:
        return Pair(prompt, [Side(opened, reply.text) for opened, reply in sides])
    there = [*reference.positions[place : place + 1], *candidate.positions[place : place + 1]]
    kl = divergence.kl(*there) if len(there) == 2 and all(map(divergence.is_sound, there)) else None
    return Pair(prompt, [_side(opened, reply, place) for opened, reply in sides], place, kl)


def values(opened: Opened, reference: Opened | None) -> dict[str, Any]:
    """Return what the page of a run's replies shows. Beside a `reference`, those that part most sharply are first."""
    asked, sides = opened.asked, [(side, _replies(side)) for side in (reference, opened) if side]
    answered, text = sides[-1][1], asked.text("q").casefold()
    shared = [[(side, replies[key]) for side, replies in sides] for key in answered if key in sides[0][1]]
    pairs = [_pair(both) for both in shared if any(text in f"{r.prompt}\n{r.text}".casefold() for _, r in both)]
    pairs.sort(key=lambda pair: (pair.place is None, -(pair.kl or 0)))
    parted = [pair for pair in pairs if pair.place is not None]
    filters = [("all", "All", len(pairs)), *([("reply", "Another reply", len(parted))] if reference else [])]
    only = "reply" if asked.choice("only", ["all", "reply"]) == "reply" and reference else "all"
    pager = asked.pager(len(pairs := parted if only == "reply" else pairs), _SIZE)
    counts = {"total": len(answered), "unpaired": len(answered) - len(shared)}
    return {"pairs": pairs[pager.places], "filters": filters, "only": only, "pager": pager, "kl_text": kl_text} | counts
