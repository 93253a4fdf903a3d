"""A row's options, in any of the ways that files hold them."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from evalkit.plugin import BadRowError, Row

from ..scorers.letters import letters
from ..user_rows import is_blank, structured, text_of
from . import columns

LETTERED = re.compile(r"\(?([A-Za-z])[.):]\s+(.+)", re.DOTALL)
_OPTION_LINE = re.compile(r"(?:\(?(?P<letter>[A-Z])[.)]|-) ++(?P<text>.+)")
_USUAL = ("choices", "options", "endings", "candidates", "alternatives", "mc1_targets", "target_scores")
_COLUMN = re.compile(r"(?:option|choice|answer|op)[ _-]?([a-z]|\d{1,3})|([a-z])")


class Choices(NamedTuple):
    """A question's options, as its row has them."""

    texts: list[str]
    names: list[str]  # what the file calls them
    marked: tuple[int, ...]  # the right ones, where the options themselves tell

    @property
    def are_relettered(self) -> bool:
        """Whether the file's letters are other than those that the model is shown."""
        return all(map(_is_letter, self.names)) and self.names != letters(len(self.names))


def _is_letter(name: str) -> bool:
    return bool(re.fullmatch("[A-Z]", name))


def _is_mark(value: Any) -> bool:
    return isinstance(value, int | float) and value in (0, 1)


def _marked(given: Any) -> tuple[list[Any], tuple[int, ...]] | None:
    """Return the options and the right ones, if each has a 1 or a 0, as in TruthfulQA and BIG-bench."""
    if not isinstance(given, dict):
        return None
    if isinstance(given.get("choices"), list) and isinstance(given.get("labels"), list):
        texts, marks = given["choices"], given["labels"]
    else:  # Parquet gives every row the keys of all rows
        texts = [text for text, mark in given.items() if mark is not None]
        marks = [given[text] for text in texts]
        if [str(text).upper() for text in texts] == letters(len(texts)):  # options that are 0 and 1
            return None
    if not (marks and len(marks) == len(texts) and all(map(_is_mark, marks))):
        return None
    if not any(marks):
        raise BadRowError("it marks none of its options as right")
    return texts, tuple(place for place, mark in enumerate(marks) if mark)


def _in_columns(fields: dict[str, Any], answer_key: str | None) -> list[Any]:
    keys = {m[1] or m[2]: key for key in fields if key != answer_key and (m := _COLUMN.fullmatch(key))}
    order = sorted(keys, key=lambda name: name.zfill(3))
    if len(order) > 1 and order[0].isalpha() and order != [name.lower() for name in letters(len(order))]:
        raise BadRowError(f"its options' columns ({', '.join(order)}) leave out a letter")
    return [fields[keys[name]] for name in order] if len(order) > 1 else []


def _by_name(given: Any) -> list[tuple[Any, Any]]:
    if isinstance(given, dict) and isinstance(given.get("text"), list):
        return list(zip(given.get("label") or letters(len(given["text"])), given["text"], strict=False))
    if isinstance(given, dict):
        names = sorted(str(name).strip().upper() for name in given)
        if names == letters(len(given)) or all(map(_is_letter, names)):
            return sorted(given.items(), key=lambda pair: str(pair[0]).strip().upper())
        return list(given.items())
    if not isinstance(given, list):
        raise BadRowError('its options are not a list; write them as ["one", "two"], or in columns A, B and so on')
    pairs = zip(letters(len(given)), given, strict=True)
    if given and all(isinstance(item, dict) and "text" in item for item in given):
        return [(item.get("label", name), item["text"]) for name, item in pairs]
    return list(pairs)


def as_lines(options: Sequence[str]) -> str:
    """Write options as the model is shown them, each on a line after its letter."""
    return "\n".join(f"{label}. {text}" for label, text in zip(letters(len(options)), options, strict=True))


def split_off(question: str) -> tuple[str, Choices] | None:
    """Return the question alone and its options, if it ends in a line for each, as in BIG-Bench Hard."""
    lines = question.rstrip().split("\n")
    options: list[re.Match[str]] = []
    while lines and (option := _OPTION_LINE.fullmatch(lines[-1].strip())):
        options.append(option)
        lines.pop()
    options.reverse()
    stem, names = "\n".join(lines).rstrip(), letters(len(options))
    is_lettered = [match["letter"] for match in options] == names
    is_listed = stem.endswith("Options:") and not any(match["letter"] for match in options)
    stem = stem.removesuffix("Options:").rstrip()
    if not (stem and len(options) > 1 and (is_lettered or is_listed)):
        return None
    return stem, Choices([match["text"] for match in options], names, ())


def with_wrong_answers(row: Row, right: Any, wrong_columns: Sequence[str]) -> Choices:
    """Return the options of a row that has its right answer in one column and each wrong one in another (GPQA)."""
    texts = [text_of(right)]
    for name in wrong_columns:
        if (text := columns.cell(row, name)) is None:
            raise BadRowError(f"its {name!r} is missing or empty")
        texts.append(text)
    return Choices(texts, letters(len(texts)), (0,))


def choices_of(row: Row, named: str | None, answer_key: str | None) -> Choices | None:
    """Return a row's options, or None if no field holds them. `named` is `--choices-column`."""
    fields = columns.fields(row)
    usual = [name for name in _USUAL if name in fields and name != answer_key and fields[name]]
    is_listed = bool(named or usual)
    if is_listed:
        given = structured(fields[columns.key(row, named, usual, "--choices-column")])
    elif not (given := _in_columns(fields, answer_key)):
        return None
    given, marked = _marked(given) or (given, ())
    pairs = _by_name(given)
    while pairs and is_blank(pairs[-1][1]):
        pairs.pop()
    if len(pairs) < 2:
        raise BadRowError("it has fewer than two options")
    if any(value is None or (value == "" and not is_listed) for _, value in pairs):
        raise BadRowError("one of its options is empty")
    texts, names = [text_of(value) for _, value in pairs], [str(name).strip().upper() for name, _ in pairs]
    lettered = [match for text in texts if (match := LETTERED.fullmatch(text))]
    if [match[1].upper() for match in lettered] == names:
        texts = [match[2] for match in lettered]
    return Choices(texts, names, marked)
