"""Reads a user's text file in bounded memory, and refuses one that is not text."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, cast

from ..errors import EvalkitError, shown_path

MAX_LINE = 64 * 2**20
# Undecodable bytes are read as lone surrogates, so that the message can give their line.
_UNDECODED = re.compile("[\x00\udc80-\udcff]")

NumberedRows = Iterator[tuple[int, Any]]  # a line number, with a value or a BadRowError


class TextFile:
    """An open text file that counts its lines and refuses undecodable bytes. Any line end is read as LF."""

    def __init__(self, path: Path, stream: IO[str], encoding: str) -> None:
        self.name, self._stream, self._encoding = shown_path(path), stream, encoding
        self.line = 1  # of the next character

    def lines(self) -> Iterator[str]:
        while line := self._stream.readline(MAX_LINE + 1):
            if len(line) > MAX_LINE:
                raise self.too_long(self.line)
            yield self._checked(line).lstrip("\ufeff")  # concatenated files have byte-order marks in the middle

    def read(self, size: int) -> str:
        return self._checked(self._stream.read(size))

    def too_long(self, line: int) -> EvalkitError:
        return EvalkitError(f"{self.name}, line {line}: one row is over the limit of {MAX_LINE >> 20} MiB.")

    def _checked(self, text: str) -> str:
        if ("\0" in text or not text.isascii()) and (bad := _UNDECODED.search(text)):
            line = self.line + text.count("\n", 0, bad.start())
            has_nul = ", has a NUL character" if bad[0] == "\0" else ""
            raise _wrong_encoding(f"{self.name}, line {line}{has_nul}", self._encoding)
        self.line += text.count("\n")
        return text


def require_encoding(name: str | None) -> None:
    """Refuse an `--encoding` that Python does not know."""
    try:
        "".encode(name or "utf-8")
    except LookupError:
        raise EvalkitError(f"--encoding {name} is unknown. Try cp1252, gbk or utf-16-le.") from None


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
        raise _wrong_encoding(shown_path(path), encoding or "utf-8") from None
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise EvalkitError(f"{path} is a damaged gzip file ({error}). Download or create it again.") from error
    except OSError as error:
        raise EvalkitError(f"{path} cannot be read: {error.strerror}. Check the path.") from error


def read_text(path: Path, encoding: str | None = None) -> str:
    """Return all the text of a small file."""
    with open_text(path, encoding) as file:
        text = file.read(MAX_LINE + 1)
        if len(text) > MAX_LINE:
            raise EvalkitError(f"{file.name} is over the limit of {MAX_LINE >> 20} MiB.")
        return text


def opening(path: Path, encoding: str | None) -> str:
    """Return the start of a file's text, without leading white space."""
    with open_text(path, encoding) as file:
        return file.read(2**16).lstrip()
