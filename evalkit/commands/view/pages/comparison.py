"""Several results together: two compared, more ranked, or a name's history."""

from collections.abc import Sequence
from dataclasses import replace

from ....analysis.comparison import Comparison, Criteria
from ....analysis.verdict import Verdict
from ....errors import EvalkitError
from ....report.cells import listed
from ....report.presentation import Presentation
from ....results.comparing import history_of
from ....results.selection import Selection
from ....store.rows import FIDELITY, SCORING
from ...fidelity import FidelitySettings
from ...fidelity.measure import compare_sides
from ...fidelity.result import FidelityResult
from ...fidelity.stored_sides import stored_side
from ...history.result import history_sections
from ...report.page import Part, of_servers
from .base import Asked, Heading, Opened, Page

_MOST = 50  # results in a ranking; each is read whole
Steps = list[tuple[str, str]]


def _sides(asked: Asked) -> list[tuple[str, Opened]]:
    """Return the runs to compare, each after its reference. Of those that were ticked, the earliest is first."""
    references = list(dict.fromkeys(asked.query.getall("of", []) or asked.query.getall("tick", [])))
    if not 2 <= len(references) <= _MOST:
        raise EvalkitError(f"Tick two runs in the list to compare them, or up to {_MOST} to rank them.")
    sides = []
    for reference in references:
        database, selection = asked.site.select(reference)
        if any(run.status == "running" for run in selection.rows):
            raise EvalkitError(f"{selection.label} is still running, and lacks its slowest requests. Wait for its end.")
        if len(asked.site.databases) > 1:
            selection = replace(selection, label=f"{selection.label} of {database.store.name}")
        sides.append((reference, Opened(asked, database, database.summarized(selection))))
    if "of" not in asked.query:
        sides.sort(key=lambda side: side[1].selection.rows[0].started_at)
    return sides


def _beside(baseline: Opened, baseline_run: int, candidate: Opened, candidate_run: int, only: str = "") -> str:
    return candidate.url("samples", candidate_run, beside=baseline.database.reference(baseline_run), only=only)


def _fidelity(reference: Opened, candidate: Opened) -> tuple[Presentation, Steps]:
    sides = [
        stored_side(side.selection, is_candidate=side is candidate, is_tested=side is candidate)
        for side in (reference, candidate)
    ]
    fidelity = compare_sides(sides, FidelitySettings.declared()["max_kl"].default)
    assert fidelity
    address = _beside(reference, fidelity.reference_run, candidate, fidelity.candidate_run)
    return FidelityResult([], fidelity).presentation(), [("Where the tokens part", address)]


def _of_loads(sides: Sequence[Opened], parts: Sequence[Part], remarks: list[str]) -> tuple[Presentation, Steps]:
    if others := [part.selection.label for part in parts if not part.is_one_server]:
        raise EvalkitError(
            f"{listed(others)} cannot be compared with these. Tick load tests or evals, or two fidelity runs. An A/B "
            "test, a tuning and a table of capacities have their comparisons on their own pages."
        )
    shown, steps = of_servers(parts, Criteria(), remarks.append), []
    if not isinstance(shown.verdict, Comparison):
        warnings = [f"{part.selection.label}: {warning}" for part in parts for warning in part.shown.warnings]
        return shown._replace(warnings=warnings), []
    for load in (load for load in shown.verdict.levels if load.accuracy):
        address = _beside(sides[0], load.baseline_runs[0], sides[1], load.candidate_runs[0], "score")
        steps.append((f"Samples that differ at {load.name}", address))
    return shown, steps


def page(asked: Asked) -> Page:
    """Return the comparison of two results, or the ranking of more, as `evalkit report` gives it."""
    site, (references, sides) = asked.site, zip(*_sides(asked), strict=True)
    parts, remarks = [Part.of(side.selection) for side in sides], list[str]()
    if len(sides) == 2 and all(run.kind in (FIDELITY, SCORING) for side in sides for run in side.selection.rows):
        roles, (shown, steps) = ["Reference", "Candidate"], _fidelity(*sides)
    else:
        shown, steps = _of_loads(sides, parts, remarks)
        roles = ["Baseline", "Candidate"] if isinstance(shown.verdict, Comparison) else []
    if roles:
        steps.append(("Swap the sides", site.url("compare", of=references[::-1])))
    name = "A comparison" if roles else f"A ranking of {len(parts)}"
    listed_sides = [
        (roles[place] if roles else "", part, site.url(f"runs/{reference}"))
        for place, (reference, part) in enumerate(zip(references, parts, strict=True))
    ]
    values = {"heading": Heading(name, "", [("Runs", site.url(""))]), "shown": shown, "remarks": remarks}
    values |= {"steps": steps, "sides": listed_sides}
    return Page("comparison.html", name, values, sides[-1].link, any(side.is_live for side in sides))


def history_page(asked: Asked) -> Page:
    """Return the history of the commands that share a run's name."""
    database, selection = asked.site.select(asked.text("of"))
    if not (name := selection.rows[0].name):
        raise EvalkitError("A history is of commands that share a --name, and this one has none.")
    history = history_of(Selection(database.store, database.store.runs(name, every=True), name, name), Criteria())
    heading = Heading(f"History of {name}", "", [("Runs", asked.site.url("", db=database.place or None))])
    values = {"heading": heading, "shown": Presentation(Verdict(), history_sections(history)), "remarks": []}
    link = Opened(asked, database, selection).link
    return Page("comparison.html", heading.name, values | {"steps": [], "sides": []}, link)
