"""HTTP/1.1 on non-blocking sockets, where the time of arrival is the kernel's. Linux only."""

import asyncio
import socket
import ssl
import struct
from collections import deque
from contextlib import suppress
from time import perf_counter
from typing import Any

import aiohappyeyeballs
import httptools

from ...plugin import Request
from ...record import Failure
from . import STALE_WITHIN, Endpoint, Receiver, lost, open_many
from .clock import KernelClock
from .poller import SAFE_GAP, Poller
from .tls import Tls

_SO_TIMESTAMPNS = 35
_read_stamp = struct.Struct("ll").unpack
_READ_SIZE = 2**16
_WRITE_SIZE = 2**18  # a big request goes out in slices, with other streams read between them
_MAX_HEAD = 2**18
_MOST_HELD = 32


class DirectTransport:
    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.loop = asyncio.get_running_loop()
        self.poller = Poller()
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
        self.poller.close()

    def _encode(self, request: Request) -> bytes:
        key = (request.method, request.path, request.headers)
        if key != self._head[0]:
            lines = [f"{request.method} {self.endpoint.path(request)} HTTP/1.1"]
            lines += [f"{k}: {v}" for k, v in self.endpoint.headers(request).items() if k != "Content-Length"]
            self._head = (key, "\r\n".join(lines).encode() + b"\r\n")
        if request.method == "GET":
            return self._head[1] + b"\r\n"
        return b"%bContent-Length: %d\r\n\r\n%b" % (self._head[1], len(request.body), request.body)

    async def connect(self) -> "_Connection":
        endpoint = self.endpoint
        async with asyncio.timeout(endpoint.network.connect_timeout):
            if not self._addresses:
                self._addresses = await self.loop.getaddrinfo(endpoint.host, endpoint.port, type=socket.SOCK_STREAM)
            delay = 0.25 if len(self._addresses) > 1 else None
            sock = await aiohappyeyeballs.start_connection(self._addresses, happy_eyeballs_delay=delay)
            try:
                peer = sock.getpeername()[0]
                self._addresses = sorted(self._addresses, key=lambda info: info[4][0] != peer)
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                with suppress(OSError):  # some sandboxes have no stamps; the time of reading then serves
                    sock.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)
                tls = Tls(endpoint.tls, endpoint.host) if endpoint.tls else None
                if tls:
                    await tls.shake_hands(self.loop, sock)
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
        self.connection = None
        self._task = self.transport.loop.create_task(self._connect())

    async def _connect(self) -> None:
        try:
            connection = await self.transport.connect()
        except OSError as error:
            self._task = None
            self.receiver.closed(perf_counter(), self.transport.endpoint.connect_failure(error))
        else:
            self._task = None
            connection.begin(self, waited=True)

    def catch_up(self) -> None:
        if self.connection:
            self.connection.catch_up()

    def abort(self) -> None:
        if self._task:
            self._task.cancel()
        elif self.connection:
            self.connection.close()


class _Connection:
    def __init__(self, transport: DirectTransport, sock: socket.socket, tls: Tls | None) -> None:
        self._transport, self._sock, self._tls = transport, sock, tls
        self._opened = self._written = self._last_read = perf_counter()
        self._used = self._in_body = False
        self._poller = transport.poller
        self._held: list[tuple[bytes, bytes | None, float]] = []
        self._call: _Call | None = None
        self._unsent = memoryview(b"")
        self._pieces: list[bytes] = []
        self.on_body = self._pieces.append
        self._parser: Any = httptools.HttpResponseParser(self)
        transport.poller.add(sock.fileno(), self._read)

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

    def _read(self) -> None:
        clean = True
        try:
            data, control, _, _ = self._sock.recvmsg(_READ_SIZE, 32)
        except BlockingIOError:
            return
        except OSError:
            data, control, clean = b"", [], False
        held, now = self._held, perf_counter()
        if data:
            held.append((data, control[0][2] if control else None, now))
            # A chunk that ends in a blank line is an event with more of the reply to come.
            if self._poller.busy and data[-4:] == b"\n\n\r\n" and self._in_body and len(held) < _MOST_HELD:
                if len(held) == 1:
                    self._poller.later(now, self.catch_up)
                return
        self.catch_up()
        if not data and self._parser:
            self._hung_up(clean)

    def catch_up(self) -> None:
        """Parse what has been read."""
        held, self._held = self._held, []
        arrival, poller = self._transport.clock.arrival, self._poller
        for data, stamp, now in held:
            at, lag = now, -1.0
            if stamp:
                seconds, nanoseconds = _read_stamp(stamp)
                at = arrival(seconds + nanoseconds * 1e-9, now)
                lag = now - at
            if at - self._last_read < SAFE_GAP or not stamp:
                poller.short_gaps += 1
            self._last_read = at
            if self._parser is None:
                return
            if self._tls:
                self._decrypt(self._tls, data, at, lag)
            else:
                self._parse(data, at, lag)
        poller.gaps += len(held)

    def _decrypt(self, tls: Tls, data: bytes, at: float, lag: float) -> None:
        try:
            data = tls.decrypt(data)
        except ssl.SSLError as error:
            answered = self._call and self._head_size
            return self._fail(lost(True) if answered else self._transport.endpoint.connect_failure(error))
        if data:
            self._parse(data, at, lag)
        if tls.ended:
            self._hung_up(clean=True)
        return None

    def _parse(self, data: bytes, at: float, lag: float) -> None:
        call, failure = self._call, None
        if call is None:
            return self.close()
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            failure = Failure("protocol", f"the reply is not valid HTTP ({error})")
        if not self._in_body:
            self._head_size += len(data)
            if self._status:
                self._in_body = True
                call.receiver.head(self._status, self._headers, at)
            elif self._head_size > _MAX_HEAD:
                failure = Failure("protocol", "the reply's headers are too long")
        if self._pieces:
            body = b"".join(self._pieces)
            self._pieces.clear()
            call.receiver.body(body, at, lag)
        if self._complete and self._call:
            self._release(call, at, reusable=self._keep and not (failure or self._unsent))
        elif failure:
            self._fail(failure)
        return None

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
        self._used, self._in_body = True, False
        if reusable and not (self._tls and self._tls.ended):
            self._transport.idle.append(self)
        else:
            self.close()
        call.receiver.closed(at, None)

    def _hung_up(self, clean: bool) -> None:
        call, now = self._call, perf_counter()
        if call is None:
            self.close()
        elif not self._head_size and self._was_kept() and now - self._written < STALE_WITHIN:
            self.close()
            call.connect()
        elif clean and self._in_body and self._headers.keys().isdisjoint(("content-length", "transfer-encoding")):
            self._release(call, now, reusable=False)
        else:
            self._fail(lost(answered=bool(self._head_size)))

    def _was_kept(self) -> bool:
        return self._used or self._written - self._opened > 1

    def _fail(self, failure: Failure) -> None:
        call = self._call
        self.close()
        if call:
            call.receiver.closed(perf_counter(), failure)

    def close(self) -> None:
        if self._call:
            self._call.connection = None
            self._call = None
        elif self in self._transport.idle:
            self._transport.idle.remove(self)
        if self._sock.fileno() >= 0:
            self._transport.poller.remove(self._sock.fileno())
            self._transport.loop.remove_writer(self._sock.fileno())
            self._sock.close()
        self._parser = None
