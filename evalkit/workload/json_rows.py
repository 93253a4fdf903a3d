"""Rows from lines of text or JSON, or from one JSON array, told apart by content."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import msgspec

from ..errors import BadRowError, EvalkitError
from .text_file import MAX_LINE, TextFile, open_text

MAX_DEPTH = 100
_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
# Prompts may well begin with "[INST]" or "{name}", so a bracket alone does not make a line JSON.
_LOOKS_JSON = re.compile(r"""\s*(\[\s*)*\{\s*("|\}|'\w+'\s*:)""")
_OPENS_ARRAY = re.compile(r'\s*\[\s*(\{\s*["}]|"|\[\s*[{\d]|\]\s*$)')
_SPACE = re.compile(r"\s*")
_SURROGATE = re.compile("[\ud800-\udfff]")
_CHUNK = 2**20

Found = Iterator[tuple[int, Any]]  # a line number, with a value or a BadRowError


class Stray(str):
    """A line of plain text in a file of JSON."""


def opening(path: Path, encoding: str | None) -> str:
    with open_text(path, encoding) as file:
        return file.read(2**16).lstrip()


def looks_like_json(start: str) -> bool:
    return bool(_LOOKS_JSON.match(start) or _OPENS_ARRAY.match(start))


def rows(path: Path, suffix: str, encoding: str | None) -> Found:
    start = opening(path, encoding)
    first_line = start.partition("\n")[0].strip()
    named_json = suffix in _JSON_SUFFIXES
    spread = first_line == "{" or (named_json and first_line.endswith((",", "[", "{")))
    with open_text(path, encoding) as file:
        if (_OPENS_ARRAY.match(start) or spread) and not _lines_of_lists(start, path, encoding):
            yield from _Document(file).rows()
        else:
            yield from _lines(
                file, named_json or looks_like_json(start) or bool(_LOOKS_JSON.match(start.partition("\n")[2]))
            )


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and "role" in {key.strip().lower() for key in value}


def _lines_of_lists(start: str, path: Path, encoding: str | None) -> bool:
    """Whether the opening bracket belongs to the first of several lines, not to the whole file."""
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
    if text.count("{") + text.count("[") > MAX_DEPTH:
        level, depth = [value], 0
        while level := [v for item in level if isinstance(item, dict | list) for v in _members(item)]:
            if (depth := depth + 1) > MAX_DEPTH:
                return BadRowError(f"its JSON is nested over {MAX_DEPTH} deep")
    if "\\ud" in text.lower() and _SURROGATE.search(json.dumps(value, ensure_ascii=False)):
        return BadRowError("it holds half of a surrogate pair, which is not text")
    return value


def _members(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container


def _parse(line: str) -> Any:
    try:
        try:
            value = msgspec.json.decode(line)
        except msgspec.DecodeError:
            value = json.loads(line, strict=False)  # NaN, or a raw tab in a string
    except RecursionError:
        return BadRowError(f"its JSON is nested over {MAX_DEPTH} deep")
    except ValueError as error:
        where = f" at column {error.colno}" if isinstance(error, json.JSONDecodeError) else ""
        return BadRowError(f"it is not valid JSON ({getattr(error, 'msg', error)}{where})")
    return _checked(value, line)


def _lines(file: TextFile, json_file: bool) -> Found:
    numbered = ((number, line) for number, raw in enumerate(file.lines(), 1) if (line := raw.strip()))
    head = list(islice(numbered, 3))
    quoted = len(head) > 1 and all(line[0] == '"' and isinstance(_parse(line), str) for _, line in head)
    for number, line in chain(head, numbered):
        if _LOOKS_JSON.match(line) or (json_file and re.match(r"\{|\[\s*($|[^A-Za-z\s])", line)):
            yield number, _parse(line)
        elif (json_file or quoted) and line[0] == '"' and isinstance(value := _parse(line), str):
            yield number, value
        else:
            yield number, Stray(line) if json_file else line


class _Document:
    """An array's elements, or objects that span lines, one at a time."""

    def __init__(self, file: TextFile) -> None:
        self._file = file
        self._text, self._at, self._line = "", 0, 1
        self._decode = json.JSONDecoder(strict=False).raw_decode

    def rows(self) -> Found:
        while mark := self._peek():
            if mark != "[":
                yield self._value()
                continue
            elements = self._elements()
            for line, value in elements:
                # A list of messages is one conversation, not one row for each message.
                yield line, [value, *(item for _, item in elements)] if _is_message(value) else value

    def _elements(self) -> Found:
        self._advance(self._at + 1)
        while self._peek() != "]":
            yield self._value()
            if self._peek() == ",":
                self._advance(self._at + 1)
            elif self._peek() != "]":
                raise self._broken(self._line, "a comma or a closing bracket is missing")
        self._advance(self._at + 1)

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _more(self) -> bool:
        rest = self._text[self._at :]
        if len(rest) > MAX_LINE:
            raise self._file.too_long(self._line)
        more = self._file.read(max(_CHUNK, min(len(rest), MAX_LINE - len(rest))))
        self._text, self._at = rest + more, 0
        return bool(more)

    def _peek(self) -> str:
        while True:
            self._advance(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._more():
                return self._text[self._at : self._at + 1]

    def _value(self) -> tuple[int, Any]:
        while True:
            try:
                value, end = self._decode(self._text, self._at)
            except json.JSONDecodeError as error:
                line = self._line + self._text.count("\n", self._at, error.pos)
                cut_off = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated")
                if not (cut_off and self._more()):
                    raise self._broken(line, error.msg) from None
            except (RecursionError, ValueError):
                raise self._broken(self._line, f"it is nested over {MAX_DEPTH} deep, or has a huge number") from None
            else:
                size = end - self._at
                if end == len(self._text) and self._more():  # a number may go on in the next chunk
                    continue
                end = self._at + size
                found = self._line, _checked(value, self._text[self._at : end])
                self._advance(end)
                return found

    def _broken(self, line: int, reason: str) -> EvalkitError:
        return EvalkitError(f"{self._file.path}, line {line}: this is not valid JSON ({reason}). Mend the file.")
