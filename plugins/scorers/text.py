"""Scorers that compare a reply's text with a list of right answers."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from evalkit.plugin import Answer, BadRowError, Score, Scorer

from .amounts import SCALES
from .expressions import EXPRESSION, tidied
from .numbers import lone_number, score_number
from .words import places, words

_ARTICLES = ("a", "an", "the")
_A_AS_ARTICLE = re.compile(r"\ba (?=\w)|(?:^|(?<=[.!?:] ))A (?!(?:is|and|or)\b)(?=\w)", re.MULTILINE)
_CHANGES_A_NUMBER = re.compile(rf"[\^√π]|\\(?:frac|sqrt|pi)|\d(?:{SCALES})")


def _normalised(text: str) -> list[str]:
    """The words, without an opening article. An answer of punctuation alone is kept as it is."""
    found = words(text) or text.split()
    return found[1:] if len(found) > 1 and found[0] in _ARTICLES else found


def _contains(text: str, reference: str) -> bool:
    if not words(reference):
        return reference in text
    right = _normalised(reference)
    if right == ["a"]:
        text = _A_AS_ARTICLE.sub("", text)
    if not places(right, words(text)):
        return False
    if not re.fullmatch(r"-?[\d.]+", " ".join(right)):
        return True
    # 2^10 and 10 million have the word 10 in them, but are other numbers.
    plain = EXPRESSION.sub(lambda found: " " if _CHANGES_A_NUMBER.search(found[0]) else found[0], tidied(text))
    return bool(places(right, words(plain)))


def _right_or_wrong(prediction: str, is_right: bool, otherwise: str) -> Score:
    return Score(prediction or None, bool(prediction) and is_right, explanation=None if is_right else otherwise)


class Exact(Scorer):
    """The reply has the answer's words and no others, whatever their case and punctuation."""

    def score(self, answer: Answer, reference: str, details: Any) -> Score:
        is_right = _normalised(answer.text) in map(_normalised, details)
        return _right_or_wrong(answer.text, is_right, "its words are not those of the answer")


class Contains(Scorer):
    """The answer's words stand together somewhere in the reply."""

    def score(self, answer: Answer, reference: str, details: Any) -> Score:
        is_right = any(_contains(answer.text, right) for right in details)
        return _right_or_wrong(answer.text, is_right, "the answer is not in it")


class F1(Scorer):
    """The overlap of the reply's words and the answer's, as in SQuAD."""

    metric = "F1"

    def score(self, answer: Answer, reference: str, details: Any) -> Score:
        if not answer.text:
            return Score(None, 0)
        said = self._counted(answer.text)
        overlaps = [((said & right).total(), right.total()) for right in map(self._counted, details)]
        value, shared, wanted = max((2 * both / (said.total() + all_), both, all_) for both, all_ in overlaps)
        why = f"it has {shared} of the answer's {wanted} words, and {said.total() - shared} others"
        return Score(answer.text, value, explanation=why if value < 1 else None)

    def _counted(self, text: str) -> Counter[str]:
        return Counter([word for word in _normalised(text) if word not in _ARTICLES] or _normalised(text))


class Regex(Scorer):
    """The answer is a regular expression, which is found in the reply."""

    def prepare(self, references: list[str], fields: Mapping[str, Any]) -> list[str]:
        for pattern in references:
            try:
                re.compile(pattern)
            except (re.error, OverflowError, RecursionError) as error:
                raise BadRowError(f"its answer {pattern[:40]!r} is not a regular expression ({error})") from None
        return references

    def score(self, answer: Answer, reference: str, details: Any) -> Score:
        found = next(filter(None, (re.search(pattern, answer.text) for pattern in details)), None)
        if found and answer.text:
            return Score(found[0], 1)
        return _right_or_wrong(answer.text, False, "the pattern is not found in it")


class Number(Scorer):
    """The reply's final number is equal to the answer."""

    version = 2

    def prepare(self, references: list[str], fields: Mapping[str, Any]) -> list[str]:
        for right in references:
            if lone_number(right) is None:
                raise BadRowError(f"its answer {right[:40]!r} is not one number, which the number scorer needs")
        return references

    def score(self, answer: Answer, reference: str, details: Any) -> Score:
        """`details` is the list of answers, or `{"decimal_comma": answers}` if the file has decimal commas."""
        if isinstance(details, dict):
            return score_number(answer, details["decimal_comma"], decimal_comma=True)
        return score_number(answer, details)
