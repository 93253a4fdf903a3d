"""The rules by which ChartQA and MMMU let an answer be approximate."""

import re
from collections.abc import Iterator
from typing import Any

from evalkit.plugin import Answer, Score, Scorer

from .announcements import said_in

_DIGITS = r"[-−]?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+)?(?:[eE][-+]?\d{1,3})?"
_AMOUNT = re.compile(rf"[$€£]?({_DIGITS}) ?(%)?")
_NUMBER = re.compile(rf"(?<![\d.]){_DIGITS}")
_TOLERANCE = 0.05  # relative, as in ChartQA's paper; it goes for years too
_CUE = re.compile(r"(?:could be|so|is|thus|therefore|final|answer|result) ")


def _value(digits: str) -> float:
    return float(digits.replace(",", "").replace("−", "-"))


def _plain(text: str) -> str:
    return " ".join(text.casefold().split()).strip("\"'*").removesuffix(".")


def _is_near(given: str, right: str) -> bool:
    ours, theirs = _AMOUNT.fullmatch(given), _AMOUNT.fullmatch(right)
    if not (ours and theirs):
        return given == right
    # A chart's 45% is 45 in some references, and 0.45 in others.
    scales = [1] if bool(ours[2]) == bool(theirs[2]) else [1, 0.01] if ours[2] else [1, 100]
    target = _value(theirs[1])
    return any(abs(_value(ours[1]) * scale - target) <= _TOLERANCE * abs(target) * (1 + 1e-9) for scale in scales)


class Relaxed(Scorer):
    """A number is within 5% of the answer, and any other text equals it, as in ChartQA."""

    metric = "relaxed accuracy"

    def score(self, answer: Answer, reference: str, details: Any) -> Score:
        forms = [form for form in dict.fromkeys([*said_in(answer.text).forms, answer.text]) if form]
        for form in forms:
            if any(_is_near(_plain(form), _plain(right)) for right in details):
                return Score(form, 1)
        return Score(next(iter(forms), None), 0, explanation="it is neither the answer nor a number within 5% of it")


def _conclusions(text: str) -> Iterator[str]:
    """Yield what follows the last word that may introduce an answer, in each line. In the last line, = is one too."""
    lines = text.strip().strip(".").lower().split("\n")
    for at, line in enumerate(lines, 1):
        ends = [cue.end() for cue in _CUE.finditer(line)]
        ends += [line.rindex("=") + 1] if at == len(lines) and "=" in line else []
        if ends and (rest := line[max(ends) :].strip()).strip(":,.!?;'"):
            yield rest


def score_open_answer(answer: Answer, accepted: list[str]) -> Score:
    """Score an open question by MMMU's rule: a conclusion has the answer's text, or its number to two decimals."""
    conclusions = list(_conclusions(answer.text)) or [answer.text.strip(".").lower()]
    for right in (text.strip().lower() for text in accepted):
        for said in conclusions:
            if _NUMBER.fullmatch(right):
                is_right = any(round(_value(each), 2) == round(_value(right), 2) for each in _NUMBER.findall(said))
            else:
                is_right = right in (said if len(right) > 1 else re.findall(r"\w+|\S", said))
            if is_right:
                return Score(said, 1)
    return Score(conclusions[-1] or None, 0, explanation="no conclusion of it has the answer")
