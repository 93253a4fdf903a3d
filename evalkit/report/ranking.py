"""A ranking and a sizing as they are shown."""

from collections.abc import Callable, Sequence

from ..analysis.capacity import first_to_miss
from ..analysis.load_names import load_name
from ..analysis.ranking import DROPPED, FAILED, MISSED, NOT_RUN, REJECTED, Entry, Ranking
from ..analysis.sizing import Sizing
from . import perplexity
from .cells import Cells, clip, count, keep_end, kl_text, load_cell, number, percent, table_of
from .explanation import why
from .presentation import Chart, Curve, Grid, Linked, Prose, Section

_WORDS = {DROPPED: "dropped", REJECTED: "rejected", MISSED: "no pass", FAILED: "failed", NOT_RUN: "not run"}
_DROPPED = "A setting that is dropped or rejected was measured only roughly, and may do up to a quarter better."
_REMATCH = "The leaders were close, so they were measured again in alternation, which cancels the machine's drift."
_NO_PASS = "A setting with no pass is shown at its lightest load."
_PARETO = (
    "Each point is a load, with its concurrency or rate. Up and to the right is better. A hollow point failed, and is "
    "not on the front."
)
_LOG_LINES = 5
_SETTING_WIDTH = 20  # of the column for each name of a tuning's grid


def _word(ranking: Ranking, entry: Entry) -> str:
    if entry is ranking.winner or entry.name in ranking.tied:
        return "tie" if ranking.tied else "best"
    return _WORDS.get(entry.status, "")


def outcome(entry: Entry) -> str:
    """Return how one setting did, in a sentence."""
    if entry.reason:
        return f"{_WORDS[entry.status]}. {entry.reason}"
    speed = f"{number(entry.goodput_per_gpu)} requests/s for each GPU, at {entry.load}"
    return f"{speed}; dropped, since it cannot win." if entry.status == DROPPED else f"{speed}."


def ranking_sections(ranking: Ranking, curves: Sequence[Curve]) -> list[Section]:
    """Return a ranking's table, its chart, and why any entry cannot win."""
    slos = {c.name: ", ".join(next((run.slo.targets for run in c.runs if run.slo), ())) for c in curves if c.runs}
    notes = [f"The SLO is {slo}." for slo in set(slos.values()) if slo]
    if len(set(slos.values())) > 1:
        notes = [f"The SLO of {clip(name, 200)} is {slo or 'none'}." for name, slo in slos.items()]
    sections = [Section("", [_table(ranking), *(Prose(note, "note") for note in notes)])]
    if any(entry.run for entry in ranking.ranking):
        sections.append(Section("Throughput against each user's speed", [Chart("pareto", curves, _PARETO)]))
    missed = [(curve.name, run) for curve in curves if (run := first_to_miss(curve.runs)) and run.cause_of_miss]
    whys = [f"{clip(name, 200)} misses the SLO at {load_name(run)}: {why(run)}" for name, run in missed]
    sections.append(Section("", [Prose(text, "note") for text in whys]))
    for text, log in _footnotes(ranking):
        lines = [f"| {clip(line, 200)}" for line in (log or "").splitlines()[-_LOG_LINES:] if line.strip()]
        sections.append(Section("", [Prose(text, "note"), *([Prose("\n".join(lines), "verbatim")] if lines else [])]))
    return sections


def ranking_numbers(ranking: Ranking, sizing: Sizing | None, has_slo: bool) -> list[tuple[str, str]]:
    """Return the winner's key numbers."""
    if not (winner := ranking.winner):
        return []
    numbers = [(number(winner.goodput_per_gpu), "requests/s for each GPU" + (", within the SLO" if has_slo else ""))]
    if sizing and sizing.runs:
        numbers += sizing_numbers(sizing)
    elif winner.tokens_per_gpu:
        numbers.append((number(winner.tokens_per_gpu), "output tokens/s for each GPU"))
    if winner.tokens_per_user and len(numbers) < 5:
        numbers.append((number(winner.tokens_per_user), "tokens/s for each user"))
    return numbers


def _table(ranking: Ranking) -> Grid:
    def cells(entry: Entry) -> Cells:
        names = {key: _short(value) for key, value in entry.setting.items()} or {"Name": clip(entry.name, 40)}
        load = load_cell(entry.concurrency, entry.rate, "/s")
        return {
            ("#", ""): f"{entry.rank or ''} {_word(ranking, entry)}".strip(),
            **{(clip(key, _SETTING_WIDTH), " "): text for key, text in names.items()},
            ("GPUs", ""): str(entry.gpus) if several_sizes and "gpus" not in names else "-",
            ("Load", ""): Linked(load, entry.run) if entry.run and entry.setting else load,
            ("Goodput", "req/s/GPU"): number(entry.goodput_per_gpu),
            ("Output", "tok/s/GPU"): number(entry.tokens_per_gpu),
            ("User", "tok/s"): number(entry.tokens_per_user),
            ("TTFT", "p99 ms"): number(entry.ttft_p99, 1e3),
            ("KL", ""): "-" if entry.kl is None else kl_text(entry.kl),
            ("Score", "%"): percent(entry.score),
            ("Perplexity", ""): perplexity.text(entry.perplexity),
        }

    several_sizes = len({entry.gpus for entry in ranking.ranking if entry.status != NOT_RUN}) > 1
    best = [row for row, entry in enumerate(ranking.ranking, 2) if _word(ranking, entry) in ("best", "tie")]
    text_columns = range(1 + max(1, len(ranking.ranking[0].setting)))
    return Grid(table_of([cells(entry) for entry in ranking.ranking]), 2, text_columns, best)


def _short(value: object) -> str:
    """Return the value of a setting as a cell."""
    text = " ".join(map(str, value)) if isinstance(value, list) else str(value)
    return keep_end(text, _SETTING_WIDTH) if text else "(none)"


def _footnotes(ranking: Ranking) -> list[tuple[str, str | None]]:
    """Return each footnote with any server's log. A reason that several entries share is given once."""
    names: dict[tuple[str, str | None], list[str]] = {}
    for entry in ranking.ranking:
        if entry.reason:
            names.setdefault((entry.reason, entry.log), []).append(entry.name)
    items = [(f"{'; '.join(sharing)}: {reason}", log) for (reason, log), sharing in names.items()]
    is_rough = any(entry.setting and entry.run and entry.status in (DROPPED, REJECTED) for entry in ranking.ranking)
    notes = {_DROPPED: is_rough, _REMATCH: any(entry.rematch for entry in ranking.ranking)}
    notes[_NO_PASS] = any(entry.run and entry.status == MISSED for entry in ranking.ranking)
    return [*items, *((note, None) for note, applies in notes.items() if applies)]


def _money(amount: float) -> str:
    return f"{amount:.3g}" if amount < 1 else f"{amount:,.2f}"


def sizing_numbers(sizing: Sizing) -> list[tuple[str, str]]:
    """Return a sizing's key numbers, each with what it is."""
    load = f"{sizing.expected_rate or 0:g} {sizing.rate_unit}/s"
    items: list[tuple[float | None, Callable[[float], str], str]] = [
        (sizing.tokens_per_gpu, number, "output tokens/s for each GPU"),
        (sizing.gpus_needed, count, f"GPUs for {load}"),
        (sizing.cost_per_million_output_tokens, _money, "cost of a million output tokens"),
        (sizing.cost_per_thousand_requests, _money, "cost of a thousand requests"),
        (sizing.cost_per_hour, _money, "cost of those GPUs for an hour"),
    ]
    return [(shown(value), label) for value, shown, label in items if value]


def sizing_section(sizing: Sizing | None) -> Section:
    """Return a sizing with its assumptions. Any command in it stays on one line, to be copied."""
    if sizing is None:
        return Section("", [])
    command = [Prose(sizing.command, "verbatim")] if sizing.command else []
    numbers = [Grid(sizing_numbers(sizing), 0, [1])] if sizing_numbers(sizing) else []
    assumptions = [Prose(f"Assumptions. {' '.join(sizing.assumptions)}", "note")] if sizing.assumptions else []
    return Section("", [Prose(sizing.message), *command, *numbers, *assumptions])
