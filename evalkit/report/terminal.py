"""The one way to the console: redacted, free of control codes, and in whatever encoding it has."""

import os
import re
import shutil
import sys
import textwrap
import threading
from contextlib import suppress
from typing import TextIO

from ..redact import Redactor

# Control codes, the marks that reorder text, and halves of surrogate pairs.
_UNSAFE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def harmless(text: str) -> str:
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def one_line(text: str) -> str:
    return harmless(" ".join(text.split()))


def wrap(text: str, indent: str = "", first: str | None = None) -> str:
    first = indent if first is None else first
    return textwrap.fill(one_line(text), 80, initial_indent=first, subsequent_indent=indent, break_on_hyphens=False)


class Terminal:
    def __init__(self, redactor: Redactor, *, quiet: bool = False) -> None:
        self.redactor, self.quiet = redactor, quiet
        self.live = sys.stderr is not None and not sys.stderr.closed and sys.stderr.isatty()
        self.live &= os.environ.get("TERM") != "dumb"
        self._drawn = 0  # lines
        self._noted: set[str] = set()
        self._lock = threading.RLock()

    def result(self, text: str) -> None:
        self._write(sys.stdout, harmless(self.redactor.text(text)) + "\n")

    def message(self, text: str) -> None:
        with self._lock:
            self.draw()
            self._write(sys.stderr, harmless(self.redactor.text(text)) + "\n")

    def note(self, text: str) -> None:
        """A message that is given only once."""
        if text not in self._noted:
            self._noted.add(text)
            self.message(text)

    def status(self, text: str) -> None:
        if not self.quiet:
            self.message(text)

    def draw(self, *lines: str) -> None:
        """Replaces the live view. With no lines, it clears it."""
        with self._lock:
            if lines or self._drawn:
                up, width = f"\x1b[{self._drawn - 1}A" if self._drawn > 1 else "", self.width - 1
                # Wrapping is off meanwhile, since wide characters would make a line take two.
                text = "\x1b[K\n".join(harmless(self.redactor.text(line))[:width] for line in lines)
                self._write(sys.stderr, f"\r{up}\x1b[?7l{text}\x1b[?7h\x1b[J")
            self._drawn = len(lines)

    @property
    def width(self) -> int:
        with suppress(OSError, ValueError):
            return os.get_terminal_size(sys.stderr.fileno()).columns or 80
        return shutil.get_terminal_size().columns

    def _write(self, stream: TextIO | None, text: str) -> None:
        """A console that is gone must not cost the run, or the files that are still to be written."""
        if stream is None or stream.closed:
            return
        encoding = stream.encoding or "utf-8"
        try:
            stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
            stream.flush()
        except OSError as error:
            with suppress(OSError), open(os.devnull, "wb") as nowhere:  # or the flush at exit would fail too
                os.dup2(nowhere.fileno(), stream.fileno())
            if stream is not sys.stderr and not isinstance(error, BrokenPipeError):  # a reader such as `head` may leave
                self.message(f"Standard output cannot be written: {error.strerror}.")
