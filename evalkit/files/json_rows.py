"""The rows of a file of JSON, JSON Lines or plain text, whichever its content is."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import msgspec

from ..errors import BadRowError, EvalkitError
from .fields import key_of
from .text import MAX_LINE, NumberedRows, TextFile, open_text, opening

MAX_DEPTH = 100
_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
# Prompts may well begin with "[INST]" or "{name}", so a bracket alone does not make a line JSON.
_LOOKS_JSON = re.compile(r"""\s*(\[\s*)*\{\s*("|\}|'\w+'\s*:)""")
_OPENS_ARRAY = re.compile(r'\s*\[\s*(\{\s*["}]|"|\[\s*[{\d]|\]\s*$)')
# What may stand before a value, or at the end of the text: outside an array, and after one of its elements.
_OUTSIDE = re.compile(r"\s*(?:\[\s*\]\s*)*(?P<opens>\[\s*)?")
_INSIDE = re.compile(r"\s*(?:,?\s*(?P<closes>\])|,\s*)")
_SURROGATE = re.compile("[\ud800-\udfff]")
_CHUNK = 2**20
_TINY = re.compile(r"[eE]-\d{3}")


def _float(text: str) -> float | str:
    """Parse a number. One that is too small for a float stays text, or it would be 0."""
    number = float(text)
    return text if not number and _TINY.search(text) else number


_DECODER = json.JSONDecoder(strict=False, parse_float=_float)  # scripts leave raw tabs in strings


class Stray(str):
    """A line of plain text in a file of JSON."""


def looks_like_json(start: str) -> bool:
    """Return whether a text opens with a JSON object or array, and not with a prompt such as "[INST]"."""
    return bool(_LOOKS_JSON.match(start) or _OPENS_ARRAY.match(start))


def text_rows(path: Path, suffix: str, encoding: str | None) -> NumberedRows:
    """Yield the rows of a file of plain text, JSON Lines or JSON, whichever its content is."""
    start = opening(path, encoding)
    first_line = start.partition("\n")[0].strip()
    named_json = suffix in _JSON_SUFFIXES
    spread = first_line == "{" or (named_json and first_line.endswith((",", "[", "{")))
    with open_text(path, encoding) as file:
        if (_OPENS_ARRAY.match(start) or spread) and not _lines_of_lists(start, path, encoding):
            yield from _document(file)
        else:
            second_is_json = bool(_LOOKS_JSON.match(start.partition("\n")[2]))
            yield from _lines(file, named_json or looks_like_json(start) or second_is_json)


def is_message(value: Any) -> bool:
    """Return whether a value is a chat message: an object with a role."""
    return isinstance(value, dict) and "role" in {key_of(key) for key in value}


def _lines_of_lists(start: str, path: Path, encoding: str | None) -> bool:
    """Return whether the opening bracket belongs to the first of several lines, not to the whole file."""
    if not start.startswith("["):
        return False
    with open_text(path, encoding) as file:
        text = file.read(MAX_LINE // 4).lstrip()
    first, _, rest = text.partition("\n")
    rest = rest.lstrip()
    if not rest or first.rstrip().endswith((",", "[", "{")) or rest[0] in ",]}":
        return False
    return first.rstrip().endswith("]") or rest[0] == "["


def _checked(value: Any, text: str) -> Any:
    """Return a text's parsed value, or a BadRowError if it could not be written as JSON again."""
    if text.count("{") + text.count("[") > MAX_DEPTH:
        level, depth = [value], 0
        while level := [v for item in level if isinstance(item, dict | list) for v in _members(item)]:
            if (depth := depth + 1) > MAX_DEPTH:
                return BadRowError(f"its JSON is nested over {MAX_DEPTH} deep")
    if ("\\ud" in text or "\\uD" in text) and _SURROGATE.search(json.dumps(value, ensure_ascii=False)):
        return BadRowError("it has an unpaired Unicode surrogate, which is not valid text")
    return value


def _members(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container


def _parse(line: str) -> Any:
    if line.count("{") + line.count("[") <= MAX_DEPTH and not (("e-" in line or "E-" in line) and _TINY.search(line)):
        try:
            return msgspec.json.decode(line)  # it halves the time to read a large log, but takes only strict JSON
        except ValueError:
            pass
    try:
        value = _DECODER.decode(line)
    except RecursionError:
        return BadRowError(f"its JSON is nested over {MAX_DEPTH} deep")
    except ValueError as error:
        where = f" at column {error.colno}" if isinstance(error, json.JSONDecodeError) else ""
        return BadRowError(f"it is not valid JSON ({getattr(error, 'msg', error)}{where})")
    return _checked(value, line)


def _lines(file: TextFile, json_file: bool) -> NumberedRows:
    numbered = ((number, line) for number, raw in enumerate(file.lines(), 1) if (line := raw.strip()))
    head = list(islice(numbered, 3))
    quoted = len(head) > 1 and all(line[0] == '"' and isinstance(_parse(line), str) for _, line in head)
    for number, line in chain(head, numbered):
        is_object = line.startswith('{"') or _LOOKS_JSON.match(line)
        if is_object or (json_file and re.match(r"\{|\[\s*($|[^A-Za-z\s])", line)):
            yield number, _parse(line)
        elif (json_file or quoted) and line[0] == '"' and isinstance(value := _parse(line), str):
            yield number, value
        else:
            yield number, Stray(line) if json_file else line


def _document(file: TextFile) -> NumberedRows:
    """Yield an array's elements, or objects that span lines. A list of messages is one row."""
    values = _values(file)
    for line, value, in_array in values:
        if in_array and is_message(value):
            yield line, [value, *(item for _, item, _ in values)]
        else:
            yield line, value


def _values(file: TextFile) -> Iterator[tuple[int, Any, bool]]:
    """Yield each value with its line and whether it is in an array. It reads in chunks, to bound memory.

    ijson would give no line numbers, refuse NaN and raw tabs, and silently put ? for half a surrogate pair.
    """
    text, at, line, in_array, whole = "", 0, 1, False, False
    while at < len(text) or in_array or not whole:
        gap = (_INSIDE if in_array else _OUTSIDE).match(text, at)
        try:
            if gap is None:
                place = len(text) - len(text[at:].lstrip())
                raise json.JSONDecodeError("a comma or a closing bracket is missing", text, place)
            has_value = gap.lastgroup != "closes" and (in_array or gap.lastgroup == "opens" or gap.end() < len(text))
            value, end = _DECODER.raw_decode(text, gap.end()) if has_value else (None, gap.end())
            if end == len(text) and not whole:  # a number may go on beyond the window
                raise json.JSONDecodeError("the text ends", text, end)
        except json.JSONDecodeError as error:
            if whole or not (error.pos > len(text) - 16 or error.msg.startswith("Unterminated")):
                raise _broken(file, line + text.count("\n", at, error.pos), error.msg) from None
            if (held := len(text) - at) > MAX_LINE:
                raise file.too_long(line) from None
            more = file.read(max(_CHUNK, min(held, MAX_LINE - held)))
            text, at, whole = text[at:] + more, 0, not more
            continue
        except (RecursionError, ValueError):
            raise _broken(file, line, f"it is nested over {MAX_DEPTH} deep, or has a huge number") from None
        in_array = gap.lastgroup == "opens" or (in_array and has_value)
        if has_value:
            yield line + text.count("\n", at, gap.end()), _checked(value, text[gap.end() : end]), in_array
        at, line = end, line + text.count("\n", at, end)


def _broken(file: TextFile, line: int, reason: str) -> EvalkitError:
    return EvalkitError(f"{file.name}, line {line}: this is not valid JSON ({reason}). Fix the file.")
