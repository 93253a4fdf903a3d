"""Reads a user's text file in bounded memory."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from ..errors import EvalkitError

MAX_LINE = 64 * 2**20
_MARKS = [  # byte-order marks; UTF-32's begins with UTF-16's, so it comes first
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
]
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive, or a workbook that is not named .xlsx",
    b"\xd0\xcf\x11\xe0": "an old or a password-protected Excel workbook",
    b"%PDF-": "a PDF",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"{\\rtf": "rich text",
}
# Undecodable bytes are read as lone surrogates, so that the message can give their line.
_UNDECODED = re.compile("[\x00\udc80-\udcff]")


class TextFile:
    """Line ends of any kind are read as LF."""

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
            raise _wrong_encoding(f"{self.path}, line {line}", self._encoding)
        self.line += text.count("\n")
        return text


def _wrong_encoding(where: str, encoding: str) -> EvalkitError:
    return EvalkitError(
        f"{where}: this is not {encoding.removesuffix('-sig').upper()} text. Save the file as UTF-8, or name "
        "its encoding, such as --encoding cp1252, gbk or utf-16-le."
    )


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[TextFile]:
    try:
        with path.open("rb") as file:
            raw = cast(io.BufferedReader, gzip.GzipFile(fileobj=file)) if file.peek(2)[:2] == b"\x1f\x8b" else file
            start = raw.peek(8)
            for magic, kind in _NOT_TEXT.items():
                if start.startswith(magic):
                    raise EvalkitError(f"{path} is {kind}. Save it as CSV, JSON Lines or plain text.")
            encoding = next((name for mark, name in _MARKS if start.startswith(mark)), encoding or "utf-8")
            with io.TextIOWrapper(raw, encoding, errors="surrogateescape") as stream:
                yield TextFile(path, stream, encoding)
    except UnicodeError:
        raise _wrong_encoding(str(path), encoding or "utf-8") from None
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise EvalkitError(f"{path} is a damaged gzip file ({error}). Download or create it again.") from error
    except OSError as error:
        raise EvalkitError(f"{path} cannot be read: {error.strerror}. Check the path.") from error


def read_text(path: Path, encoding: str | None = None) -> str:
    """All of a small file."""
    with open_text(path, encoding) as file:
        text = file.read(MAX_LINE + 1)
        if len(text) > MAX_LINE:
            raise EvalkitError(f"{path} is over the limit of {MAX_LINE >> 20} MiB.")
        return text
