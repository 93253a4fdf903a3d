"""HTTP/1.1 on non-blocking sockets, with arrival times from the kernel's timestamps where it has them."""

import asyncio
import socket
import ssl
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice, repeat
from operator import sub
from time import perf_counter
from typing import Any

import aiohappyeyeballs
import httptools

from ...plugin import Request
from ...plugin.scan import whole_chunks
from ...system import system
from ..record import Failure
from . import IDLE_AFTER, STALE_WITHIN, Destination, Receiver, lost, open_many, went_unread
from .reader import KernelClock, Reader

_READ_SIZE, _RECORD_SIZE = 2**16, 2**14

_WRITE_SIZE = 2**18  # a big request goes out in slices, with other streams read between them
_MAX_HEAD = 2**18


def _times_of_pieces(times: list[float], ends: list[int]) -> list[float]:
    """Return each piece's time, which is that of its read. `ends` has the number of pieces so far after each read."""
    if ends[:-1] == list(range(1, len(times))):  # as most often, each read but the last is one piece
        return times[:-1] + times[-1:] * (ends[-1] - len(times) + 1)
    return list(chain.from_iterable(map(repeat, times, map(sub, ends, [0, *ends]))))


class Tls:
    """TLS through memory buffers, so that evalkit still reads the socket itself and gets the kernel's timestamps."""

    def __init__(self, context: ssl.SSLContext, host: str) -> None:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._session = context.wrap_bio(self._incoming, self._outgoing, server_hostname=host)
        self.ended = False

    async def handshake(self, loop: asyncio.AbstractEventLoop, sock: socket.socket) -> None:
        while True:
            try:
                self._session.do_handshake()
            except ssl.SSLWantReadError:
                await loop.sock_sendall(sock, self._outgoing.read())
                if not (data := await loop.sock_recv(sock, _READ_SIZE)):
                    raise ConnectionError("the server closed the connection during the TLS handshake") from None
                self._incoming.write(data)
            else:
                return await loop.sock_sendall(sock, self._outgoing.read())

    def encrypt(self, data: bytes) -> bytes:
        self._session.write(data)
        return self._outgoing.read()

    def decrypt(self, reads: Iterable[bytes]) -> Iterator[bytes]:
        """Yield the plain text that each read completes."""
        incoming, read = self._incoming, self._session.read
        for data in reads:
            incoming.write(data)
            plain = b""
            try:
                while incoming.pending and not self.ended:
                    plain += (piece := read(_RECORD_SIZE))
                    self.ended = not piece
            except ssl.SSLWantReadError:
                pass
            yield plain


class DirectTransport:
    """The transport that writes to its sockets itself, and has a `Reader` read them."""

    def __init__(self, destination: Destination, reader: Reader) -> None:
        self.destination = destination
        self.loop = asyncio.get_running_loop()
        self.reader = reader
        self.idle: deque[_Connection] = deque()
        self.clock = KernelClock()
        self._addresses: list[Any] = []
        self._head: tuple[Any, bytes] = (None, b"")

    async def open(self, count: int) -> None:
        async def one() -> None:
            self.idle.appendleft(await self.connect())

        await open_many(count, one)

    def send(self, request: Request, receiver: Receiver) -> "_Call":
        self.clock.follow()
        call = _Call(self, self._encode(request), receiver)
        if self.idle:
            self.idle.pop().begin(call, waited=False)
        else:
            call.connect()
        return call

    async def close(self) -> None:
        while self.idle:
            self.idle.pop().close()

    def _encode(self, request: Request) -> bytes:
        key = (request.method, request.path, request.headers)
        if key != self._head[0]:
            lines = [f"{request.method} {self.destination.path(request)} HTTP/1.1"]
            lines += [f"{k}: {v}" for k, v in self.destination.headers(request).items() if k != "Content-Length"]
            self._head = (key, "\r\n".join(lines).encode() + b"\r\n")
        if request.method == "GET":
            return self._head[1] + b"\r\n"
        return b"%bContent-Length: %d\r\n\r\n%b" % (self._head[1], len(request.body), request.body)

    async def connect(self) -> "_Connection":
        destination, host = self.destination, self.destination.host
        async with asyncio.timeout(destination.network.connect_timeout):
            if not self._addresses:
                self._addresses = await self.loop.getaddrinfo(host, destination.port, type=socket.SOCK_STREAM)
            delay = 0.25 if len(self._addresses) > 1 else None
            sock = await aiohappyeyeballs.start_connection(self._addresses, happy_eyeballs_delay=delay)
            try:
                peer = sock.getpeername()[0]
                self._addresses = sorted(self._addresses, key=lambda info: info[4][0] != peer)
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                system.ask_for_timestamps(sock)
                tls = Tls(destination.tls, host) if destination.tls else None
                if tls:
                    await tls.handshake(self.loop, sock)
            except BaseException:
                sock.close()
                raise
        return _Connection(self, sock, tls)


class _Call:
    """A request, which may have to wait for a connection."""

    def __init__(self, transport: DirectTransport, data: bytes, receiver: Receiver) -> None:
        self.transport, self.data, self.receiver = transport, data, receiver
        self.connection: _Connection | None = None
        self._task: asyncio.Task[None] | None = None

    def connect(self) -> None:
        self._task = self.transport.loop.create_task(self._connect())

    def recover(self, closed: socket.socket) -> None:
        """Handle a reused connection that closed before any reply. This call takes ownership of its socket."""
        self._task = self.transport.loop.create_task(self._recover(closed))
        self._task.add_done_callback(lambda _: closed.close())

    async def _recover(self, closed: socket.socket) -> None:
        unread = await went_unread(closed)
        closed.close()
        if unread:
            self.receiver.unwritten()
        if unread or self.transport.destination.network.resend:
            await self._connect()
        else:
            self.receiver.closed(perf_counter(), lost(answered=False))

    async def _connect(self) -> None:
        try:
            connection = await self.transport.connect()
        except OSError as error:
            self.receiver.closed(perf_counter(), self.transport.destination.connect_failure(error))
        else:
            connection.begin(self, waited=True)

    def catch_up(self) -> None:
        if self.connection:
            self.connection.catch_up()

    def abort(self) -> None:
        if self.connection:
            self.connection.close()
        elif self._task:
            self._task.cancel()


class _Connection:
    """A socket that carries one request at a time, and decodes the TLS and HTTP of its replies."""

    def __init__(self, transport: DirectTransport, sock: socket.socket, tls: Tls | None) -> None:
        self._transport, self._sock, self._tls = transport, sock, tls
        self._opened = self._written = perf_counter()
        self._used = self._in_body = False
        self._status = self._head_size = 0
        self._reader = transport.reader
        self._call: _Call | None = None
        self._unsent = memoryview(b"")
        self._pieces: list[bytes] = []
        self.on_body = self._pieces.append
        self._parser: Any = httptools.HttpResponseParser(self)
        self._reader.add(sock, self, encrypted=tls is not None)

    def begin(self, call: _Call, waited: bool) -> None:
        self._call, call.connection = call, self
        self._headers: dict[str, str] = {}
        self._status = self._head_size = 0
        self._in_body = self._complete = self._keep = False
        self._unsent = memoryview(self._tls.encrypt(call.data) if self._tls else call.data)
        self._written = perf_counter()
        self._write()
        call.receiver.written(self._written, waited)
        if self._unsent:
            self._transport.loop.add_writer(self._sock.fileno(), self._write_more)

    def _write(self) -> None:
        try:
            self._unsent = self._unsent[self._sock.send(self._unsent[:_WRITE_SIZE]) :]
        except BlockingIOError:
            pass
        except OSError:  # the reader will find the close, or the server's refusal before it
            self._unsent = memoryview(b"")

    def _write_more(self) -> None:
        self._write()
        if not self._unsent:
            self._transport.loop.remove_writer(self._sock.fileno())

    def catch_up(self) -> None:
        """Parse what has been read. The receiver gets all of it in one call."""
        if self._parser is None:
            return
        reads, stamps, read_at = self._reader.take(self._sock)
        if not reads:
            return
        (times, lag), call = self._transport.clock.arrivals(stamps, read_at), self._call
        ends, failure = self._unwrap(reads)
        if call and not self._in_body and self._status:
            self._in_body = True
            call.receiver.head(self._status, self._headers, times[0])
        if call and (pieces := self._pieces.copy()):
            self._pieces.clear()
            call.receiver.body(pieces, _times_of_pieces(times, ends), lag, last=self._complete)
        if self._call and self._complete:
            self._release(self._call, times[-1], reusable=self._keep and not (failure or self._unsent))
        elif failure:
            self._fail(failure)
        elif self._tls and self._tls.ended:
            self.hung_up(clean=True)

    def _unwrap(self, reads: list[bytes]) -> tuple[list[int], Failure | None]:
        """Decode TLS and HTTP. Return the number of body pieces so far after each read, and any failure."""
        ends: list[int] = []
        feed, pieces = self._parser.feed_data, self._pieces
        unread = self._tls.decrypt(reads) if self._tls else iter(reads)
        try:
            for data in unread:
                if not self._status and data:
                    self._head_size += len(data)
                    if self._call is None or self._head_size > _MAX_HEAD:  # an idle connection is just closed
                        return ends, Failure("protocol", "the reply's headers are too long")
                before = len(pieces)
                feed(data)
                ends.append(len(pieces))
                # A read that was one whole chunk leaves the parser as it found it, so more such need not be fed.
                if not self._tls and len(pieces) == before + 1 and whole_chunks([data]) == pieces[before:]:
                    pieces += whole_chunks(reads[len(ends) :])
                    more = range(before + 2, len(pieces) + 1)
                    ends += more
                    next(islice(unread, len(more), len(more)), None)
        except ssl.SSLError as error:
            return ends, lost(True) if self._head_size else self._transport.destination.connect_failure(error)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            return [*ends, len(pieces)], Failure("protocol", f"the reply is not valid HTTP ({error})")
        return ends, None

    # httptools calls these, and `on_body`.

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._status:
            self._headers[name.decode("latin-1").lower()] = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        if self._complete:
            raise ValueError("a second reply")
        if self._parser.get_status_code() >= 200:
            self._status = self._parser.get_status_code()

    def on_message_complete(self) -> None:
        self._complete = bool(self._status)
        self._keep = self._parser.should_keep_alive()

    def _release(self, call: _Call, at: float, reusable: bool) -> None:
        self._call = call.connection = None
        self._used, self._in_body, self._status = True, False, 0
        if reusable and not (self._tls and self._tls.ended):
            self._transport.idle.append(self)
        else:
            self.close()
        call.receiver.closed(at, None)

    def hung_up(self, clean: bool) -> None:
        self.catch_up()
        call, now = self._call, perf_counter()
        was_reused = self._used or self._written - self._opened > IDLE_AFTER
        if call is None:
            self.close()
        elif not self._head_size and was_reused and now - self._written < STALE_WITHIN:
            self._detach()
            call.recover(self._sock)
        elif clean and self._in_body and self._headers.keys().isdisjoint(("content-length", "transfer-encoding")):
            self._release(call, now, reusable=False)
        else:
            self._fail(lost(answered=bool(self._head_size)))

    def _fail(self, failure: Failure) -> None:
        call = self._call
        self.close()
        if call:
            call.receiver.closed(perf_counter(), failure)

    def close(self) -> None:
        if self._parser is not None:
            self._detach()
            self._sock.close()

    def _detach(self) -> None:
        if self._call:
            self._call.connection = None
            self._call = None
        elif self in self._transport.idle:
            self._transport.idle.remove(self)
        self._reader.remove(self._sock)
        self._transport.loop.remove_writer(self._sock.fileno())
        self._parser = None
