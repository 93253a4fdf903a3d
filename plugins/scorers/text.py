"""Scorers that compare a reply's text with a list of right answers."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from evalkit.plugin import Answer, BadRowError, Score, Scorer

from .amounts import SCALES
from .announcements import Said, is_brief, said_in
from .bounds import is_a_bound
from .expressions import EXPRESSION, tidied
from .numbers import from_details, lone_number, score_number
from .words import affirmed, has_formula, is_formula, places, tokens, unwrapped, words

_ARTICLES = ("a", "an", "the")
_A_AS_ARTICLE = re.compile(r"\ba (?=\w)|(?:^|(?<=[.!?:] ))A (?!(?:is|and|or)\b)(?=\w)", re.MULTILINE)
_HEDGE = re.compile(r"\bor\b|\([A-Z]\).*\([A-Z]\)")
# "Sodium chloride, or table salt" gives another name. Only the first counts, so that a hedge gains nothing by it.
_RENAMED = re.compile(r"([^,]+), or (?!maybe|perhaps|possibly|else|rather)[^,]+")
_YES_OR_NO = (["yes"], ["no"])
_CHANGES_A_NUMBER = re.compile(rf"[\^√π]|\\(?:frac|sqrt|pi)|\d(?:{SCALES})")


def _is_markup(reference: str) -> bool:
    """Return whether the right answer is itself an element such as `<b>x</b>`, whose tags then count."""
    return reference.startswith("<") and unwrapped(reference) != reference and not said_in(reference).is_announced


def _normalised(text: str, reference: str) -> list[str]:
    """Return the words, without an opening article. Against a formula, each mark is a word too."""
    if _is_markup(reference):
        return re.findall(r"\w+|\S", text.casefold())
    if is_formula(reference):
        return tokens(text)
    said = words(unwrapped(text))
    return said[1:] if len(said) > 1 and said[0] in _ARTICLES else said


def _said(answer: Answer, reference: str) -> Said:
    """Return what the reply answers. If the reference itself has an announcement, all of the reply counts."""
    if _is_markup(reference) or said_in(reference).forms != [unwrapped(reference)]:
        return Said([answer.text], answer.text)
    return said_in(answer.text)


def _is_another_number(expression: re.Match[str], digits: str) -> bool:
    """Return whether an expression has these digits but another value, as 2^10 and "at least 10" have 10."""
    if digits not in expression[0].replace(",", ""):  # a long reply has thousands of other numbers
        return False
    return bool(_CHANGES_A_NUMBER.search(expression[0])) or is_a_bound(expression.string, *expression.span())


def _contains(said: Said, reference: str) -> bool:
    text, right = said.scope, _normalised(reference, reference)
    if any(_normalised(form, reference) == right for form in said.forms):
        return True
    if said.is_announced and is_brief(given := said.forms[0]):
        if right in _YES_OR_NO and words(given) in _YES_OR_NO:
            return False
        if _HEDGE.search(given) and not _HEDGE.search(reference):
            text = renamed[1] if (renamed := _RENAMED.fullmatch(given)) else given
            if _HEDGE.search(text):
                return False
    if is_formula(reference):
        return has_formula(text, reference)
    if right == ["a"]:
        text = _A_AS_ARTICLE.sub("", text)
    if not (affirmed(text, {reference: right}) if said.is_announced else places(right, words(text))):
        return False
    if not re.fullmatch(r"-?[\d.]+", " ".join(right)):
        return True
    digits = max(re.findall(r"\d*", right[0]), key=len).lstrip("0")
    plain = EXPRESSION.sub(lambda number: " " if _is_another_number(number, digits) else number[0], tidied(text))
    return bool(places(right, words(plain)))


class Exact(Scorer):
    """The reply, or the answer that it announces, has the answer's words and no others."""

    version = 2

    def score(self, answer: Answer, reference: str, details: Any) -> Score:
        for right in details:
            for form in _said(answer, right).forms:
                if form and _normalised(form, right) == _normalised(right, right):
                    return Score(form, 1)
        return Score(said_in(answer.text).forms[0] or None, 0, explanation="its words are not those of the answer")


class Contains(Scorer):
    """The answer's words stand together in the answer that the reply announces, or else anywhere in it."""

    version = 2

    def score(self, answer: Answer, reference: str, details: Any) -> Score:
        prediction = said_in(answer.text).scope.strip() or answer.text or None
        if any(_contains(_said(answer, right), right) for right in details):
            return Score(prediction, prediction is not None)
        return Score(prediction, 0, explanation="the answer is not in it")


class F1(Scorer):
    """The overlap of the reply's words and the answer's, as in SQuAD."""

    metric = "F1"
    version = 2

    def score(self, answer: Answer, reference: str, details: Any) -> Score:
        if not answer.text:
            return Score(None, 0)
        scores = (self._overlap(form, right) for right in details for form in _said(answer, right).forms)
        return max(scores, key=lambda score: score.value)

    def _overlap(self, text: str, reference: str) -> Score:
        said, right = self._counted(text, reference), self._counted(reference, reference)
        shared = (said & right).total()
        value = shared and 2 * shared / (said.total() + right.total())
        why = f"it has {shared} of the answer's {right.total()} words, and {said.total() - shared} others"
        return Score(text or None, value, explanation=why if value < 1 else None)

    def _counted(self, text: str, reference: str) -> Counter[str]:
        every = _normalised(text, reference)
        return Counter([word for word in every if word not in _ARTICLES] or every)


class Regex(Scorer):
    """The answer is a regular expression, which is found in the reply."""

    version = 2

    def prepare(self, references: list[str], fields: Mapping[str, Any]) -> list[str]:
        for pattern in references:
            try:
                re.compile(pattern)
            except (re.error, OverflowError, RecursionError) as error:
                raise BadRowError(f"its answer {pattern[:40]!r} is not a regular expression ({error})") from None
        return references

    def score(self, answer: Answer, reference: str, details: Any) -> Score:
        texts = dict.fromkeys([answer.text, unwrapped(answer.text)])  # a pattern may ask for the tags, or for ^ and $
        match = next(filter(None, (re.search(pattern, text) for text in texts for pattern in details)), None)
        if match and answer.text:
            return Score(match[0], 1)
        return Score(answer.text or None, 0, explanation="the pattern is not found in it")


class Number(Scorer):
    """The reply's final number is equal to the answer."""

    version = 3

    def prepare(self, references: list[str], fields: Mapping[str, Any]) -> list[str]:
        for right in references:
            if lone_number(right) is None:
                raise BadRowError(f"its answer {right[:40]!r} is not one number, which the number scorer needs")
        return references

    def score(self, answer: Answer, reference: str, details: Any) -> Score:
        return score_number(answer, *from_details(details))
