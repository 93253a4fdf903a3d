"""The aiohttp transport, for proxies. Arrival times are the times of reading."""

import asyncio
import io
import socket
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import aiohttp
from yarl import URL

from ...plugin import Request
from ..record import Failure
from . import IDLE_AFTER, STALE_WITHIN, Destination, Receiver, lost, open_many, went_unread


@dataclass
class _Attempt:
    receiver: Receiver
    waited: bool = False
    reused: bool = False
    written: float = 0.0
    transport: asyncio.Transport | None = None
    body_sent: bool = False
    duplicate: socket.socket | None = None  # a copy of a reused connection's socket, until the reply begins

    def release(self) -> None:
        if self.duplicate:
            self.duplicate.close()
            self.duplicate = None


_ATTEMPT: ContextVar[_Attempt | None] = ContextVar("attempt", default=None)


class _Connector(aiohttp.TCPConnector):
    """aiohttp closes a socket before it reports the loss, so keep a copy to see if the request was read."""

    async def connect(self, *arguments: Any, **options: Any) -> aiohttp.connector.Connection:
        connection = await super().connect(*arguments, **options)
        if (attempt := _ATTEMPT.get()) and attempt.reused and connection.transport:
            attempt.transport = connection.transport
            with suppress(OSError):
                attempt.duplicate = connection.transport.get_extra_info("socket").dup()
        return connection


@dataclass
class _Call:
    task: asyncio.Task[None]

    def catch_up(self) -> None:
        """Nothing is held back."""

    def abort(self) -> None:
        self.task.cancel()


class _ConnectedError(Exception):
    """Ends a request that was made only to open its connection."""


class AiohttpTransport:
    """The transport that leaves HTTP to aiohttp, and learns from its traces when a request is written."""

    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._timeout = aiohttp.ClientTimeout(total=None, connect=destination.network.connect_timeout)
        self._connector = _Connector(limit=0, ssl=destination.tls or True, keepalive_timeout=3600)
        self._opened = perf_counter()
        self._replies = 0
        self._tasks: set[asyncio.Task[None]] = set()
        trace = aiohttp.TraceConfig()
        trace.on_connection_reuseconn.append(self._on_reuse)
        trace.on_connection_create_end.append(self._on_create)
        trace.on_request_headers_sent.append(self._on_write)
        trace.on_request_chunk_sent.append(self._on_body)
        # The second is for a retry, which must not take another pooled connection.
        self._session, self._fresh = (
            aiohttp.ClientSession(
                connector=connector,
                timeout=self._timeout,
                trace_configs=[trace],
                auto_decompress=False,
                cookie_jar=aiohttp.DummyCookieJar(),
                proxy=destination.proxy,
                max_field_size=2**17,
            )
            for connector in (
                self._connector,
                aiohttp.TCPConnector(limit=0, ssl=destination.tls or True, force_close=True),
            )
        )

    async def open(self, count: int) -> None:
        held = []

        async def hold(request: aiohttp.ClientRequest, _: Any) -> aiohttp.ClientResponse:
            held.append(await self._connector.connect(request, [], self._timeout))
            raise _ConnectedError

        async def one() -> None:
            with suppress(_ConnectedError):
                await self._session.post(self._destination.origin, middlewares=[hold])

        await open_many(count, one)
        for connection in held:
            connection.release()
        self._opened = perf_counter()

    def send(self, request: Request, receiver: Receiver) -> _Call:
        task = asyncio.ensure_future(self._send(request, receiver))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return _Call(task)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._session.close()
        await self._fresh.close()

    async def _on_reuse(self, _: Any, context: Any, __: Any) -> None:
        context.trace_request_ctx.reused = self._replies > 0 or perf_counter() - self._opened > IDLE_AFTER

    async def _on_create(self, _: Any, context: Any, __: Any) -> None:
        context.trace_request_ctx.waited, context.trace_request_ctx.reused = True, False

    async def _on_write(self, _: Any, context: Any, __: Any) -> None:
        attempt: _Attempt = context.trace_request_ctx
        attempt.written = perf_counter()
        attempt.receiver.written(attempt.written, attempt.waited)

    async def _on_body(self, _: Any, context: Any, __: Any) -> None:
        """The body is written one loop iteration after the headers, and the server's close may be read in between."""
        attempt: _Attempt = context.trace_request_ctx
        if attempt.transport and not attempt.transport.is_closing():
            attempt.body_sent = True

    async def _send(self, request: Request, receiver: Receiver) -> None:
        attempt = _Attempt(receiver)
        _ATTEMPT.set(attempt)
        try:
            failure = await self._try(self._session, request, attempt)
        finally:
            attempt.release()
        receiver.closed(perf_counter(), failure)

    async def _may_resend(self, attempt: _Attempt) -> bool:
        if not attempt.reused or (attempt.written and perf_counter() - attempt.written >= STALE_WITHIN):
            return False
        if not attempt.body_sent or (attempt.duplicate and await went_unread(attempt.duplicate)):
            attempt.receiver.unwritten()
            return True
        return self._destination.network.resend

    async def _try(self, session: aiohttp.ClientSession, request: Request, attempt: _Attempt) -> Failure | None:
        try:
            await self._exchange(session, request, attempt)
        except aiohttp.ClientConnectorError as error:
            return self._destination.connect_failure(getattr(error, "certificate_error", None) or error.os_error)
        except (TimeoutError, aiohttp.ClientHttpProxyError) as error:
            return self._destination.connect_failure(error)
        except aiohttp.ClientPayloadError:
            return lost(answered=True)
        except aiohttp.ClientConnectionError as error:
            answered = not isinstance(getattr(error, "message", ""), str)  # aiohttp then holds partial headers
            if answered or not await self._may_resend(attempt):
                return lost(answered)
            attempt.reused = False
            return await self._try(self._fresh, request, attempt)
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError) as error:
            return Failure("protocol", f"the reply is not valid HTTP ({getattr(error, 'message', error)})")
        return None

    async def _exchange(self, session: aiohttp.ClientSession, request: Request, attempt: _Attempt) -> None:
        body = request.body
        async with session.request(
            request.method,
            URL(self._destination.origin + self._destination.path(request), encoded=True),
            data=io.BytesIO(body) if len(body) > 2**19 else body or None,
            headers=self._destination.headers(request),
            skip_auto_headers=["Content-Type"],
            allow_redirects=False,
            trace_request_ctx=attempt,
        ) as response:
            self._replies += 1
            attempt.release()
            headers = {name.lower(): value for name, value in response.headers.items()}
            attempt.receiver.head(response.status, headers, perf_counter())
            try:
                async for data in response.content.iter_any():
                    attempt.receiver.body([data], [perf_counter()], -1.0)
            except aiohttp.ClientConnectionError as error:
                raise aiohttp.ClientPayloadError from error
