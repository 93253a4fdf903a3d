"""The test that every API plugin should pass, on a server of its own on loopback."""

import json
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, NamedTuple

from ..store.store import Store
from . import perf

_KEY = "conformance-key-4f9c27"
_CUTS = 24  # the places at which a reply is cut short
_HEAD = b"HTTP/1.1 %d -\r\nConnection: close\r\nTransfer-Encoding: chunked\r\n\r\n"


class _Reply(NamedTuple):
    what: str
    pieces: list[bytes]
    expected: tuple[str, ...]  # error kinds, or `ok`, which then must have the right results
    status: int = 200
    dropped: bool = False  # the connection closes in mid-body


def _cases(reply: bytes, error: bytes) -> list[_Reply]:
    lines = reply.splitlines(keepends=True)
    separator = b"\n\n" if b"\n\n" in reply.strip() else b"\n"
    whole = reply.lstrip().startswith((b"{", b"[")) and _is_json(reply)
    opening = b"" if whole else reply.partition(separator)[0] + separator
    broken = ("truncated", "protocol")
    echo = json.dumps({"error": {"message": f"The key {_KEY} is wrong."}}).encode()
    cases = [
        _Reply("the reply", [reply], ("ok",)),
        _Reply("the reply, a few bytes at a time", [reply[at : at + 3] for at in range(0, len(reply), 3)], ("ok",)),
        _Reply("the reply with CRLF line ends", [line.replace(b"\n", b"\r\n") for line in lines], ("ok",)),
        _Reply("an error inside a 200", [opening + error], ("server",)),
        _Reply("only the reply's opening", [opening or reply[: len(reply) // 2]], broken),
        _Reply("a connection lost after the opening", [opening or reply[: len(reply) // 2]], broken, dropped=True),
        _Reply("an empty body", [], broken),
        _Reply("a web page", [b"<html>Sign in</html>"], broken),
        _Reply("another API's JSON", [b'{"hello": "world"}'], broken),
        _Reply("HTTP 401 that quotes the key", [echo], ("http",), 401),
        _Reply("HTTP 503 with the reply as its body", [reply], ("http",), 503),
    ]
    # A cut may fall after the last output. The request may then be ok, but only if its output is complete.
    cuts = range(1, len(reply), max(1, len(reply) // _CUTS))
    return cases + [_Reply(f"the reply cut after {at} bytes", [reply[:at]], (*broken, "output")) for at in cuts]


def _is_json(data: bytes) -> bool:
    with suppress(ValueError):
        json.loads(data)
        return True
    return False


@contextmanager
def _serving(cases: list[_Reply], heard: list[tuple[str, bytes]]) -> Iterator[str]:
    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_POST(self) -> None:
            heard.append((str(self.headers), self.path.encode() + self.rfile.read(int(self.headers["Content-Length"]))))
            case = cases[len(heard) - 1]
            self.close_connection = True
            with suppress(OSError):
                self.wfile.write(_HEAD % case.status)
                for piece in case.pieces:
                    self.wfile.write(b"%x\r\n%b\r\n" % (len(piece), piece))
                self.wfile.write(b"" if case.dropped else b"0\r\n\r\n")

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def check_api(
    api: str,
    *,
    reply: bytes,
    error: bytes,
    output: str | None,
    prompt_tokens: int | None = None,
    completion_tokens: int | None = None,
    **options: Any,
) -> None:
    """Raise AssertionError unless the plugin parses `reply` correctly, and fails every corrupted form of it.

    `reply` is a good body, which holds `output` and, if given, these counts. `error` is how the server reports
    a failure inside a 200: an event, or a body. `options` are more keywords of `perf`, such as `plugin`.
    """
    cases, heard = _cases(reply, error), list[tuple[str, bytes]]()
    with tempfile.TemporaryDirectory() as folder, _serving(cases, heard) as url:
        fixed = {"api": api, "url": url, "api_key": _KEY, "number": len(cases), "db": f"{folder}/check.db"}
        fixed["warmup_num"] = 0  # each request gets the next case
        runs = perf(**{"model": "m", "no_test_connection": True} | options | fixed | {"quiet": True})
        with Store(f"{folder}/check.db") as store:
            rows = list(store.requests(run.id for run in runs))
        stored = b"".join(file.read_bytes() for file in Path(folder).iterdir())
    faults = []
    if _KEY.encode() in stored:
        faults.append("the key is stored in the database")
    if any(_KEY.encode() in rest for _, rest in heard):
        faults.append("the key is sent in the path or the body")
    if len(rows) != len(cases):
        faults.append(f"{len(rows)} of {len(cases)} requests were sent")
    for case, row in zip(cases, rows, strict=False):
        ending = row.error_kind or row.status
        if ending != "ok" or not {"ok", "output"} & set(case.expected):
            if ending not in case.expected:
                wanted = " or ".join(kind for kind in case.expected if kind != "output")
                faults.append(f"{case.what} ends as {ending}, not {wanted}")
        elif row.output != output:
            faults.append(f"{case.what} is ok with the output {row.output!r}, not {output!r}")
        elif "ok" in case.expected:
            for name, right in (("prompt", prompt_tokens), ("completion", completion_tokens)):
                if right not in (None, count := getattr(row, f"{name}_tokens")):
                    faults.append(f"{case.what} gives {count} {name} tokens, not {right}")
    if faults:
        raise AssertionError("\n- ".join([f"--api {api} does not conform:", *faults]))
