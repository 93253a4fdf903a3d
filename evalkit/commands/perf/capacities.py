"""The table of capacities that a search at each of several lengths gives, and how it is shown."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import asdict

from ...analysis.capacity import capacity
from ...analysis.grouping import grouped
from ...analysis.run import Run
from ...analysis.searches import LengthCapacity, LengthSearch, lengths_name
from ...analysis.sizing import Sizing, sizing, unsized
from ...config.output import assumed_by
from ...report.cells import count, milliseconds, number, short_unit, table_of
from ...report.presentation import Block, Chart, Curve, Grid, Prose, Section
from .judgement import upheld
from .rate_search import rate_search

_LENGTHS = ("input_tokens", "output_tokens")
_NEAR = 0.05  # the fraction by which a mean length may differ from the one that was asked for, without a note
_CURVES_IN_A_CHART = 8  # as many as there are colours
_LEGEND, _EXPLAIN = "Load is the highest that passes.", " `evalkit explain` says why the next one missed."
_LIMITS = {
    "client": "Where the limit is the client, it was saturated, so the server may take more; add --workers to check.",
    "max_level": "Where the limit is max_level, no higher load was allowed; raise --max-level, --number or the limit "
    "on open files.",
}
_UNCONFIRMED = "An unconfirmed answer rests on few requests. Without --number and --duration, longer runs test it."
_CAPTION = "Each line is one search, with each load's last try. A ring marks its answer."

_Cells = dict[tuple[str, str], str]


def capacity_of(search: LengthSearch, runs: Sequence[Run], options: Mapping[str, Any]) -> LengthCapacity:
    """Return one row of the table, from those of a command's runs that the search made."""
    its_runs, search = search.its_runs(runs), search.settled(runs)
    fields = asdict(answer := upheld(search, its_runs))
    if best := capacity(its_runs, answer):
        fields |= {name: getattr(best.runs[0], name) for name in ("ttft", "tpot", "latency")}
        fields["requests_per_second"] = best.requests * best.replicas
        fields["output_tokens_per_second"] = best.output_tokens and best.output_tokens * best.replicas
        fields["sizing"] = sizing(its_runs, answer, assumed_by(options), _rate_search([search], options))
    return LengthCapacity(**fields)


def overall_sizing(runs: Sequence[Run], options: Mapping[str, Any]) -> Sizing | None:
    """Return the sizing of the whole command, if one was asked for. It has no numbers, and says where they are."""
    if not (runs and any(assumed := assumed_by(options))):
        return None
    return unsized("each pair of lengths has its own, in `searches`.", runs[0].rate_unit, assumed)


def _rate_search(searches: Sequence[LengthSearch], options: Mapping[str, Any]) -> str:
    """Return the command that searches for a rate at these lengths. Stored options have only the last run's."""
    lengths = {name: list(dict.fromkeys(getattr(one, name) for one in searches)) for name in _LENGTHS}
    return rate_search({**options, **{name: values for name, values in lengths.items() if options.get(name)}})


def capacity_blocks(rows: Sequence[LengthCapacity], runs: Sequence[Run]) -> list[Block]:
    """Return the table of capacities, with its notes."""
    is_measured = not runs[0].is_predicted
    notes = [_LEGEND + _EXPLAIN * is_measured]
    notes += [text for limit, text in _LIMITS.items() if any(row.limit == limit for row in rows)]
    if is_measured and any(row.best_run and not row.confirmed for row in rows):
        notes.append(_UNCONFIRMED)
    for message, alike in grouped([row for row in rows if not row.best_run], lambda row: row.message).items():
        notes.append(f"At {'; '.join(row.lengths for row in alike)}: {message}")
    notes += filter(None, (_other_lengths(row, run) for row in rows for run in runs if run.id == row.best_run))
    left_out = {} if is_measured else dict.fromkeys([("Confirmed", ""), ("Run", "")], "-")
    table = table_of([_cells(row, short_unit(runs[0])) | left_out for row in rows])
    words = [place for place, heading in enumerate(table[0]) if heading in ("Confirmed", "Limit")]
    return [Grid(table, text_columns=words), *(Prose(note, "note") for note in notes)]


def _length_cells(row: LengthCapacity) -> _Cells:
    return {("In", "tok"): count(row.input_tokens), ("Out", "tok"): count(row.output_tokens)}


def _cells(row: LengthCapacity, unit: str) -> _Cells:
    answer = f"{row.best:g}" if row.best else "none" if row.limit else "?"
    return _length_cells(row) | {
        ("Load", unit if row.variable == "rate" else ""): answer,
        ("Req", "/s"): number(row.requests_per_second),
        ("Out", "tok/s"): number(row.output_tokens_per_second),
        ("TTFT", "p50 ms"): milliseconds(row.ttft),
        ("TTFT", "p99 ms"): milliseconds(row.ttft, "p99"),
        ("TPOT", "p50 ms"): milliseconds(row.tpot),
        ("Latency", "p50 ms"): "-" if row.ttft else milliseconds(row.latency),
        ("Confirmed", ""): "-" if not row.best_run else "yes" if row.confirmed else "no",
        ("Limit", ""): (row.cause or row.limit) if row.limit else "-",
        ("Run", ""): str(row.best_run or "-"),
    }


def _other_lengths(row: LengthCapacity, run: Run) -> str | None:
    """Return a note if the requests of an answer did not have the lengths that its row is labelled with."""
    asked = row.input_tokens, row.output_tokens
    means = [round(values.mean) if values else None for values in (run.prompt_tokens, run.completion_tokens)]
    if any(length and mean and abs(mean / length - 1) > _NEAR for length, mean in zip(asked, means, strict=True)):
        return f"At {row.lengths}, the requests had {lengths_name(*means)} on average."
    return None


def sizing_blocks(rows: Sequence[LengthCapacity], options: Mapping[str, Any]) -> list[Block]:
    """Return the GPUs and the cost at each pair of lengths, with what they assume."""
    sized = [(row.lengths, row.sizing) for row in rows if row.sizing]
    if not sized:
        return []
    blocks: list[Block] = [Grid(table_of(list(map(_sizing_cells, rows))), text_columns=())]
    if any(one.command for _, one in sized):
        why = "A concurrency gives no number of GPUs, since users who arrive at random queue more. --search rate does."
        blocks += [Prose(why), Prose(_rate_search(rows, options), "verbatim")]
    shared = [text for text in sized[0][1].assumptions if all(text in one.assumptions for _, one in sized)]
    blocks.append(Prose(f"Assumptions. {' '.join(shared)}", "note"))
    for lengths, one in sized:
        if others := [text for text in one.assumptions if text not in shared]:
            blocks.append(Prose(f"At {lengths}: {' '.join(others)}", "note"))
    return blocks


def _sizing_cells(row: LengthCapacity) -> _Cells:
    def cell(name: str) -> str:
        return number(getattr(row.sizing, name, None))

    return _length_cells(row) | {
        ("Out tok/s", "for a GPU"): cell("tokens_per_gpu"),
        ("Cost of 1M", "tokens out"): cell("cost_per_million_output_tokens"),
        ("Cost of 1k", "requests"): cell("cost_per_thousand_requests"),
        ("GPUs", "needed"): count(row.sizing.gpus_needed if row.sizing else None),
        ("Their cost", "an hour"): cell("cost_per_hour"),
    }


def curve_sections(rows: Sequence[LengthCapacity], runs: Sequence[Run]) -> list[Section]:
    """Return the charts of latency against throughput, with a curve for each search."""
    curves = [Curve(row.lengths, row.its_runs(runs), row) for row in rows if row.runs]
    groups = [curves[start : start + _CURVES_IN_A_CHART] for start in range(0, len(curves), _CURVES_IN_A_CHART)]
    return [Section("Latency against throughput", [Chart("sweep", group, _CAPTION) for group in groups])]
