"""Reads a user's text file in bounded memory: whole, as a config, or as rows of plain text, JSON Lines or JSON."""

import gzip
import io
import json
import re
import tomllib
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, cast

import msgspec

from ..errors import BadRowError, EvalkitError
from ..plugin.options import Unquoted
from .fields import key_of

MAX_LINE = 64 * 2**20
# Undecodable bytes are read as lone surrogates, so that the message can give their line.
_UNDECODED = re.compile("[\x00\udc80-\udcff]")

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

NumberedRows = Iterator[tuple[int, Any]]  # a line number, with a value or a BadRowError
_MAX_ALIASES = 20  # nested YAML aliases can expand exponentially
_SWITCHES = {"yes": True, "on": True, "no": False, "off": False}  # text in YAML 1.2, where a server takes "no" for true


class TextFile:
    """An open text file that counts its lines and refuses undecodable bytes. Any line end is read as LF."""

    def __init__(self, path: Path, stream: IO[str], encoding: str) -> None:
        self.path, self._stream, self._encoding = path, stream, encoding
        self.line = 1  # of the next character

    def lines(self) -> Iterator[str]:
        while line := self._stream.readline(MAX_LINE + 1):
            if len(line) > MAX_LINE:
                raise self.too_long(self.line)
            yield self._checked(line).lstrip("\ufeff")  # concatenated files have byte-order marks in the middle

    def read(self, size: int) -> str:
        return self._checked(self._stream.read(size))

    def too_long(self, line: int) -> EvalkitError:
        return EvalkitError(f"{self.path}, line {line}: one row is over the limit of {MAX_LINE >> 20} MiB.")

    def _checked(self, text: str) -> str:
        if ("\0" in text or not text.isascii()) and (bad := _UNDECODED.search(text)):
            line = self.line + text.count("\n", 0, bad.start())
            has_nul = ", has a NUL character" if bad[0] == "\0" else ""
            raise _wrong_encoding(f"{self.path}, line {line}{has_nul}", self._encoding)
        self.line += text.count("\n")
        return text


def _wrong_encoding(where: str, encoding: str) -> EvalkitError:
    return EvalkitError(
        f"{where}: this is not {encoding.removesuffix('-sig').upper()} text. Name its encoding, such as --encoding "
        "cp1252, gbk or utf-16-le, or save it as plain text in UTF-8. Only gzip is unpacked, and a workbook or a "
        "Parquet file must be named .xlsx or .parquet."
    )


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[TextFile]:
    """Open a text file, which may be gzipped. A byte-order mark overrides `encoding`, whose default is UTF-8."""
    if path.suffix.lower() in (".pdf", ".rtf"):  # these can be all ASCII, so their markup would pass for prompts
        raise EvalkitError(f"{path} is a formatted document. Save it as CSV, JSON Lines or plain text.")
    try:
        with path.open("rb") as file:
            raw = cast(io.BufferedReader, gzip.GzipFile(fileobj=file)) if file.peek(2)[:2] == b"\x1f\x8b" else file
            # Without a mark it would guess, and take little-endian text that opens with 一 for big-endian.
            marked = json.detect_encoding(raw.peek(4))
            encoding = marked if marked in ("utf-8-sig", "utf-16", "utf-32") else encoding or "utf-8"
            with io.TextIOWrapper(raw, encoding, errors="surrogateescape") as stream:
                yield TextFile(path, stream, encoding)
    except UnicodeError:
        raise _wrong_encoding(str(path), encoding or "utf-8") from None
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise EvalkitError(f"{path} is a damaged gzip file ({error}). Download or create it again.") from error
    except OSError as error:
        raise EvalkitError(f"{path} cannot be read: {error.strerror}. Check the path.") from error


def read_text(path: Path, encoding: str | None = None) -> str:
    """Return all the text of a small file."""
    with open_text(path, encoding) as file:
        text = file.read(MAX_LINE + 1)
        if len(text) > MAX_LINE:
            raise EvalkitError(f"{path} is over the limit of {MAX_LINE >> 20} MiB.")
        return text


def _float(text: str) -> float | str:
    """Parse a number. One that is too small for a float stays text, or it would be 0."""
    number = float(text)
    return text if not number and _TINY.search(text) else number


_DECODER = json.JSONDecoder(strict=False, parse_float=_float)  # scripts leave raw tabs in strings


class Stray(str):
    """A line of plain text in a file of JSON."""


def opening(path: Path, encoding: str | None) -> str:
    """Return the start of a file's text, without leading white space."""
    with open_text(path, encoding) as file:
        return file.read(2**16).lstrip()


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
    return EvalkitError(f"{file.path}, line {line}: this is not valid JSON ({reason}). Fix the file.")


def read_config(path: Path) -> Any:
    """Return the values in a YAML, TOML or JSON config file, with each unquoted one kept as it was written.

    Raise ValueError if it is not valid, or has a key twice in one mapping.
    """
    text, suffix = read_text(path), path.suffix.lower()
    if suffix == ".json" or (text.lstrip().startswith("{") and suffix not in (".yaml", ".yml")):
        return json.loads(text, parse_float=_number, object_pairs_hook=_mapping)
    if suffix == ".toml":
        return tomllib.loads(text, parse_float=_number)
    return _read_yaml(text)


def _number(text: str) -> Unquoted:
    return Unquoted.of(text, float(text))


def _mapping(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ValueError(f"the key {repeated[0]} is there twice")
    return dict(pairs)


def _read_yaml(text: str) -> Any:
    from ruamel.yaml import YAML, AliasToken, ScalarNode
    from ruamel.yaml.constructor import DuplicateKeyError, SafeConstructor
    from ruamel.yaml.error import YAMLError

    class AsWritten(SafeConstructor):
        def construct_object(self, node: Any, deep: bool = False) -> Any:
            if node.tag.endswith((":timestamp", ":value")):  # no option takes a date, and = is text
                return node.value
            value = super().construct_object(node, deep)
            if isinstance(node, ScalarNode) and node.style is None:
                value = _SWITCHES.get(node.value.lower(), value)
            return Unquoted.of(node.value, value) if isinstance(value, int | float) else value

    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = AsWritten
    try:
        if sum(isinstance(token, AliasToken) for token in yaml.scan(text)) > _MAX_ALIASES:
            raise ValueError(f"it has over {_MAX_ALIASES} aliases")
        return yaml.load(text)
    except YAMLError as error:  # its own message quotes the line, which may hold an API key
        mark = getattr(error, "problem_mark", None)
        line = mark.line + 1 if mark else 1
        if isinstance(error, DuplicateKeyError):
            raise ValueError(f"the key at line {line} is there twice") from None
        raise ValueError(f"it is not valid YAML at line {line}; check its quotes, and indent with spaces") from None
