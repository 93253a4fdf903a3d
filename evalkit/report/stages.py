"""A run's stages as a table, and its recovery from each surge in words."""

from ..analysis.run import RecoveryStatus, Run, StageResult
from ..load.stages import rises_after
from . import slo_verdict
from .cells import Cells, count, milliseconds, number, short_unit, table_of
from .presentation import Block, Grid, Prose, Section

_WORDS: dict[RecoveryStatus, str] = {
    "held": "0 s after {surge}: the SLO held all along",
    "recovered": "the SLO held again {seconds} s after {surge}",
    "in_a_pause": "the SLO held again at most {seconds} s after {surge}; in a pause no request shows when",
    "never": "none after {surge}: the SLO did not hold again before {end}",
    "too_few": "unknown after {surge}: too few requests followed before {end}",
    "no_slo": 'unknown after {surge}, as there is no SLO. Give one, such as --slo "ttft<=1s"',
    "unjudged": "unknown after {surge}, as the SLO could not be judged",
}
_CELLS = {"held": "0", "recovered": "{}", "in_a_pause": "<{}", "never": "never", "too_few": "unsure"}


def recovery_lines(run: Run) -> list[str]:
    """Return a sentence on the recovery from each surge. Without a verdict, one stands for all."""
    lines = []
    for index, stage in enumerate(run.stages):
        if status := stage.recovery_status:
            until = rises_after(run.rate_stages, index)[-1]
            end = "the last stage ended" if until == len(run.stages) else f"the rate rose in stage {until + 1}"
            end = end if run.stages[until - 1].complete else "the run was cut short"
            surge = "a surge" if status in ("no_slo", "unjudged") else f"stage {index + 1}"
            lines.append(_WORDS[status].format(seconds=number(stage.recovery), surge=surge, end=end))
    return list(dict.fromkeys(lines))


def recovery_cell(run: Run) -> str:
    """Return the seconds of a run's slowest recovery, or a word for why it has none."""
    if not (surges := [stage for stage in run.stages if stage.recovery_status in _CELLS]):
        return "-"
    worst = max(surges, key=lambda stage: (stage.recovery_status == "never", stage.recovery is None, stage.recovery))
    return _CELLS[worst.recovery_status or ""].format(number(worst.recovery))


def _cells(run: Run, place: int, stage: StageResult) -> Cells:
    rates, slo, failed = stage.throughput, stage.slo, stage.requests.failed
    row = {("Stage", ""): f"{place}{'' if stage.complete else '*'}", ("From", "s"): count(stage.start)}
    row["Rate", short_unit(run)] = f"{stage.rate:g}"
    row["OK", ""] = f"{stage.requests.ok:,}"
    row["Fail", ""] = f"{failed:,}" if run.requests.failed else "-"
    row["Unsent", ""] = f"{stage.unsent_requests:,}" if run.unsent_requests else "-"
    row["Out", "tok/s"] = number(rates.output_tokens) if rates and run.generates else "-"
    row["Inputs", "/s"] = number(rates.inputs) if rates and not run.generates else "-"
    row["Delay", "p99 ms"] = milliseconds(stage.send_delay, "p99") if run.concurrency else "-"
    row["TTFT", "p50 ms"], row["TTFT", "p99 ms"] = milliseconds(stage.ttft), milliseconds(stage.ttft, "p99")
    row["TPOT", "p50 ms"] = milliseconds(stage.tpot)
    row["Latency", "p50 ms"] = "-" if run.concurrency and run.ttft else milliseconds(stage.latency)  # for room
    row["SLO", "met %"] = slo_verdict.attainment(slo.attainment if slo else None)
    row["", ""] = slo_verdict.mark(slo)
    return row


def stages_section(run: Run) -> Section:
    """Return a table with a row for each stage."""
    rows = table_of([_cells(run, place, stage) for place, stage in enumerate(run.stages, 1)])
    note = "Throughput is what was delivered within a stage. The rest is of the requests that fell due in it."
    blocks: list[Block] = [Grid(rows, text_columns=()), Prose(note, "note")]
    if not run.stages[-1].complete:
        blocks.append(Prose("* the run was cut short, so this stage may lack its slowest requests", "note"))
    return Section("", blocks)
