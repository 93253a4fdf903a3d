"""Whether a column's numbers have a decimal comma. One reading holds for the whole column."""

import re
from collections.abc import Callable, Iterable

from evalkit.plugin import EvalkitError

_NUMBER = re.compile(r"\d[\d.,]*\d")
_EITHER = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_WITH_COMMA = re.compile(r"(?:\d+|[1-9]\d{0,2}(?:\.\d{3})+),\d+|[1-9]\d{0,2}(?:\.\d{3})+")
_WITH_POINT = re.compile(r"(?:\d+|[1-9]\d{0,2}(?:,\d{2,3})+)\.\d+|[1-9]\d{0,2}(?:,\d{2,3})+,\d{3}")


def with_decimal_points(text: str) -> str:
    """1.234,5 becomes 1234.5."""

    def converted(number: re.Match[str]) -> str:
        return number[0].replace(".", "").replace(",", ".") if _WITH_COMMA.fullmatch(number[0]) else number[0]

    return _NUMBER.sub(converted, text)


def has_decimal_commas(cells: Iterable[str], note: Callable[[str], None]) -> bool:
    """Whether commas are decimal ones. Unambiguous numbers such as 2,5 or 2.5 decide how 1,125 is read."""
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
