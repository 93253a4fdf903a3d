"""The one way to the console: redacted, and free of control codes."""

import os
import re
import sys
import textwrap
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, TextIO

from ..redact import Redactor

if TYPE_CHECKING:
    from rich.live import Live

# Control codes, the marks that reorder text, and halves of surrogate pairs.
_UNSAFE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def harmless(text: str) -> str:
    """Return text with its control codes escaped."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def one_line(text: str) -> str:
    """Return harmless text on one line."""
    return harmless(" ".join(text.split()))


def wrap(text: str, indent: str = "", first: str | None = None) -> str:
    """Return harmless text in lines of 80 columns. The first begins with `first`, and the others with `indent`."""
    first = indent if first is None else first
    return textwrap.fill(one_line(text), 80, initial_indent=first, subsequent_indent=indent, break_on_hyphens=False)


def _abandon(stream: TextIO) -> None:
    """Send the rest of a stream that has failed to nowhere, or the flush at exit would fail too."""
    with suppress(OSError), open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


@contextmanager
def standard_output() -> Iterator[TextIO]:
    """Yield standard output, for data. If a reader such as `head` leaves, the block ends and the command goes on."""
    try:
        yield sys.stdout
        sys.stdout.flush()
    except BrokenPipeError:
        _abandon(sys.stdout)


class Terminal:
    """The console. Results go to standard output, and all else to standard error."""

    def __init__(self, redactor: Redactor, *, quiet: bool = False) -> None:
        self.redactor, self.quiet = redactor, quiet
        self.live = sys.stderr is not None and not sys.stderr.closed and sys.stderr.isatty()
        self.live &= os.environ.get("TERM") != "dumb"
        self._view: Live | None = None
        self._noted: set[str] = set()
        self._lock = threading.RLock()

    def result(self, text: str) -> None:
        self._write(sys.stdout, harmless(self.redactor.text(text)) + "\n")

    def message(self, text: str) -> None:
        with self._lock:
            self.draw()
            self._write(sys.stderr, harmless(self.redactor.text(text)) + "\n")

    def note(self, text: str) -> None:
        """Give a message, unless it has been given before."""
        if text not in self._noted:
            self._noted.add(text)
            self.message(text)

    def status(self, text: str) -> None:
        if not self.quiet:
            self.message(text)

    def draw(self, *lines: str) -> None:
        """Replace the live view. With no lines, clear it."""
        with self._lock, suppress(OSError):
            if lines:
                from rich.console import Console
                from rich.live import Live
                from rich.text import Text

                self._view = self._view or Live(
                    console=Console(stderr=True), auto_refresh=False, transient=True, redirect_stderr=False
                )
                self._view.start()
                text = harmless(self.redactor.text("\n".join(lines)))
                self._view.update(Text(text, no_wrap=True, overflow="crop"), refresh=True)
            elif view := self._view:
                self._view = None
                view.stop()

    def _write(self, stream: TextIO | None, text: str) -> None:
        """Write to a stream. A console that is gone must not cost the run, or the files still to be written."""
        if stream is None or stream.closed:
            return
        try:
            stream.write(text)
            stream.flush()
        except OSError as error:
            _abandon(stream)
            if stream is not sys.stderr and not isinstance(error, BrokenPipeError):  # a reader such as `head` may leave
                self.message(f"Standard output cannot be written: {error.strerror}.")
