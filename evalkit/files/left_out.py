"""Finds what a file has that is not sent: a table's totals, a log's steps that called no model, and unused fields."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

from ..errors import BadRowError
from .fields import PROMPT_NAMES, Column, Fields, key_of, nested
from .images import MARK
from .text import NumberedRows

_LABEL = re.compile(
    r"(?:(?:grand |sub[- ]?)?totals?|totale|sum|(?:gesamt|zwischen)?summe|gesamt|итого|[合总總小][计計]"
    r"|(?P<mean>average|avg|mean|durchschnitt|moyenne|promedio|平均)|(?P<either>overall))"
    r"(?P<more>(?: \(?\w+\)?){0,3})[ :：.]*",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"[$€£¥ ]*(-?\d[\d,]*(?:\.\d*)?(?:[eE][-+]?\d+)?)[$€£¥% ]*")
_NO_TEXT = re.compile(r"[-–—]?[$€£¥%\d., ]*|=.*")  # a number in any notation, a dash or a formula
_COUNT = re.compile(r"\d+ [^\W\d]+")  # as in "2 questions"
# The columns in which Langfuse, LangSmith and Phoenix give a step's kind, and the kinds that generate no text.
_KIND_COLUMNS = {"type", "run_type", "span_kind"}
_OTHER_STEPS = {
    *("span", "event", "agent", "tool", "chain", "retriever", "reranker", "embedding"),
    *("evaluator", "guardrail", "parser", "prompt"),
}
_LOG_COLUMNS = ("trace_id", "traceid", "context.trace_id", "start_time", "starttime")
_QUESTION_COLUMNS = ("question", "prompt")  # a log calls a step's data `input`

_BEFORE_THE_PROMPT = ("system", "system_prompt", "history", "instruction", "context", "passage", "input")
_ASKING = (*PROMPT_NAMES, "problem", "<prompt>", "context", "passage")
# Metadata and reference answers, which never belong in a prompt.
_BOOKKEEPING = re.compile(
    r"(.*[_ -])?(id|idx|index|uid|uuid|no|number|answers?|answerkey|outputs?|responses?|reply|completion|targets?"
    r"|references?|ideal|expected|correct|solution|explanation|rationale|cot_content|subset|subject|category"
    r"|split|type|level|difficulty|language|lang|date|time|timestamp|url|method|file|meta|metadata|tags|notes?|comments?)"
    r"|unnamed: \d+|<prompt>|"
)
_SOURCE = re.compile(r"(.*[_ -])?(source|src)")
_REQUEST = "request."  # the prefix for a setting in a row's request body that an eval does not send
_NOT_PROSE = re.compile(r"(.*[_. -])?(images?|img|audio|video|choices|options|tools|label|tokens|temperature|top_p)|.")
_MEDIA_NAME = re.compile(
    r"(?!has|is[_ ]|n_|num|requires?|needs?|uses|contains)"
    r"(.*[_ -])?(image|img|picture|photo|figure|diagram|audio|video)s?"
    r"([_ -]?(\d+|url|uri|path|file|filename|name|bytes|data|base64|b64)s?)?"
)
_MEDIA_VALUE = re.compile(
    r"data:(image|audio|video)/.*|(\S+ ){0,4}\S+\.(png|jpe?g|gif|webp|bmp|tiff?|svg|wav|mp[34]|flac|ogg|webm)(\?\S*)?",
    re.IGNORECASE,
)
# A URL, a path, an id or base64. A `figure` of 12% is none, nor is a container's `image` such as nginx:1.25.
_REFERENCE = re.compile(r"\w+://.*|(?=.*[^\W\d])(\w:\\.*|[\w./\\+=\n-]+)|[{<].*|b['\"].*", re.DOTALL)
_NO_MEDIA = re.compile(r"none|null|nan|n/?a|no?|\[\]|\{\}", re.IGNORECASE)
_NOT_ASKED = re.compile(
    r"(.*[_ -])?(source|src)([_ -]url)?|(explanation|rationale|solution|notes?|comments?)([_ -].*)?"
)
_IMAGE_MARK = re.compile(r"!\[[^][\n]*\]\([^()\n]+\)|<img [^<>]*src=[^<>]*>|<\|?image(?:[ _]?\d+)?\|?>", re.IGNORECASE)
_ABOUT_MARKUP = re.compile(r"`|\b(?:markdown|html|xml|svg|jsx|tags?|tokens?|syntax)\b", re.IGNORECASE)
_NUMBERS_THAT_MATTER = ("label", "max_tokens", "max_completion_tokens", "temperature", "top_p")


class OtherRow(Enum):
    """The reason that a row is left out."""

    TOTAL = "a total"
    STEP = "no model call"


@dataclass
class _Sums:
    """The numbers of one column so far."""

    total: float = 0
    part: float = 0  # since the last subtotal
    count: int = 0
    last: float = math.nan

    def add(self, number: float) -> None:
        self.total, self.part = self.total + number, self.part + number
        self.count, self.last = self.count + 1, number

    def are_summed_up_by(self, number: float, label: re.Match[str]) -> bool:
        if not self.count or number == self.last + 1:  # the rows' own numbering
            return False
        decimals = len(f"{number:g}".partition(".")[2])
        is_mean = round(self.total / self.count, decimals) == number
        is_sum = math.isclose(number, self.total) or math.isclose(number, self.part)
        return is_mean if label["mean"] else is_sum or (is_mean and bool(label["either"]))


def _cells(row: dict[str, Any]) -> dict[str, str]:
    return {key_of(name): str(cell) for name, cell in row.items() if isinstance(cell, str | int | float) and cell != ""}


def _numbers(cells: dict[str, str]) -> dict[str, float]:
    matches = ((name, _NUMBER.fullmatch(cell)) for name, cell in cells.items())
    return {name: float(match[1].replace(",", "")) for name, match in matches if match}


def _prompt(row: dict[str, Any], column: Column) -> str:
    return _cells(row).get(next(iter(column.candidates(map(key_of, row))), ""), "")


def total_label(row: dict[str, Any], column: Column) -> re.Match[str] | None:
    """Return words such as "Total" or "Average score", if a table's row has them and no prompt besides."""
    prompt, cells = _prompt(row, column), list(_cells(row).values())
    if prompt:
        cells = cells[:1] if _NO_TEXT.fullmatch(prompt) or _COUNT.fullmatch(prompt) else [prompt]
    return next(filter(None, map(_LABEL.fullmatch, cells)), None) if len(row) > 1 else None


def _is_total(row: Any, column: Column, sums: Mapping[str, _Sums], count: int) -> tuple[bool, bool]:
    """Return whether a row below `count` others is a total wherever it stands, and whether it is one at the end.

    A word such as "Total" counts alone if the row's numbers sum up those above, or if it has only numbers and is first,
    is last or has an empty cell. A longer label counts only at the end, beside its column's sum, count or mean.
    """
    if not (isinstance(row, dict) and (label := total_label(row, column))):
        return False, False
    cells = _cells(row)
    numbers = _numbers(cells)
    has_sum = any(sums[name].are_summed_up_by(number, label) for name, number in numbers.items())
    if label["more"] or _prompt(row, column) not in ("", label.string):
        has_count = not label["mean"] and count in numbers.values()
        is_no_sum_to_do = re.findall(r"\d+", label["more"]) in ([], [str(count)])  # as "Sum 2 and 3" is
        return False, count > 1 and is_no_sum_to_do and (has_sum or has_count or len(cells) == 1)
    has_text = sum(not (_NO_TEXT.fullmatch(cell) or name in numbers) for name, cell in cells.items()) > 1
    is_plain = not has_text and (len(cells) < len(row) or not count)
    return is_plain or (has_sum and count > 1), has_sum or not has_text


def with_totals_marked(rows: NumberedRows, column: Column) -> NumberedRows:
    """Yield a table's numbered rows, with OtherRow.TOTAL in place of each total.

    A question may have a total's words, so the row's place and its numbers decide.
    """
    sums, count, held = defaultdict[str, _Sums](_Sums), 0, list[tuple[int, Any]]()
    for line, row in rows:
        is_total, is_total_if_last = _is_total(row, column, sums, count)
        held.append((line, OtherRow.TOTAL if is_total else row))
        if is_total or is_total_if_last:
            continue
        for _, each in held:
            if isinstance(each, dict):
                count += 1
                for name, number in _numbers(_cells(each)).items():
                    sums[name].add(number)
            elif each is OtherRow.TOTAL:
                for of_column in sums.values():
                    of_column.part = 0
        yield from held
        held.clear()
    yield from ((line, OtherRow.TOTAL) for line, _ in held)


def is_other_step(row: dict[str, Any]) -> bool:
    """Return whether it is a step in an application's log, such as a span or a tool's run, that called no model.

    A row with a question or an answer is kept, since an eval's data may have a `type` and a `start_time` too.
    """
    if _KIND_COLUMNS.isdisjoint(row):
        return False
    kinds = (str(cell).lower() for name, cell in row.items() if name in _KIND_COLUMNS)
    if _OTHER_STEPS.isdisjoint(kinds) or not any(name in row for name in _LOG_COLUMNS):
        return False
    cells = _cells(row)
    return "answer" not in cells and all(_NO_TEXT.fullmatch(cells.get(name, "")) for name in _QUESTION_COLUMNS)


def _holds_something(name: str, value: Any) -> bool:
    if isinstance(value, str):
        is_number = re.fullmatch(r"[-+\d.,]*|true|false", value.strip(), re.IGNORECASE)
        return bool(value.strip()) and (not is_number or name in _NUMBERS_THAT_MATTER)
    if isinstance(value, dict | list | bytes):
        return bool(value)
    return value is not None and name in _NUMBERS_THAT_MATTER


def _may_matter(name: str, value: Any, row: Fields) -> bool:
    if name.startswith(_REQUEST):
        return value is not None
    if _BOOKKEEPING.fullmatch(name) or not _holds_something(name, value):
        return False
    if _SOURCE.fullmatch(name):  # either the name of the row's origin, or the text to translate or to sum up
        is_a_name = isinstance(value, str) and re.fullmatch(r"[!-~]+", value)
        return not is_a_name or (name in ("source", "src") and "target" in row)
    return True


def unused_fields(row: Fields) -> Iterator[tuple[str, Any]]:
    """Yield the name and value of each unused field that may matter."""
    for name, value in row.items():
        if name in ("meta", "metadata") and isinstance(inner := nested(value), dict):
            for key, item in Fields(inner).items():
                is_read = f"{name}.{key}" in row.used or (key in row.used and row[key] == item)
                if not is_read and _may_matter(key, item, row):
                    yield f"{name}.{key}", item
        elif name not in row.used and _may_matter(name, value, row):
            yield name, value


def _is_media(name: str, value: Any) -> bool:
    value = nested(value)
    if isinstance(value, list):
        return any(_is_media(name, item) for item in value)
    if isinstance(value, dict):
        return any(_is_media(name, item) or _is_media(key_of(key), item) for key, item in value.items())
    if not _holds_something(name, value) or (isinstance(value, str) and _NO_MEDIA.fullmatch(value.strip())):
        return False
    if _NOT_ASKED.fullmatch(name):  # a scan that the text was taken from, or a part of the solution
        return False
    if not isinstance(value, str):
        return bool(_MEDIA_NAME.fullmatch(name))
    return bool(_MEDIA_VALUE.fullmatch(value) or (_MEDIA_NAME.fullmatch(name) and _REFERENCE.fullmatch(value)))


def _unsent_image_mark(row: Fields) -> str | None:
    """Return Markdown's or HTML's image, or a placeholder such as `<image>`, in a question that is sent without one."""
    if row.image_numbers:  # then a mark lacks one if none has its number, or it counts past them
        asking = sorted(row.used.intersection((*_ASKING, "options", "choices")))
        marks = [mark for name in asking for mark in MARK.finditer(str(row.get(name)))]
        lacking = [mark[0] for mark in marks if mark[1] and int(mark[1]) not in row.image_numbers]
        lacking += [mark[0] for mark in marks if not mark[1]][len(row.image_numbers) :]
        return next(iter(lacking), None)
    if any(_MEDIA_NAME.fullmatch(name) for name in row.used if dict.get(row, name)):
        return None
    for value in (value for name, value in row.items() if name in row.used and name in _ASKING):
        items = value if isinstance(value, list) else [value]
        texts = [item.get("content") if isinstance(item, dict) else item for item in items]
        if not all(isinstance(text, str) for text in texts):  # a message of several parts brings its image
            continue
        for text in map(str, texts):
            if (mark := _IMAGE_MARK.search(text)) and not _ABOUT_MARKUP.search(_IMAGE_MARK.sub("", text)):
                return mark[0]
    return None


def require_media_sent(row: Fields) -> None:
    """Refuse a parsed row whose image, sound or video was left unread: its text alone is another question."""
    if name := next((name for name, value in row.items() if name not in row.used and _is_media(name, value)), None):
        raise BadRowError(
            f"its {name[:40]!r} holds an image, a sound or a video, which is not sent; name a question's image "
            "with --image-column; if the question does not need it, remove that field, or name it in the "
            "unused_columns of a task's file"
        )
    if mark := _unsent_image_mark(row):
        numbers = ", ".join(map(str, sorted(row.image_numbers)))
        cure = f"its images have the numbers {numbers}" if numbers else "give each image in a field"
        if min(row.image_numbers, default=0) < 0:
            cure = "its columns do not say which has that number, so give each its own, or choose with --image-column"
        raise BadRowError(f"its text shows an image, as {mark[:40]!r}, which is not sent; {cure}")


def _advice(name: str, value: Any) -> str | None:
    is_text = isinstance(value, str) or (isinstance(value, list) and all(isinstance(item, str) for item in value))
    if name.startswith(_REQUEST):
        return "An eval takes a request's settings from the flags, such as --max-tokens and --extra-args."
    if name == "later_turns":
        return "Only the first of a row's turns is sent. `perf --multi-turn` sends them all."
    if name == "history":
        return "A history is sent only if it is a list of messages, or of pairs of a question and its reply."
    if name in _BEFORE_THE_PROMPT:
        return None if is_text else f"The field {name} is sent only if it is text, or a list of texts."
    if name in ("choices", "options"):
        return "Options are sent by eval --task multiple_choice."
    if not is_text or _NOT_PROSE.fullmatch(name):
        return None
    return "Text that belongs in the prompt is sent if the row has it in a top-level field named context, or system."


def unused_fields_note(file: str, fields: Mapping[str, Any]) -> str:
    """Return the note that lists the unused fields, with the advice that applies to them."""
    advice = dict.fromkeys(filter(None, (_advice(name, value) for name, value in fields.items())))
    return " ".join([f"These fields of {file} are not used: {', '.join(name[:40] for name in fields)}.", *advice])


def added_to_prompt(prompt: Any, row: Fields) -> list[str]:
    """Return the names of the other fields that were added to the prompt."""
    names = row.used.intersection(_BEFORE_THE_PROMPT)
    return [name for name in names if row[name] is not prompt and _holds_something(name, row[name])]
