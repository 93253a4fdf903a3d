"""Scores an answer in LaTeX by what it means: a number, an expression, an interval, a set or a matrix."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from evalkit.plugin import Answer, BadRowError, Score, Scorer

from . import latex
from .bounds import is_a_bound
from .expressions import EXPRESSION, tidied
from .numbers import from_details, score_number
from .run_on import CORRECTION, answer_part
from .words import unwrapped

_BOX = re.compile(r"\\(?:boxed|fbox)\s*(?:\{|(?=\d))")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_BETWEEN_BOXES = re.compile(r"(?:[\s$,*]|\\[][() ]|\\q?quad|\\text\{|\}|and|or|[a-z] ?=)*")
_LINK = re.compile(",|and|or")
_ANNOUNCED = re.compile(r"(?:\banswer(?: is\b|[*_ ]{0,4}:)|答案[是为:：])[\s*_:]*(.+)", re.IGNORECASE)
_FORMULA = re.compile(r"\$\$?([^$]+)\$|\\\((.+?)\\\)|\\\[(.+?)\\\]", re.DOTALL)
_CORRECTED = re.compile(rf"{CORRECTION}(?:{_FORMULA.pattern})[.!\s]*$")
_PLAIN_NUMBER = re.compile(r"-?\$?(?:\d+(?:\.\d+)?|\.\d+|\d+/\d+|\\frac\{\d+\}\{\d+\})[°%]?")
_DENIED = re.compile(r"(?:\\text\w*\{)?\s*not\b", re.IGNORECASE)
_FOR_LOOKS = re.compile(r"\\(?:left|right|displaystyle|[ ,;!])|[\s$]")
_WORDS = re.compile(r"\\(?:text[a-z]*|mathrm|mbox)\{([^{}]*)\}")
_BASE = re.compile(r"^-?[\dA-F.]*\d[\dA-F]*_\{?(\d+)\}?$")  # as in 52_8; the parser drops it
_ENDING = 4000  # characters in which an answer without a box is sought


class _Box(NamedTuple):
    start: int
    end: int
    inside: str | None  # None if it is never closed


def _boxes(text: str) -> Iterator[_Box]:
    for opening in list(_BOX.finditer(text))[-20:]:
        if not opening[0].endswith("{"):  # as in \boxed 2
            yield _Box(opening.start(), opening.end() + 1, text[opening.end()])
            continue
        depth = 1
        for brace in _BRACE.finditer(text, opening.end()):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                yield _Box(opening.start(), brace.end(), text[opening.end() : brace.start()].strip())
                break
        else:
            yield _Box(opening.start(), len(text), None)


def _boxed(text: str) -> list[str] | None:
    """Return what the last box holds, with those that are listed just before it. None if there is no box."""
    boxes = [box for box in _boxes(text) if box.inside != ""]  # an empty one only repeats the instruction
    if not boxes:
        return None
    listed = [boxes.pop()]
    while boxes:
        between = text[boxes[-1].end : listed[0].start]
        if not (_BETWEEN_BOXES.fullmatch(between) and _LINK.search(between)):
            break
        listed.insert(0, boxes.pop())
    return [] if listed[-1].inside is None else list(dict.fromkeys(box.inside or "" for box in listed))


def _without_a_box(text: str, cut_off: bool) -> str | None:
    ending = text[-_ENDING:]
    if announced := _ANNOUNCED.findall(ending):
        if cut_off and ending.endswith(announced[-1]):
            return None
        line = announced[-1]
        while (later := _ANNOUNCED.search(line)) and _FORMULA.search(later[1]):  # it announces twice in one line
            line = later[1]
        return ", ".join("".join(groups) for groups in _FORMULA.findall(line)) or unwrapped(line.strip(" .*。"))
    if cut_off:
        return None
    if formulas := _FORMULA.findall(ending):
        return "".join(formulas[-1])
    return unwrapped(ending).strip(" .") if len(ending.split()) <= 5 else None


def _given(text: str, cut_off: bool) -> str | None:
    """Return the formula that closes a reply as a correction, or else the one that it boxes or announces."""
    if not cut_off and (corrected := _CORRECTED.search(text[-_ENDING:])) and not _BOX.search(corrected[0]):
        return "".join(filter(None, corrected.groups()))
    boxed = _boxed(text)
    return (_without_a_box(text, cut_off) if boxed is None else ", ".join(boxed)) or None


def _is_vague(formula: str) -> bool:
    """Return whether it denies its number, or gives it only as a bound."""
    text = tidied(formula)
    number = EXPRESSION.search(text)
    return bool(_DENIED.match(formula) or (number and is_a_bound(text, *number.span())))


def _spelling(formula: str) -> str:
    """Return a spelling that is the same for formulas that differ only in how they are set."""
    formula = re.sub(r"\\[dt]frac", r"\\frac", formula).removesuffix(".")
    plain = _FOR_LOOKS.sub("", _WORDS.sub(r"\1", formula))
    return plain.strip("()").casefold() if re.fullmatch(r"\(?[A-Za-z]+\)?", plain) else plain


class Maths(Scorer):
    """The reply's last \\boxed{} answer is mathematically equivalent to the row's."""

    version = 3

    def prepare(self, references: list[str], fields: Mapping[str, Any]) -> list[str]:
        formulas = [", ".join(_boxed(text) or [text]) for text in references]  # some files have a worked solution
        if any(len(formula) > latex.LONGEST_ANSWER for formula in formulas):
            raise BadRowError(f"its answer has over {latex.LONGEST_ANSWER} characters; put the result in \\boxed{{}}")
        return formulas

    def score(self, answer: Answer, reference: str, details: Any) -> Score:
        references, notation = from_details(details)
        return max((self._against(answer, right, notation) for right in references), key=lambda score: score.value)

    def _against(self, answer: Answer, right: str, notation: Collection[str]) -> Score:
        text, cut_off = answer_part(answer.text, answer.cut_off, _given)
        boxed, given = _boxed(text), _given(text, cut_off)
        is_one_value = len(boxed or ()) < 2 and not (boxed and "," in boxed[0] and "=" in boxed[0])
        if is_one_value and _PLAIN_NUMBER.fullmatch(tidied(right).strip()):
            if (score := score_number(answer, [right], notation)).prediction is not None:
                return score
            if boxed is None or _is_vague(given or ""):
                return Score(None, 0)
        if not given:
            return Score(None, 0)
        if _spelling(given) == _spelling(right):
            return Score(_spelling(given), 1)
        if len({base[1] for formula in (right, given) if (base := _BASE.search(_spelling(formula)))}) > 1:
            return Score(_spelling(given), 0, explanation="it is in another base")
        same = latex.is_equivalent(right, given)
        why = "math-verify could not read it, or not within its limits" if same is None else None
        return Score(_spelling(given), bool(same), explanation=why)
