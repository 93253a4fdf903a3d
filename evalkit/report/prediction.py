"""A prediction as tables: its ranges, and beside them what was measured."""

from collections.abc import Iterator, Sequence

from ..analysis.load_names import load_name
from ..analysis.prediction import RANGED, PredictedCapacity, PredictedRun, Prediction, ranged_values
from ..analysis.run import Interval, Run
from ..analysis.searches import lengths_name
from ..analysis.slo_result import Search
from .cells import Cells, clip, count, listed, number, plural, table_of
from .presentation import Block, Grid, Prose, Section

_BRIEF = ("throughput.output_tokens", "ttft.p50", "ttft.p99", "tpot.p50", "recovery")  # where there are several loads
_SHORTER = 0.9  # times the replies' cap, which a prediction takes them to reach


def span(interval: Interval, scale: float = 1.0) -> str:
    """Return a range in words, or a dash if it is only its value."""
    if interval.low == interval.high:
        return "-"
    shown = count if isinstance(interval.value, int) else number
    return f"{shown(interval.low * scale)} to {shown(interval.high * scale)}"


def _beside(interval: Interval, measured: float | None, scale: float = 1.0) -> Cells:
    shown = count if isinstance(interval.value, int) else number
    cells = {("Predicted", ""): shown(interval.value * scale), ("Range", ""): span(interval, scale)}
    is_outside = measured is not None and interval.low < interval.high and not interval.low <= measured <= interval.high
    cells["Measured", ""] = shown(measured and measured * scale)
    cells["Error", ""] = f"{interval.value / measured - 1:+.1%}" if measured else "-"
    return cells | {("", " "): "outside" if is_outside else "" if measured is not None else "-"}


def _grid(rows: Sequence[Cells], text_columns: int) -> Grid:
    """Return a table with one line of heading."""
    heading, _, *body = table_of(rows)
    return Grid([heading, *body], 1, range(text_columns))


def _metric_rows(predicted: PredictedRun, run: Run, is_one: bool) -> Iterator[Cells]:
    measured, label = {} if run.is_predicted else ranged_values(run), "-" if is_one else str(run.id)
    for name, interval in predicted.metrics.items():
        if is_one or name in _BRIEF:
            metric, unit, scale = RANGED[name]
            cells = {("Run", ""): label, ("Metric", ""): f"{metric}, {unit}"}
            yield cells | _beside(interval, measured.get(name), scale)
            label = label if is_one else ""


def _capacity_row(capacity: PredictedCapacity, answer: Search | None) -> Cells:
    lengths = {("Highest load at", ""): lengths_name(capacity.input_tokens, capacity.output_tokens)}
    # A search that began at the prediction is no test of it, so it gets no error.
    return lengths | _beside(capacity.best, answer.best if answer else None) | {("Error", ""): "-"}


def _notes(prediction: Prediction, pairs: Sequence[tuple[PredictedRun, Run]], is_measured: bool) -> Iterator[str]:
    if is_measured and prediction.capacities:
        yield "The search began at the predicted load, and keeps that if the server bears it out."
        if any(one.beyond for one in prediction.runs):
            yield "The predicted answer lies beyond what the profile covered."
    if prediction.error is None:
        yield "There is no range, since this profile was not measured by `evalkit profile`, and so has no known error."
    else:
        yield f"A range allows the server to be {prediction.error:.0%} slower or faster than the profile."
    for predicted, run in pairs:
        if predicted.beyond:
            where = f"At {load_name(run)}, it" if run.is_predicted else f"In run {run.id}, the prediction"
            yield (
                f"{where} goes beyond what the profile covered: {listed(predicted.beyond)}. Its ranges allow twice "
                "as much, but the server may have a limit there that the profile never reached."
            )
        if predicted.may_not_recover:
            yield "At the slow end of its range, the SLO does not hold again after the surge."
        cap, made = run.output_tokens, run.completion_tokens
        if cap and made and made.mean < _SHORTER * cap:
            yield f"The replies of run {run.id} had {made.mean:,.0f} tokens on average, and not the predicted {cap:,}."
    if prediction.assumptions:
        yield f"Assumptions. {' '.join(prediction.assumptions)}"


def prediction_sections(prediction: Prediction, runs: Sequence[Run], answers: Sequence[Search]) -> list[Section]:
    """Return a prediction's tables. `runs` and `answers` are its own, or those that were measured beside it."""
    is_measured = not runs[0].is_predicted
    by_place = {(run.step, run.repeat): run for run in runs if run.status == "complete"}
    # A measured search tries other loads than the predicted one, so only their answers can be compared.
    comparable = [] if is_measured and prediction.capacities else prediction.runs
    pairs = [(one, by_place[one.step, one.repeat]) for one in comparable if (one.step, one.repeat) in by_place]
    blocks: list[Block] = []
    if prediction.capacities and answers and (is_measured or len(answers) > 1):
        given = answers if is_measured else [None] * len(answers)
        blocks.append(_grid(list(map(_capacity_row, prediction.capacities, given)), 1))
    elif pairs and (is_measured or prediction.error):
        is_one = len(pairs) == 1
        blocks.append(_grid([row for pair in pairs for row in _metric_rows(*pair, is_one)], 1 if is_one else 2))
    elif is_measured:
        return []
    pool = f", for {plural(prediction.replicas, 'replica')}" if prediction.replicas > 1 else ""
    at = " at that load" if blocks and not is_measured and len(answers) == 1 else ""
    notes = [Prose(note, "note") for note in dict.fromkeys(_notes(prediction, pairs, is_measured))]
    return [Section(f"Predicted{at} by the profile {clip(prediction.profile, 60)}{pool}", [*blocks, *notes])]
