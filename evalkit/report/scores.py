"""An eval's scores in words and cells."""

import json
import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from ..analysis.comparison import Flip, Paired, UnderLoad
from ..analysis.eval_result import Accuracy, Mean, Subset
from ..analysis.perplexity import perplexity_of
from ..analysis.run import Run
from ..plugin import PER_TOKEN
from ..store.rows import NO_VERDICT, PENDING, STILL_TO_SCORE, WAITING
from . import perplexity
from .cells import clip, percent
from .dialogue import question_in
from .terminal import wrap

_MOST_FLIPS = {"worse": 5, "better": 3}
_MOST_LINES, _MOST_CHARACTERS = 12, 700  # of a text in a list of samples
_UNSCORED = {PENDING: "not scored yet", WAITING: "not judged yet", NO_VERDICT: "no verdict"}


def headline(run: Run) -> str:
    """Return an eval's score with its interval, in words."""
    if run.perplexity:
        return perplexity.headline(run.perplexity)
    if (accuracy := run.accuracy) is None or accuracy.metric is None or accuracy.low is None or accuracy.high is None:
        return "no sample was scored"
    if accuracy.range:
        least, most = map(percent, accuracy.range)
        text = f"{accuracy.metric} between {least}% and {most}%, as too many samples were cut off, failed or not scored"
        return f"{text}; {accuracy.correct:,} of {accuracy.total:,} right"
    interval = f"95% interval {percent(accuracy.low)} to {percent(accuracy.high)}"
    text = f"{accuracy.metric} {percent(accuracy.score)}% ({interval})"
    if accuracy.metric.startswith("1 - "):
        text = f"{accuracy.metric[4:]} {percent(accuracy.error_rate)}%, so {text}"
    return f"{text}; {accuracy.correct:,} of {accuracy.total:,} right"


def gaps(accuracy: Accuracy) -> str:
    """Return what lowers the score other than wrong answers, or is left out of it. Empty if there is nothing."""
    failed = "unanswered, and not in the perplexity" if accuracy.metric == PER_TOKEN else "unanswered"
    counts = {failed: accuracy.unanswered, "with no answer to extract": accuracy.no_answer}
    counts |= {"too slow to score": accuracy.timed_out}
    counts |= {"cut off": accuracy.cut_off, "not asked, and not in the score": accuracy.missing}
    counts |= {"with no verdict, and not in the score": accuracy.unscored}
    counts |= {_UNSCORED[WAITING if accuracy.judge else PENDING]: accuracy.unjudged}
    return ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)


def overview(run: Run) -> list[tuple[str, str]]:
    """Return the lines that an eval adds to its run's overview."""
    if (accuracy := run.accuracy) is None:
        return []
    score, samples = headline(run), gaps(accuracy) or "0 unanswered, 0 cut off"
    if accuracy.score is not None and accuracy.correct < accuracy.total:
        score += f"; `evalkit show {run.id} --wrong` lists the rest"
    if accuracy.missing or accuracy.unanswered or accuracy.unjudged:
        rest = "asks" if accuracy.missing or accuracy.unanswered or accuracy.judge else "finishes"
        samples += f"; `evalkit eval --resume {run.id}` {rest} the rest"
    if drawn := accuracy.sampling:
        samples = f"{drawn.samples:,} for each of {drawn.questions:,} questions; {samples}"
    judge = [("Judge", accuracy.judge)] if accuracy.judge else []
    return [("Score", score), *judge, ("Samples", samples)]


def others(accuracy: Accuracy) -> dict[str, Mean]:
    """Return the scores beside the headline."""
    means = dict(accuracy.other_scores)
    if drawn := accuracy.sampling:
        means |= {f"pass@{k}": mean for k, mean in drawn.pass_at.items()}
        if drawn.majority:
            means[f"majority of {drawn.samples}"] = drawn.majority
    return means


def footnote(run: Run) -> str:
    """Return what a row of a table of runs leaves unsaid."""
    if (accuracy := run.accuracy) is None:
        return ""
    parts = [f"the score is {accuracy.metric}"] if accuracy.metric not in (None, "accuracy", PER_TOKEN) else []
    if run.perplexity and run.perplexity.bits_per_byte is not None:
        parts.append(f"{perplexity.text(run.perplexity.bits_per_byte)} bits per byte")
    if accuracy.range:
        parts.append(f"the score is between {percent(accuracy.range[0])}% and {percent(accuracy.range[1])}%")
    beside = {name: mean.score for name, mean in others(accuracy).items()}
    beside |= {variant.name: variant.score for variant in accuracy.by_variant}
    parts.append(", ".join(f"{name} {percent(score)}%" for name, score in beside.items()))
    return "; ".join(filter(None, [*parts, gaps(accuracy)]))


def interval(of: Mean | Subset | Accuracy) -> str:
    """Return a score's interval as a cell."""
    return "-" if of.score is None else f"{percent(of.low)}..{percent(of.high)}"


def tables(run: Run) -> list[list[list[str]]]:
    """Return the tables of an eval's other scores and of its subsets, each with two rows of heading."""
    if (accuracy := run.accuracy) is None:
        return []
    grids = [perplexity.subset_rows(run.perplexity)] if run.perplexity and run.perplexity.by_subset else []
    if means := others(accuracy):
        rows = [[clip(name, 50), percent(mean.score), interval(mean)] for name, mean in means.items()]
        grids.append([["Also", "Score", "95%"], ["", "%", "interval"], *rows])
    if accuracy.by_variant:
        grids.append(_group_rows("Asked with", accuracy.by_variant))
    if accuracy.by_reply_model:
        grids.append(_group_rows("Answered by", accuracy.by_reply_model))
    if subsets := sorted(accuracy.by_subset, key=lambda subset: _by_numbers(subset.name)):
        grids.append(_two_way_rows(subsets) or _group_rows("Subset", subsets))
    return grids


def _by_numbers(name: str) -> str:
    """Return a key that sorts 512 before 1024."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), name)


def _group_rows(title: str, groups: Sequence[Subset]) -> list[list[str]]:
    rows = [[title, "Right", "Of", "Unanswered", "Score", "95%"], ["", "", "", "", "%", "interval"]]
    for group in groups:
        counts = (f"{count:,}" for count in (group.correct, group.total, group.unanswered))
        rows.append([clip(group.name, 36), *counts, percent(group.score), interval(group)])
    return rows


def _two_way_rows(subsets: Sequence[Subset]) -> list[list[str]] | None:
    """Return a two-way table, if every subset is named ROW @ COLUMN."""
    cells = {tuple(subset.name.split(" @ ")): subset for subset in subsets}
    if any(len(place) != 2 for place in cells):
        return None
    lines, columns = (sorted({place[axis] for place in cells}, key=_by_numbers) for axis in (0, 1))
    heads = [clip(column, 24).rpartition(" ") for column in columns]
    rows = [["Score", *(head[0] for head in heads)], ["%", *(head[2] for head in heads)]]
    for line in lines:
        across = [cells.get((line, column)) for column in columns]
        shown = ["-" if not one else percent(one.score) if one.unanswered < one.total else "failed" for one in across]
        rows.append([clip(line, 24), *shown])
    return rows


def flips(pair: Paired) -> str:
    """Return how many samples got worse and better, in words."""
    chance = "p < 0.001" if pair.p_value < 0.001 else f"p = {pair.p_value:.2g}"
    failed = f" ({pair.unanswered:,} unanswered)" if pair.unanswered else ""
    alike = "" if pair.identical is None else f"; {percent(pair.identical)}% of outputs are identical"
    moved = f"{len(pair.lost):,} got worse{failed} and {len(pair.gained):,} better"
    if pair.is_perplexity:
        return f"of {pair.samples:,} windows, {moved} by over 0.1% ({chance})"
    return f"of {pair.samples:,} samples, {moved} ({chance}){alike}"


def shown_flips(pair: Paired | None) -> list[tuple[str, list[tuple[str, str]]]]:
    """Return a title for each of the first few flips, and its texts by their labels."""
    if pair is None:
        return []
    shown = []
    for way, most in _MOST_FLIPS.items():
        count = len(pair.lost if way == "worse" else pair.gained)
        for place, flip in enumerate([flip for flip in pair.flips if flip.change == way][:most], 1):
            shown.append((f"{way.capitalize()}, {place} of {count:,} (sample {flip.sample_id})", _texts(flip)))
    return shown


def _texts(flip: Flip) -> list[tuple[str, str]]:
    texts = {"Question": flip.question, "Reference": flip.reference or None}
    texts |= {"Baseline": flip.baseline, "Candidate": flip.candidate, "Why": flip.explanation}
    lines = {label: " ".join(text.split()) for label, text in texts.items() if text is not None}
    return [(label, both_ends(line, 260) or "(empty)") for label, line in lines.items()]


def both_ends(text: str, most: int) -> str:
    """Return a long text without its middle, since an answer is more often at a reply's end."""
    if len(text) <= most and text.count("\n") <= _MOST_LINES:
        return text
    head, tail = text[: most * 3 // 7].split("\n"), text[-most * 4 // 7 :].split("\n")
    return "\n".join(head[: _MOST_LINES // 2]) + " [...] " + "\n".join(tail[-_MOST_LINES // 2 :])


def flips_by_load(under_load: UnderLoad) -> list[str]:
    """Return a sentence for each load at which anything changed."""
    return [
        f"At {load.name}, {flips(load.accuracy)}."
        for load in under_load.levels
        if load.accuracy.identical != 1 or load.accuracy.verdict != "same"
    ]


def is_miss(row: Mapping[str, Any]) -> bool:
    """Return whether a scored sample fell short, or got no verdict."""
    if is_window(row):
        return not row["answered"]
    return row["unscored"] == NO_VERDICT or (row["score"] is not None and row["score"] < 1)


def is_waiting(row: Mapping[str, Any]) -> bool:
    """Return whether a sample has yet to be scored or judged."""
    return row["unscored"] in STILL_TO_SCORE


def is_window(row: Mapping[str, Any]) -> bool:
    """Return whether a scored sample is a window of a perplexity's text, which is neither right nor wrong."""
    return bool(row["metric"] == PER_TOKEN)


def outcome(row: Mapping[str, Any]) -> str:
    """Return how a scored sample fared, in a few words."""
    if is_window(row) and row["answered"]:
        return f"scored, perplexity {perplexity.text(perplexity_of(row['score']))}"
    word = "unanswered" if not row["answered"] else "no answer" if not row["extracted"] else "wrong"
    word = _UNSCORED.get(row["unscored"], word if is_miss(row) else "right")
    partly = f", score {row['score']:.2f}" if row["score"] and is_miss(row) else ""
    return word + partly + ", cut off" * bool(row["cut_off"])


def reasons(row: Mapping[str, Any]) -> str:
    """Return the headline's explanation, and each other score that is not full."""
    lines = [row["explanation"]]
    for other in () if is_window(row) else row["other_scores"] or ():
        if other["score"] < 1 and row["answered"]:
            why = other["explanation"] if other["explanation"] != row["explanation"] else None
            lines.append(f"{other['name']} is {other['score']:.2f}" + (f": {why}" if why else ""))
    return "\n".join(filter(None, lines))


def misses(rows: Sequence[Mapping[str, Any]], total: int) -> str:
    """Return each missed sample with its prompt, its reply and why it missed."""
    blocks, is_shortened = [], False
    for row in rows:
        calls = json.dumps(row["tool_calls"], ensure_ascii=False) if row["tool_calls"] else ""
        parts = {
            "Prompt": row["prompt"] and question_in(row["prompt"]),
            "Reply": row["error"] or "\n".join(filter(None, [row["output"], calls])),
            "Prediction": row["prediction"],
            "Reference": row["reference"],
        }
        if row["reasoning"] and not parts["Reply"]:
            parts["Reasoning"] = ("..." if len(row["reasoning"]) > 300 else "") + row["reasoning"][-300:]
        if why := reasons(row):
            parts["Why"] = why
        subset = f" ({clip(row['subset'], 30)})" if row["subset"] else ""
        lines = [f"Run {row['run_id']}, sample {row['sample_id']}{subset}: {outcome(row)}"]
        for label, text in parts.items():
            short = both_ends(text or "-", _MOST_CHARACTERS)
            is_shortened |= short != (text or "-")
            lines.append(f"  {label:12}" + textwrap.indent(short.expandtabs(4), " " * 14).lstrip())
        blocks.append("\n".join(lines))
    whole = " Long texts are shortened; --json and `evalkit view` have them whole." * is_shortened
    return "\n\n".join([*blocks, wrap(f"{len(rows):,} of {total:,} scored samples were missed.{whole}")])
