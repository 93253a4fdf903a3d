"""Finds the final number in a reply, however it is written."""

import re
from collections.abc import Collection
from decimal import Context
from fractions import Fraction
from functools import lru_cache
from typing import Any, NamedTuple

from evalkit.plugin import Answer, Score

from . import expressions
from .amounts import CURRENCY, LONGEST, SCALES
from .bounds import is_a_bound, is_one_of_two
from .decimal_commas import (
    DECIMAL_COMMA,
    DOTTED_THOUSANDS,
    reply_groups_with_dots,
    with_decimal_points,
    without_dotted_thousands,
)
from .expressions import EXPRESSION, tidied, value_in_prose
from .run_on import CORRECTION, latest_markers, read_answer

_MARKER = re.compile(
    r"(?P<box>\\(?:boxed|fbox)\s*\{)|(?P<hashes>(?<!#)####)|(?P<stated>\banswer is\b|答案[是为])"
    r"|(?:(?<![\w ])|(?<=[.!?\d] ))(?-i:A):|\banswer[*_ \"]{0,4}[:：=>]|答案[:：]",
    re.IGNORECASE,
)
_SPACING = re.compile(r"[\s*_:]*(?:(?:\\\[|\$\$)\s*)?")
_LEADING = re.compile(r"(?:[\s*_`\"(\[{$\\≈~]|text\w*+|about|approximately|exactly|[a-z] ?=)*", re.IGNORECASE)
_CLAUSE_ENDS = re.compile(r"[,;.] | \([A-Za-z]| since | because ")
_UNFINISHED = re.compile(r"(?:(?<![-=])[-=]|[+/×(]|\s\*|<<[^>]*)\s*$")
_UNIT = re.compile(r"(?:[%°$€£¥₹ /]|[^\W\d]|(?<=[a-z])(?: ?\^\{?[23]\}?))*\.?")
_VARIABLE = re.compile(r"(?<![A-Za-z])[^\WA-Z\dmgshlt\u0400-\uffff](?![A-Za-z])")
_BEYOND_THE_BOX = re.compile(rf"{SCALES}| ?(?:[√π^]|\\sqrt|\\pi|(?:×|\\times|\\cdot) ?10 ?\^)")
_DENIAL = re.compile(r"(?:\bnot|n['’]t|\bcannot)(?: be| equal(?: to)?)?[\s*$]*$|(?<!是)不是\s*$", re.IGNORECASE)
_CORRECTION = re.compile(CORRECTION)
_AFTER_A_CORRECTION = re.compile(r"[*$%]*(?P<unit> [A-Za-z]+)?[*.!\s]*")
_SUBJECT = re.compile(r"\b(?:it|that|I)\b", re.IGNORECASE)
_REACH = 300  # characters after a marker
_ENDING = 2000  # characters in which the last number is sought


class _Stated(NamedTuple):
    """An answer that a reply gives. If it has no value, no other number may stand in for it."""

    value: Fraction | None


def _inside_box(text: str) -> str:
    depth = 1
    for at, letter in enumerate(text):
        if not (depth := depth + (letter == "{") - (letter == "}")):
            return text[:at]
    return text


def _with_what_follows(inside: str, after: str) -> str:
    """Return a box's content, with a scale or a factor that the reply left outside the box."""
    if not _BEYOND_THE_BOX.match(after):
        return inside
    inside = inside.rstrip()
    for match in EXPRESSION.finditer(inside + after):
        if match.start() < len(inside) < match.end():
            return match.string[: match.end()]
    return inside


def _value(match: re.Match[str]) -> Fraction | None:
    """Return the value of an expression in prose, if it stands alone and is neither denied nor a bound."""
    if _DENIAL.search(match.string[max(0, match.start() - 30) : match.start()]):
        return None
    is_vague = is_one_of_two(match.string, *match.span()) or is_a_bound(match.string, *match.span())
    return None if is_vague else value_in_prose(match)


def _boxed(inside: str) -> _Stated | None:
    if not re.search(r"[\dπ]|\\pi|\\infty", inside):  # as when a reply repeats the instruction
        return None
    forms = [form.strip() for form in re.split(r"\\approx|≈", inside.rpartition("=")[2])]
    return _Stated(next((value for value in map(_whole_value, forms) if value is not None), None))


def _whole_value(text: str) -> Fraction | None:
    """Return the value of a text that is one expression, with words around it at most."""
    if match := EXPRESSION.search(text):
        before, after = text[: match.start()], text[match.end() :]
        in_words = _UNIT.fullmatch(before.replace(":", "")) and _UNIT.fullmatch(after)
        if _DENIAL.search(before) or is_a_bound(text, *match.span()):
            return None
        if in_words and not (expressions.is_a_part(match) or _VARIABLE.search(f"{before} {after}")):
            return expressions.value(match[0], percent=after.startswith("%"))
    return expressions.value(text) if text else None


def _result(text: str) -> _Stated | None:
    """Return the result of a calculation. None if it has none."""
    match = EXPRESSION.search(text, text.rfind("=")) if "=" in text else None
    return _Stated(_value(match)) if match else None


def _announced(marker: re.Match[str], cut_off: bool) -> _Stated | None:
    """Return what a marker gives. One that only opens the working, as a heading or "A:" may, gives nothing."""
    rest = marker.string[marker.end() : marker.end() + _REACH]
    if marker["box"]:
        inside = _inside_box(rest)
        if inside == rest or is_one_of_two(marker.string, marker.end(), marker.end() + len(inside)):
            return _Stated(None)
        return _boxed(_with_what_follows(inside, rest[len(inside) + 1 :]))
    if marker[0] == "A:" and re.search(r"\bB:", rest):  # the first item of a list
        return None
    spacing = _SPACING.match(rest)[0]  # type: ignore[index]
    line = rest.removeprefix(spacing).partition("\n")[0]
    if not (matches := list(EXPRESSION.finditer(line))):
        return None
    first, tail = matches[0], line[matches[0].end() :]
    is_last = not (cut_off or re.compile(r"\d").search(marker.string, marker.end() + len(spacing) + len(line)))
    is_final = bool(is_last or marker["hashes"] or marker["stated"])
    if len(line[: first.start()].split()) <= 3 and "=" not in tail and is_a_bound(line, *first.span()):
        return _Stated(None)
    if not _LEADING.fullmatch(line, 0, first.start()):  # a sentence
        if marker["hashes"] or marker["stated"] or not is_last:
            return None
        if bold := [each for each in matches if line.count("**", 0, each.start()) % 2]:
            return _Stated(_value(bold[-1]))
        money = [each for each in matches if re.search(CURRENCY, each[0])]
        return _result(line) or _Stated(_value((money if len(money) == 1 else matches)[-1]))
    if (marker["hashes"] or "\n" in spacing) and re.match(r"[.):]\**\s+\S", tail):  # an item of a list
        return None
    clause = _CLAUSE_ENDS.split(tail)[0]
    if "=" in clause:
        return _result(clause) if is_final else None
    if " or " in clause and is_one_of_two(line, *first.span()):
        return _Stated(None)  # it hedges, even if more working follows
    is_brief = len(clause.split()) <= 3 and not re.search(r"\d", clause) and not expressions.is_a_part(first)
    return _Stated(_value(first)) if is_brief or is_final else None


def _corrected(text: str) -> _Stated | None:
    """Return the number in a correction that ends the reply. An earlier one may correct only a step of the working."""
    ending = text[-_REACH:]
    for correction in _CORRECTION.finditer(ending):
        rest = ending[correction.end() :].lstrip("* ")
        if not ((match := EXPRESSION.match(rest)) and (after := _AFTER_A_CORRECTION.fullmatch(rest, match.end()))):
            continue
        # After "it is" or "I mean" a word is a unit. In "Actually, 9 remain" it is a verb.
        if not after["unit"] or _SUBJECT.search(correction[0]):
            return _Stated(_value(match))
    return None


def final_number(text: str, *, cut_off: bool = False) -> Fraction | None:
    """Return a reply's closing correction, else its last marked answer, else its last number if it is complete."""
    return read_answer(text, cut_off, _final_number)


def _final_number(text: str, cut_off: bool) -> Fraction | None:
    text = tidied(text)
    if not cut_off and (stated := _corrected(text)):
        return stated.value
    for marker in latest_markers(_MARKER, text):
        if stated := _announced(marker, cut_off):
            return stated.value
    ending = text[-_ENDING:]
    if cut_off or _UNFINISHED.search(ending) or not (matches := list(EXPRESSION.finditer(ending))):
        return None
    return _value(matches[-1])


@lru_cache(maxsize=4096)  # a reference is read as it is loaded, and again for each reply
def lone_number(text: str) -> Fraction | None:
    """Return a reference's one value, with a unit at most. A spreadsheet's (4) or 4- may mean -4, and is none."""
    text = tidied(text[:_REACH]).strip()
    if boxed := re.fullmatch(r"\$?\\boxed\{(.*)\}\$?|\$(.*)\$", text):
        text = (boxed[1] or boxed[2] or "").strip()
    match = EXPRESSION.match(text)
    if not (match and _UNIT.fullmatch(text, match.end())) or re.search(r"^\([\d.,$ ]+\)|\d-\d", text):
        return None
    return None if is_a_bound(text, *match.span()) else value_in_prose(match)


def written(number: Fraction) -> str:
    """Write a number exactly: as a whole number or a decimal if it is one, and else as a fraction."""
    if number.denominator == 1:
        return str(number.numerator)
    decimal = repr(float(number))
    if Fraction(decimal) == number:
        return decimal
    digits = Context(LONGEST).divide(number.numerator, number.denominator)  # it may be too small for a float
    return f"{digits:e}" if len(str(number)) > LONGEST and digits == number else str(number)


def as_details(references: list[str], notation: Collection[str]) -> Any:
    """Return a sample's details: its answers, or an object with them under each name in its `notation`."""
    return dict.fromkeys(notation, references) or references


def from_details(details: Any) -> tuple[list[str], Collection[str]]:
    """Return the answers and the notation that `as_details` was given."""
    return (next(iter(details.values())), list(details)) if isinstance(details, dict) else (details, ())


def score_number(answer: Answer, references: list[str], notation: Collection[str] = ()) -> Score:
    """Score a reply's final number.

    Where the data has decimal commas, a reply may follow it or write as English does, so either reading counts. But
    45.000 is only 45000 if the reply or its question groups digits so, unless the answer has decimals itself.
    """
    rights = [lone_number(with_decimal_points(text) if DECIMAL_COMMA in notation else text) for text in references]
    text, are_whole = answer.text, all(right is not None and right.denominator == 1 for right in rights)
    is_dotted = reply_groups_with_dots(text, DOTTED_THOUSANDS in notation)
    texts = [without_dotted_thousands(text) if is_dotted and are_whole else text]
    if DECIMAL_COMMA in notation:
        texts.insert(0, with_decimal_points(text))
    elif is_dotted and not are_whole:
        texts.append(with_decimal_points(text))
    readings = [number for text in texts if (number := final_number(text, cut_off=answer.cut_off)) is not None]
    if not readings:
        return Score(None, 0)
    matches = [number for number in readings if number in rights]
    return Score(written((matches or readings)[0]), bool(matches))
