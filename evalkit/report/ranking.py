"""A ranking and a sizing, in words and cells, for the console and the HTML page alike."""

from ..analysis.ranking import DROPPED, FAILED, MISSED, NOT_RUN, REJECTED, Entry, Ranking
from ..analysis.sizing import Sizing
from ..commands.fidelity.judgement import kl_text
from .cells import clip, grid, load_cell, number, percent, table_of
from .terminal import harmless, wrap

_WORDS = {DROPPED: "dropped", REJECTED: "rejected", MISSED: "no pass", FAILED: "failed", NOT_RUN: "not run"}
_DROPPED = "A setting that is dropped or rejected was measured only roughly, and may do up to a quarter better."
_REMATCH = "The leaders were close, so they were measured again in alternation, which cancels the machine's drift."
_NO_PASS = "A setting with no pass is shown at its lightest load."
_LOG_LINES = 5


def word(ranking: Ranking, entry: Entry) -> str:
    if entry is ranking.winner or entry.name in ranking.tied:
        return "tie" if ranking.tied else "best"
    return _WORDS.get(entry.status, "")


def outcome(entry: Entry) -> str:
    if entry.reason:
        return f"{_WORDS[entry.status]}. {entry.reason}"
    speed = f"{number(entry.goodput_per_gpu)} requests/s for each GPU, at {entry.load}"
    return f"{speed}; dropped, since it cannot win." if entry.status == DROPPED else f"{speed}."


def rows(ranking: Ranking, width: int) -> list[list[str]]:
    """With two rows of heading. A tuning has a column for each name of its grid, of at most `width`."""

    def cells(entry: Entry) -> dict[tuple[str, str], str]:
        names = {key: _short(value, width) for key, value in entry.setting.items()} or {
            "Name": clip(entry.name, 2 * width)
        }
        return {
            ("#", ""): f"{entry.rank or ''} {word(ranking, entry)}".strip(),
            **{(clip(key, width), " "): text for key, text in names.items()},
            ("GPUs", ""): str(entry.gpus) if several_sizes and "gpus" not in names else "-",
            ("Load", ""): load_cell(entry.concurrency, entry.rate, "/s"),
            ("Goodput", "req/s/GPU"): number(entry.goodput_per_gpu),
            ("Output", "tok/s/GPU"): number(entry.tokens_per_gpu),
            ("User", "tok/s"): number(entry.tokens_per_user),
            ("TTFT", "p99 ms"): number(entry.ttft_p99, 1e3),
            ("KL", ""): "-" if entry.kl is None else kl_text(entry.kl),
            ("Score", "%"): percent(entry.score),
        }

    several_sizes = len({entry.gpus for entry in ranking.ranking if entry.status != NOT_RUN}) > 1
    return table_of([cells(entry) for entry in ranking.ranking])


def text_columns(ranking: Ranking) -> list[int]:
    return list(range(1 + max(1, len(ranking.ranking[0].setting))))


def _short(value: object, width: int) -> str:
    """Paths differ at their ends."""
    text = " ".join(map(str, value)) if isinstance(value, list) else str(value)
    return clip(text if len(text) <= width else f"..{text[2 - width :]}", width) if text else "(none)"


def footnotes(ranking: Ranking) -> list[tuple[str, str | None]]:
    """Each with the end of a server's log, if it has one. A reason that several share is given once."""
    names: dict[tuple[str, str | None], list[str]] = {}
    for entry in ranking.ranking:
        if entry.reason:
            names.setdefault((entry.reason, entry.log), []).append(entry.name)
    found = [(f"{'; '.join(own)}: {reason}", log) for (reason, log), own in names.items()]
    is_rough = any(entry.setting and entry.run and entry.status in (DROPPED, REJECTED) for entry in ranking.ranking)
    notes = {_DROPPED: is_rough, _REMATCH: any(entry.rematch for entry in ranking.ranking)}
    notes[_NO_PASS] = any(entry.run and entry.status == MISSED for entry in ranking.ranking)
    return [*found, *((note, None) for note, applies in notes.items() if applies)]


def as_text(ranking: Ranking) -> str:
    table = rows(ranking, 20)
    lines = [wrap(ranking.message), "", *grid(table, left=text_columns(ranking))]
    for text, log in footnotes(ranking):
        lines += ["", wrap(text, "  ", "")]
        lines += [f"  | {clip(line, 200)}" for line in (log or "").splitlines()[-_LOG_LINES:] if line.strip()]
    return "\n".join(lines)


def money(amount: float) -> str:
    return f"{amount:.3g}" if amount < 1 else f"{amount:,.2f}"


def sizing_numbers(sizing: Sizing) -> list[tuple[str, str]]:
    """Each value with what it is."""
    found = [
        (sizing.tokens_per_gpu and number(sizing.tokens_per_gpu), "output tokens/s for each GPU"),
        (
            sizing.gpus_needed and f"{sizing.gpus_needed:,}",
            f"GPUs for {sizing.expected_rate or 0:g} {sizing.rate_unit}/s",
        ),
    ]
    costs = {
        "cost of a million output tokens": sizing.cost_per_million_output_tokens,
        "cost of a thousand requests": sizing.cost_per_thousand_requests,
        "cost of those GPUs for an hour": sizing.cost_per_hour,
    }
    found += [(amount and money(amount), label) for label, amount in costs.items()]
    return [(value, label) for value, label in found if isinstance(value, str)]


def assumptions(sizing: Sizing) -> str:
    return f"Assumptions. {' '.join(sizing.assumptions)}" if sizing.assumptions else ""


def sizing_text(sizing: Sizing) -> str:
    command = [f"  {harmless(sizing.command)}"] if sizing.command else []  # on one line, to be copied
    lines = [wrap(sizing.message), *command, *(f"  {line}" for line in grid(sizing_numbers(sizing), left=(1,)))]
    return "\n".join([*lines, wrap(assumptions(sizing))]).rstrip()
