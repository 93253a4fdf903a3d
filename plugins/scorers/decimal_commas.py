"""Tells whether answers, questions and replies write numbers as in 1.234,5 or as in 1,234.5."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from evalkit.plugin import EvalkitError, Sample

_NUMBER = re.compile(r"\d[\d.,]*\d")
_EITHER = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_WITH_COMMA = re.compile(r"(?:\d+|[1-9]\d{0,2}(?:\.\d{3})+),\d+|[1-9]\d{0,2}(?:\.\d{3})+")
_WITH_POINT = re.compile(r"(?:\d+|[1-9]\d{0,2}(?:,\d{2,3})+)\.\d+|[1-9]\d{0,2}(?:,\d{2,3})+,\d{3}")
_DOTTED = r"(?<![\d.,])[1-9]\d{0,2}\.\d{3}(?![.,]?\d)"  # one number in either notation
# A price may have three decimals, as fuel's does, but then it does not end in 00.
_DOTTED_MONEY = re.compile(rf"{_DOTTED}(?<=00) ?(?:[€$£]|eur|dollar)|[€$£] ?{_DOTTED}(?<=00)", re.IGNORECASE)
# Frequent words of the languages that group thousands with a dot. A detector of languages errs on so short a text.
_OF_SUCH_A_LANGUAGE = re.compile(
    r"\b(?:und|ist|sind|wie|viele?|der|das|eine?|von|für|antwort|cuánt[oa]s?|más|una|uma|respuesta|resposta|risposta"
    r"|die|es|lautet|kostet|el|la|los|las|que|por|cuesta|custa|il|di|les|est"
    r"|quant[oaie]s?|più|sono|são|hoeveel|het|een|zijn|berapa|adalah|kaç|combien|sont|hvor|bao nhiêu)\b",
    re.IGNORECASE,
)
_ENGLISH = re.compile(r"\b(?:the|is|are|of|and|to|for|each|has|it|what|how|by|with|from)\b", re.IGNORECASE)
DECIMAL_COMMA, DOTTED_THOUSANDS = "decimal_comma", "dotted_thousands"


def with_decimal_points(text: str) -> str:
    """Return the text with 1234.5 for 1.234,5."""

    def converted(number: re.Match[str]) -> str:
        return number[0].replace(".", "").replace(",", ".") if _WITH_COMMA.fullmatch(number[0]) else number[0]

    return _NUMBER.sub(converted, text)


def without_dotted_thousands(text: str) -> str:
    """Return the text with 45000 for 45.000."""
    return re.sub(_DOTTED, lambda number: number[0].replace(".", ""), text)


def _by_plain_numbers(text: str) -> bool | None:
    """Whether most of the numbers that can be read in only one way have a decimal comma. None if they do not tell."""
    numbers = _NUMBER.findall(re.sub(r"[(\[{][\d,]+[)\]}]", " ", text))  # (3,4) is a point
    sure = [number for number in numbers if not _EITHER.fullmatch(number)]
    lead = sum(bool(_WITH_COMMA.fullmatch(number)) - bool(_WITH_POINT.fullmatch(number)) for number in sure)
    return lead > 0 if lead else None


def _is_in_such_a_language(text: str) -> bool:
    """Return whether it has several such words, and fewer English ones. One alone may be a name, as in "Mr. Das"."""
    foreign = _OF_SUCH_A_LANGUAGE.findall(text.lower())
    return len(set(foreign)) > 1 and len(foreign) > len(_ENGLISH.findall(text))


def _groups_with_dots(text: str) -> bool | None:
    """Go by its plain numbers, or else by whether one such as 45.000 is money or is in a language that groups so."""
    if (plain := _by_plain_numbers(text)) is not None:
        return plain
    return True if re.search(_DOTTED, text) and (_DOTTED_MONEY.search(text) or _is_in_such_a_language(text)) else None


def reply_groups_with_dots(reply: str, question_does: bool) -> bool:
    """Return whether 45.000 in a reply is 45000, as it is if the reply or its question groups thousands so."""
    # A model may mix the notations, as in 90.000 * 0.5. It has left the question's only if it writes 90000 too.
    has_left_it = _by_plain_numbers(reply) is False and re.search(r"(?<![\d.,])\d(?:\d{3}|\d*,\d{3})", reply)
    return not has_left_it if question_does else bool(_groups_with_dots(reply))


def notations(
    samples: Sequence[Sample], answers: Sequence[Sequence[str]], note: Callable[[str], None]
) -> list[list[str]]:
    """Return for each sample DECIMAL_COMMA if the answers' column has them, and DOTTED_THOUSANDS if its question does.

    A question that does not show how it writes numbers follows the others of its subset, or else its language.
    """
    questions = [f"{sample.values.get('context', '')}\n{sample.question}" for sample in samples]
    by_subset = defaultdict(list)
    for sample, question in zip(samples, questions, strict=True):
        by_subset[sample.subset].append(question)
    usual = {subset: _groups_with_dots("\n".join(texts)) for subset, texts in by_subset.items()}
    dotted, shown = [], []
    for sample, question, accepted in zip(samples, questions, answers, strict=True):
        signs = (_groups_with_dots(question), usual[sample.subset], _is_in_thousands(question, accepted) or None)
        sign = next((sign for sign in signs if sign is not None), None)
        shown.append(sign)  # a program may have written the answers, so the language alone says nothing of them
        dotted.append(_is_in_such_a_language(question) if sign is None else sign)
    in_column = _has_decimal_commas((answer for accepted in answers for answer in accepted), all(shown), note)
    return [[DECIMAL_COMMA] * in_column + [DOTTED_THOUSANDS] * groups for groups in dotted]


def _is_in_thousands(question: str, accepted: Sequence[str]) -> bool:
    """Return whether the question has a number such as 90.000 or 1.200, and its answer is in the thousands too."""
    return bool(re.search(rf"{_DOTTED}(?<=00)", question)) and any(re.fullmatch(r"\d{4,}", text) for text in accepted)


def _has_decimal_commas(cells: Iterable[str], questions_do: bool, note: Callable[[str], None]) -> bool:
    """Return whether commas are decimal ones. Unambiguous numbers such as 2,5 or 2.5 decide how 1,125 is read."""
    numbers = [number for cell in cells for number in _NUMBER.findall(cell)]
    doubtful = [number for number in numbers if _EITHER.fullmatch(number)]
    sure = [number for number in numbers if not _EITHER.fullmatch(number)]
    comma = next(filter(_WITH_COMMA.fullmatch, sure), None)
    point = next(filter(_WITH_POINT.fullmatch, sure), None)
    if comma and point and doubtful:
        raise EvalkitError(
            f"The answers have both {comma} and {point}, so {doubtful[0]} could be read in two ways. "
            "Write them all with a decimal point, or all with a decimal comma."
        )
    # A program that writes the decimal 1.25 adds no 0 to it.
    thousands = next((number for number in doubtful if "." in number and number.endswith("0")), None)
    if questions_do and thousands and not (comma or point):
        note(f"The questions group thousands with a dot, so the answer {thousands} is {thousands.replace('.', '')}.")
        return True
    if comma and doubtful:
        note(f"The answers have decimal commas, as in {comma}, so {doubtful[0]} is {with_decimal_points(doubtful[0])}.")
    if not (comma or point) and (grouped := next((number for number in doubtful if "," in number), None)):
        note(
            f"The answer {grouped} is read as {grouped.replace(',', '')}. "
            f"If its comma is a decimal one, write it as {grouped.replace(',', '.')}."
        )
    if not (comma or point) and (dotted := next((number for number in doubtful if "." in number), None)):
        note(
            f"The answer {dotted} is read with a decimal point. "
            f"If that point groups thousands, write it as {dotted.replace('.', '')}."
        )
    return bool(comma) and not point
