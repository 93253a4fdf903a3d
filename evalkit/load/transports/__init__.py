"""The interface of both transports: request bytes in, timestamped bytes out. Times are from `perf_counter`."""

import asyncio
import base64
import errno
import os
import socket
import ssl
from collections.abc import Awaitable, Callable
from typing import Protocol
from urllib.parse import quote, unquote, urlsplit

from ...errors import EvalkitError
from ...plugin import Request
from ...system import system
from ..messages import Network
from ..record import Failure
from .reader import Reader

# If a server had closed an idle connection, that shows within a round trip. A later close is a failure.
STALE_WITHIN = 2.0
IDLE_AFTER = 1.0  # seconds after which a server may have closed a connection that was opened ahead and not used
_URL_SAFE = "/%:@!$&'()*+,;=?~"

# A server that stops writing and then closes, with our request unread, resets the connection only at the second step.
_WAIT_FOR_RESET = (0.001, 0.004, 0.015, 0.03)


class Receiver(Protocol):
    """Is told what happens to one request."""

    def written(self, at: float, waited: bool) -> None:
        """Note that the first byte is about to go out. `waited` is true if a connection had to be opened."""

    def unwritten(self) -> None:
        """Note that the server had closed the connection, and never read what was written."""

    def head(self, status: int, headers: dict[str, str], at: float) -> None: ...

    def body(self, pieces: list[bytes], times: list[float], lag: float, last: bool = False) -> None:
        """Take pieces of the body, each with its arrival time. With `last`, `closed` follows at once.

        `lag` is the longest that a piece waited to be read, or negative if that is unknown.
        """

    def closed(self, at: float, failure: Failure | None) -> None: ...


class InFlight(Protocol):
    """A request that is under way."""

    def catch_up(self) -> None:
        """Deliver any bytes that have been read and held back."""

    def abort(self) -> None: ...


class Transport(Protocol):
    """Sends requests to one server, over connections that it keeps open."""

    async def open(self, count: int) -> None:
        """Open connections ahead of time. Errors are ignored here, since the requests will report them."""

    def send(self, request: Request, receiver: Receiver) -> InFlight: ...

    async def close(self) -> None: ...


def create(network: Network, url: str, reader: Reader | None) -> Transport:
    """Return the network's transport to a URL. The direct one needs a reader, which any number of them can share."""
    if network.transport == "direct":
        assert reader
        from .direct import DirectTransport

        return DirectTransport(Destination(network, url), reader)
    from .portable import AiohttpTransport

    return AiohttpTransport(Destination(network, url))


class Destination:
    """One server's address, and what every request to it carries."""

    def __init__(self, network: Network, url: str) -> None:
        parts = urlsplit(url)
        self.network = network
        self.proxy = network.proxies.get(url)
        self.host = (parts.hostname or "").encode("idna").decode()
        self.port = parts.port or (443 if parts.scheme == "https" else 80)
        self.authority = f"[{self.host}]" if ":" in self.host else self.host
        self.authority += f":{parts.port}" if parts.port else ""
        self.origin = f"{parts.scheme}://{self.authority}"
        self.tls = _tls_context(network) if parts.scheme == "https" else None
        self._query = parts.query
        self._basic = {}
        if parts.username or parts.password:
            pair = f"{unquote(parts.username or '')}:{unquote(parts.password or '')}"
            self._basic["Authorization"] = "Basic " + base64.b64encode(pair.encode()).decode()

    def path(self, request: Request) -> str:
        joint = "" if not self._query else "&" if "?" in request.path else "?"
        return quote(request.path + joint + self._query, safe=_URL_SAFE) or "/"

    def headers(self, request: Request) -> dict[str, str]:
        ours = {"Host": self.authority, "User-Agent": "evalkit", "Accept": "*/*", "Accept-Encoding": "identity"}
        size = {"Content-Length": str(len(request.body))} if request.method != "GET" else {}
        layers = (ours, request.headers, self._basic, self.network.headers, size)
        return dict({name.lower(): (name, value) for layer in layers for name, value in layer.items()}.values())

    def connect_failure(self, error: BaseException) -> Failure:
        if isinstance(error, TimeoutError):
            cause = f"no answer in {self.network.connect_timeout:g} s"
        elif isinstance(error, ssl.SSLCertVerificationError):
            cause = f"its certificate is not trusted ({error.reason}: {error.verify_message})"
            cause += "; give --ca-cert or --insecure"
        elif isinstance(error, ssl.SSLError):
            cause = f"TLS failed ({error.reason or error}); check the URL's scheme, and --client-cert"
        elif isinstance(error, socket.gaierror):
            cause = "the name does not resolve"
        elif isinstance(error, OSError) and error.errno == errno.EMFILE:
            cause = "this client has too many open files; raise `ulimit -Hn`, or add --workers"
        elif isinstance(error, OSError) and error.errno:
            cause = os.strerror(error.errno).lower()
        else:
            cause = str(error) or type(error).__name__
        return Failure("connect", f"cannot connect to {self.authority}{' by proxy' if self.proxy else ''}: {cause}")


def lost(answered: bool) -> Failure:
    """Return the failure of a request whose connection closed too soon."""
    if answered:
        return Failure("truncated", "the connection was lost in mid-reply")
    return Failure("connect", "the server closed the connection without a reply")


async def open_many(count: int, connect: Callable[[], Awaitable[None]]) -> None:
    """Open connections a few at a time, so as not to overflow the server's listen backlog."""
    wanted = iter(range(count))

    async def lane() -> None:
        for _ in wanted:
            await connect()

    lanes = [asyncio.ensure_future(lane()) for _ in range(min(count, 16))]
    if lanes:
        await asyncio.wait(lanes, timeout=5 + count / 100, return_when=asyncio.FIRST_EXCEPTION)
        for task in lanes:
            task.cancel()
        await asyncio.gather(*lanes, return_exceptions=True)


def _tls_context(network: Network) -> ssl.SSLContext:
    flag = "--ca-cert"
    try:
        context = ssl.create_default_context(cafile=network.ca_cert)
        flag = "--client-cert"
        if network.client_cert:
            context.load_cert_chain(network.client_cert, network.client_key, password="")
    except OSError as error:
        raise EvalkitError(
            f"{flag} cannot be read ({error.strerror}). Give a PEM file; a client's certificate needs its "
            "unencrypted key in the same file or in --client-key."
        ) from error
    if network.insecure:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    context.set_alpn_protocols(["http/1.1"])
    return context


def _shows_unread(sock: socket.socket) -> bool:
    try:
        sock.getpeername()
    except OSError:  # it was reset, which is TCP's answer to bytes that nobody will read
        return True
    return system.has_unacknowledged(sock)


async def went_unread(sock: socket.socket) -> bool:
    """Return whether the server closed a connection without reading what was last sent on it."""
    for wait in _WAIT_FOR_RESET:
        if _shows_unread(sock):
            return True
        await asyncio.sleep(wait)
    return _shows_unread(sock)
