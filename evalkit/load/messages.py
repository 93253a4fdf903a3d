"""The messages between the main process and a worker, sent as length-prefixed MessagePack."""

from typing import Any, Literal

import msgspec

from ..plugin import Request
from .record import Record


class Network(msgspec.Struct, frozen=True):
    """How to reach the servers."""

    urls: tuple[str, ...]
    transport: Literal["direct", "aiohttp"]
    headers: dict[str, str] = {}
    proxies: dict[str, str] = {}  # by URL
    connect_timeout: float = 30
    read_timeout: float = 600
    total_timeout: float = 21600
    ca_cert: str | None = None
    client_cert: str | None = None
    client_key: str | None = None
    insecure: bool = False
    resend: bool = True  # whether to resend if the server reads a request on a reused connection and then closes it


class _Message(msgspec.Struct, array_like=True, gc=False, tag=True):
    pass


class Ping(_Message):
    """Asks for `Ready`, to compare clocks."""


class Begin(_Message):
    """Prepare a run. Its jobs follow."""

    api: tuple[str, str]
    api_options: dict[str, Any]
    network: Network
    connections: int
    slots: int | None
    duration: float | None
    ramp_up: float
    staggered: bool  # whether a closed loop opens its slots one by one
    cooldown: int  # the unmeasured requests that a closed loop sends after its duration
    retries: int
    pulses: bool = False  # whether to send `Pulse` messages, for the live view or a tracker


class Job(_Message):
    """Send a conversation, which most often is one request."""

    id: int
    request: Request
    replica: int
    warmup: bool
    due: float | None  # seconds into the run; None means as soon as a slot is free
    script: bytes | None = None  # its `PlannedTurns`, `Target` and `Overrides`, pickled: parts are of any type
    abandon_after: float | None = None
    deadline: float | None = None  # when the duration of an open loop ends
    most_tokens: int | None = None  # how far its output cap may grow


class Connect(_Message):
    """Open the run's connections, and answer `Ready`."""


class Go(_Message):
    """Start the run's clock."""

    origin: float  # the run's zero, on the worker's clock


class Drain(_Message):
    """Send no more, and answer `Expired` when nothing is in flight."""


class Stop(_Message):
    """Cancel what is in flight, and answer `Stopped`."""


class Ready(_Message):
    """Answers `Ping` and `Connect`."""

    clock: float
    host: str
    reader: str | None = None


class Started(_Message):
    """Announces a request before it is sent, so that it is known even if the worker dies."""

    job: int
    warmup: bool
    due: float
    turn: int
    attempt: int
    sent: bytes | None = None  # for a later turn: its `NextTurn` and its `Request` without the body, pickled
    agent: int = 0


class Stall(_Message):
    """A period in which the worker could not read its sockets."""

    at: float
    seconds: float


class Pulse(_Message):
    """Live statistics of what arrived in the last `seconds`, on both finished and unfinished requests."""

    seconds: float
    in_flight: int
    events: int
    ttfts: list[float]
    gaps: list[float]  # an evenly spaced sample of the inter-token latencies
    longest_gap: float | None


class Expired(_Message):
    """Sending is over, and nothing is in flight."""


class Stopped(_Message):
    """Answers `Stop`, once the connections are closed."""

    busy: float | None  # the worker's CPU time, as a fraction of the run's duration


class Crashed(_Message):
    """Says that the worker has failed or ended."""

    message: str


Order = Ping | Begin | Job | Connect | Go | Drain | Stop
Report = Ready | Started | Record | Stall | Pulse | Expired | Stopped | Crashed

_encode = msgspec.msgpack.Encoder().encode


def pack(message: Order | Report) -> bytes:
    """Return a message as it goes over the socket."""
    body = _encode(message)
    return len(body).to_bytes(4, "little") + body


class Unpacker:
    """Splits a socket's bytes into messages."""

    def __init__(self, kind: Any) -> None:
        self._decode = msgspec.msgpack.Decoder(kind).decode
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Any]:
        buffer, start, messages = self._buffer, 0, []
        buffer += data
        while (end := start + 4 + int.from_bytes(buffer[start : start + 4], "little")) <= len(buffer):
            messages.append(self._decode(buffer[start + 4 : end]))
            start = end
        del buffer[:start]
        return messages
