"""An eval's scores in words and cells."""

import json
import textwrap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from ..analysis.changes import Paired, UnderLoad
from ..analysis.run import Accuracy, load_name
from .cells import clip, percent

_MOST_IDS = 10


def headline(accuracy: Accuracy) -> str:
    if accuracy.metric is None or accuracy.low is None or accuracy.high is None:
        return "no sample was scored"
    interval = f"95% interval {percent(accuracy.low)} to {percent(accuracy.high)}"
    text = f"{accuracy.metric} {percent(accuracy.score)}% ({interval})"
    if accuracy.metric.startswith("1 - "):
        text = f"{accuracy.metric[4:]} {percent(accuracy.error_rate)}%, so {text}"
    return f"{text}; {accuracy.correct:,} of {accuracy.total:,} right"


def gaps(accuracy: Accuracy) -> str:
    """What lowers the score other than wrong answers, or is left out of it. Empty if there is nothing."""
    counts = {"unanswered": accuracy.unanswered, "with no answer to extract": accuracy.no_answer}
    counts |= {"cut off": accuracy.cut_off, "not asked, and not in the score": accuracy.missing}
    return ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)


def overview(accuracy: Accuracy, run_id: int) -> list[tuple[str, str]]:
    score, samples = headline(accuracy), gaps(accuracy) or "0 unanswered, 0 cut off"
    if accuracy.correct < accuracy.total:
        score += f"; `evalkit show {run_id} --wrong` lists the rest"
    if accuracy.missing or accuracy.unanswered:
        samples += f"; `evalkit eval --resume {run_id}` asks the rest"
    return [("Score", score), ("Samples", samples)]


def subset_rows(accuracy: Accuracy) -> list[list[str]]:
    rows = [["Subset", "Right", "Of", "Unanswered", "Score", "95%"], ["", "", "", "", "%", "interval"]]
    for subset in accuracy.by_subset:
        counts = (f"{count:,}" for count in (subset.correct, subset.total, subset.unanswered))
        interval = f"{percent(subset.low)}..{percent(subset.high)}"
        rows.append([clip(subset.name, 36), *counts, percent(subset.score), interval])
    return rows


def flips(pair: Paired) -> str:
    chance = "p < 0.001" if pair.p_value < 0.001 else f"p = {pair.p_value:.2g}"
    failed = f" ({pair.unanswered:,} unanswered)" if pair.unanswered else ""
    alike = "" if pair.identical is None else f"; {percent(pair.identical)}% of outputs are identical"
    moved = f"{len(pair.lost):,} got worse{failed} and {len(pair.gained):,} better"
    return f"of {pair.samples:,} samples, {moved} ({chance}){alike}"


def flipped_ids(pair: Paired) -> list[str]:
    return [
        f"{way}: {', '.join(ids[:_MOST_IDS])}" + (", and more in --json." if len(ids) > _MOST_IDS else ".")
        for way, ids in (("Worse", pair.lost), ("Better", pair.gained))
        if ids
    ]


def load_levels(under_load: UnderLoad) -> list[str]:
    """A sentence for each load at which anything changed."""
    return [
        f"At {load_name(level)}, {flips(level.accuracy)}."
        for level in under_load.levels
        if level.accuracy.identical != 1 or level.accuracy.verdict != "same"
    ]


def _question(prompt: str) -> str:
    """The last message, without the examples before it."""
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        last = json.loads(prompt)[-1]
        if last["role"] == "user":
            return last["content"] if isinstance(last["content"], str) else json.dumps(last["content"])
    return prompt


def misses(rows: Sequence[Mapping[str, Any]], total: int) -> str:
    blocks = []
    for row in rows:
        why = "unanswered" if not row["answered"] else "no answer" if not row["extracted"] else "wrong"
        if row["score"]:
            why += f", score {row['score']:.2f}"
        if row["cut_off"]:
            why += ", cut off"
        calls = json.dumps(row["tool_calls"], ensure_ascii=False) if row["tool_calls"] else ""
        parts = {
            "Prompt": row["prompt"] and _question(row["prompt"]),
            "Reply": row["error"] or "\n".join(filter(None, [row["output"], calls])),
            "Prediction": row["prediction"],
            "Reference": row["reference"],
        }
        subset = f" ({clip(row['subset'], 30)})" if row["subset"] else ""
        lines = [f"Run {row['run_id']}, sample {row['sample_id']}{subset}: {why}"]
        for label, text in parts.items():
            lines.append(f"  {label:12}" + textwrap.indent((text or "-").expandtabs(4), " " * 14).lstrip())
        blocks.append("\n".join(lines))
    return "\n\n".join([*blocks, f"{len(rows):,} of {total:,} scored samples were missed."])
