"""A perplexity in words and cells."""

from ..analysis.eval_result import Perplexity, PerplexityOfText
from ..analysis.run import Run
from .cells import clip, percent, plural


def text(value: float | None) -> str:
    """Return a perplexity or a number of bits to four digits, since a change of a percent matters."""
    if value is None:
        return "-"
    return f"{value:.3g}" if value >= 1e6 else f"{value:,.0f}" if value >= 999.95 else f"{value:#.4g}"


def interval(of: PerplexityOfText) -> str:
    """Return a perplexity's interval as a cell."""
    return "-" if of.low is None else f"{text(of.low)}..{text(of.high)}"


def headline(of: Perplexity) -> str:
    """Return a perplexity with its interval and its bits per byte, in words."""
    within = "" if of.low is None else f" (95% interval {text(of.low)} to {text(of.high)})"
    bits = "" if of.bits_per_byte is None else f", {text(of.bits_per_byte)} bits per byte"
    return f"perplexity {text(of.per_token)}{within}{bits}; {of.tokens:,} tokens in {plural(of.windows, 'window')}"


def score_cell(run: Run) -> str:
    """Return a run's score in percent, or its perplexity, for a column that may have both."""
    if not (accuracy := run.accuracy):
        return "-"
    cell = f"ppl {text(run.perplexity.per_token)}" if run.perplexity else percent(accuracy.score)
    is_partial = accuracy.missing or accuracy.unjudged or (run.perplexity and accuracy.unanswered)
    return f"{cell} so far" if is_partial and cell != "-" else cell


def subset_rows(of: Perplexity) -> list[list[str]]:
    """Return the table of a perplexity's subsets, with two rows of heading."""
    rows = [["Subset", "Tokens", "Perplexity", "95%", "Bits"], ["", "", "", "interval", "per byte"]]
    for name, part in of.by_subset.items():
        values = [text(part.per_token), interval(part), text(part.bits_per_byte)]
        rows.append([clip(name, 30), f"{part.tokens:,}", *values])
    return rows
