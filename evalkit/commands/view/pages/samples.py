"""An eval's samples, alone or beside another run's."""

from collections.abc import Callable
from typing import NamedTuple

from ....analysis.load_names import describe_load
from ....errors import EvalkitError
from ....report import scores
from ....report.cells import clip
from ....report.dialogue import messages_in
from ....store.rows import FIDELITY, Json, RunRow
from . import tokens
from .base import Asked, Opened, Page

_SIZE, _MOST_OTHERS = 20, 100
_SEARCHED = ("sample_id", "subset", "prompt", "output", "reasoning", "reference", "prediction", "explanation", "error")
_ALONE: dict[str, tuple[str, Callable[[Json, Json], bool]]] = {
    "all": ("All", lambda row, _: True),
    "wrong": ("Wrong", lambda row, _: scores.is_miss(row)),
    "cut": ("Cut off", lambda row, _: bool(row["cut_off"])),
}
_PAIRED: dict[str, tuple[str, Callable[[Json, Json], bool]]] = {
    "score": ("Another score", lambda row, other: row["score"] != other["score"]),
    "worse": ("Worse", lambda row, other: None not in (row["score"], other["score"]) and row["score"] < other["score"]),
    "reply": ("Another reply", lambda row, other: row["output_hash"] != other["output_hash"]),
}


class Sample(NamedTuple):
    """One sample, with each side's reply. This run's is last."""

    row: Json
    sides: list[tuple[Opened, Json]]


def _others(opened: Opened) -> list[tuple[str, str]]:
    """Return the latest runs that were asked the same, each as its reference and its name."""
    shown, others = opened.selection.rows[0], list[tuple[str, str]]()

    def is_alike(run: RunRow) -> bool:
        return run.kind == shown.kind and (run.kind == FIDELITY or run.dataset == shown.dataset)

    for database in opened.asked.site.databases:
        for run in (run for entry in database.catalogue.entries() for run in entry.rows if is_alike(run)):
            load = describe_load(run.concurrency, run.rate, "requests")
            name = f"Run {run.id}: {clip(run.name or run.model, 40)}, {load}"
            if (database, run.id) != (opened.database, shown.id):
                others.append((database.reference(run.id), name + f", in {database.name}" * bool(database.place)))
    return others


def _matches(sample: Sample, text: str) -> bool:
    texts = (str(row[name] or "") for _, row in sample.sides for name in (*_SEARCHED, "tool_calls"))
    return any(text in one.casefold() for one in texts)


def page(asked: Asked) -> Page:
    """Return the samples that the address asks for. With `sample`, that one is shown in full."""
    opened = Opened.of(asked)
    run = opened.database.summarized(opened.selection).runs[0]
    if run.kind not in ("eval", FIDELITY):
        raise EvalkitError(f"Run {run.id} is neither an eval nor a fidelity test, so it has no samples.")
    beside = asked.query.get("beside", tokens.reference_of(opened) if run.kind == FIDELITY else "")
    other = Opened.of(asked, beside) if beside else None
    if other and other.selection.rows[0].kind != run.kind:
        raise EvalkitError(f"Run {other.run_id} is of another kind than run {run.id}. Choose one from the list.")
    others = [one for place, one in enumerate(_others(opened)) if place < _MOST_OTHERS or one[0] == beside]
    if run.kind == FIDELITY:
        values = tokens.values(opened, other)
        return opened.page("tokens.html", "Samples", run, others=others, beside=beside, other=other, **values)

    rows, filters = opened.database.samples(run.id), _ALONE | (_PAIRED if other else {})
    if other:
        theirs = {row["sample_id"]: (other, row) for row in other.database.samples(other.run_id)}
        samples = [Sample(row, [theirs[row["sample_id"]], (opened, row)]) for row in rows if row["sample_id"] in theirs]
    else:
        samples = [Sample(row, [(opened, row)]) for row in rows]
    unpaired, text, one = len(rows) - len(samples), asked.text("q").casefold(), asked.text("sample")
    samples = [sample for sample in samples if one in ("", sample.row["sample_id"]) and _matches(sample, text)]
    by_filter = {key: [s for s in samples if admits(s.row, s.sides[0][1])] for key, (_, admits) in filters.items()}
    only = asked.choice("only", _ALONE | _PAIRED, "all")
    samples = by_filter[only := only if only in filters else "all"]
    pager = asked.pager(len(samples), _SIZE)
    return opened.page(
        "samples.html",
        "Samples",
        run,
        samples=samples[pager.places],
        filters=[(key, label, len(by_filter[key])) for key, (label, _) in filters.items()],
        only=only,
        pager=pager,
        total=len(rows),
        unpaired=unpaired,
        others=others,
        beside=beside,
        is_one=bool(one),
        scores=scores,
        messages_in=messages_in,
    )
