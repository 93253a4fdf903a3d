"""Splits a reply's bytes into events, however they arrive: server-sent events, JSON Lines or one whole body."""

import re
from collections.abc import Callable

from ..plugin import lines_between
from .recorder import Recorder

_MAX_EVENT = 16 * 2**20
_MAX_WHOLE = 64 * 2**20
# The SSE standard says to ignore such a line, but servers write one when a handler fails in mid-stream.
_BARE_ERROR = re.compile(rb'\{\s*"(error"\s*:\s*[{"]|object"\s*:\s*"error")').match
_EVENT_FRAME = re.compile(rb"((?:event: ?([\w.-]{1,64})\r?\n)?data: ?)\{[^\r\n]*+(\r?\n\r?\n)\Z").match

Parse = Callable[[bytes, str], None]


def _too_big(what: str, limit: int) -> ValueError:
    return ValueError(f"{what} is over the limit of {limit >> 20} MiB")


class Lines:
    """Frames one event per line. A line ends in CR, LF or CRLF."""

    def __init__(self, parse: Parse, reply: Recorder) -> None:
        self._parse, self._reply = parse, reply
        self._partial = bytearray()
        self._after_cr = False

    def feed(self, data: bytes) -> None:
        if self._after_cr and data.startswith(b"\n"):
            data = data[1:]
        self._after_cr = data.endswith(b"\r")
        lines = data.splitlines()  # on bytes, this knows no other line ends
        rest = lines.pop() if data and data[-1] not in b"\r\n" else b""
        if len(self._partial) + len(lines[0] if lines else rest) > _MAX_EVENT:
            raise _too_big("one event", _MAX_EVENT)
        if lines and self._partial:
            lines[0] = bytes(self._partial) + lines[0]
            self._partial.clear()
        self._partial += rest
        for line in lines:
            self._line(line)

    def _emit(self, data: bytes, name: str) -> None:
        if not self._reply.over:
            self._reply.event += 1
            self._parse(data, name)

    def _line(self, line: bytes) -> None:
        if line.strip():
            self._emit(line, "")

    def flush(self) -> None:
        """Parse what is left at the end of the body. If it is an incomplete event, the parser raises."""
        self.feed(b"\n\n\n")


class ServerSentEvents(Lines):
    """Frames events by the WHATWG standard, except that the last needs no blank line after it."""

    def __init__(self, parse: Parse, reply: Recorder) -> None:
        super().__init__(parse, reply)
        self._data = bytearray()
        self._name = ""
        self.stray = b""  # the first line that is not an SSE field, a sign that the reply is not SSE

    def lone_events(self, pieces: list[bytes]) -> tuple[list[bytes], str] | None:
        """Return the data and the type of the leading pieces that are each exactly one event, framed like the first."""
        if self._partial or self._data or self._name or self._after_cr or not (frame := _EVENT_FRAME(pieces[0])):
            return None
        return lines_between(pieces, frame[1], frame[3]), (frame[2] or b"").decode()

    def _line(self, line: bytes) -> None:
        if not line:
            data, name = bytes(self._data[:-1]), self._name
            self._data.clear()
            self._name = ""
            if data or name == "error":
                self._emit(data, name)
            return
        field, _, value = line.partition(b":")
        value = value.removeprefix(b" ")
        if field in (b"data", b"error"):  # older llama.cpp reports failures in an `error` field
            self._name = "error" if field == b"error" else self._name
            self._data += value + b"\n"
            if len(self._data) > _MAX_EVENT:
                raise _too_big("one event", _MAX_EVENT)
        elif _BARE_ERROR(line):
            self._emit(line, "error")
        elif field == b"event":
            self._name = value.decode(errors="replace")
        elif not self.stray and not (b"data".startswith(field) or field in (b"id", b"retry")):
            self.stray = line[:2000]


class Whole:
    """Frames the whole body as one event."""

    def __init__(self, emit: Callable[[bytes], None]) -> None:
        self._emit = emit
        self._body = bytearray()

    def feed(self, data: bytes) -> None:
        self._body += data
        if len(self._body) > _MAX_WHOLE:
            raise _too_big("a reply that is not streamed", _MAX_WHOLE)

    def flush(self) -> None:
        self._emit(bytes(self._body))
