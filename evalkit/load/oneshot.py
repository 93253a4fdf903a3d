"""Sends single requests outside a run, such as the probe's, on the transport that the run will use."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from dataclasses import replace
from time import perf_counter

import msgspec

from ..plugin import Api, Parser, Reply, Request
from . import transports
from .exchange import Exchange
from .messages import Network
from .record import Record
from .threads import in_background
from .transports.reader import best_reader


def send(api: Api, network: Network, url: str, request: Request, slow: Callable[[], None] | None = None) -> Record:
    """Send one request, and wait for its record. `slow` is called if it takes over 5 s."""
    return send_all(api, network, url, [(request, None)], 1, slow)[0]


def send_all(
    api: Api,
    network: Network,
    url: str,
    requests: Sequence[tuple[Request, float | None]],
    concurrency: int,
    slow: Callable[[], None] | None = None,
    *,
    repairs: bool = True,
) -> list[Record]:
    """Send requests, each paired with its `abandon_after`. The records' times count from this call.

    It runs in a thread, since the caller's thread may already have a running event loop.
    """
    origin = perf_counter()

    async def exchange_all() -> list[Record]:
        reader = best_reader() if network.transport == "direct" else None
        transport, slots = transports.create(network, url, reader), asyncio.Semaphore(concurrency)

        async def exchange(request: Request, abandon_after: float | None) -> Record:
            async with slots:
                record, done = Record(0, False, perf_counter() - origin, 0.0), asyncio.Event()
                under_way = Exchange(api, network, request, record, origin, lambda _: done.set(), repairs=repairs)
                under_way.start(transport)
                if abandon_after is not None:
                    under_way.abandon_in(abandon_after)
                await done.wait()
                return record

        records = await asyncio.gather(*(exchange(*pair) for pair in requests))
        await transport.close()
        if reader:
            reader.close()
        return records

    records = in_background(lambda: asyncio.run(exchange_all()), "request")
    if slow and wait([records], 5).not_done:
        slow()
    return records.result()


class _Body(Parser):
    def whole(self, body: bytes) -> None:
        self.reply.text(body.decode(errors="replace"))


def fetch(
    network: Network, url: str, request: Request, api: Api | None = None, **timeouts: float
) -> tuple[Record, bytes]:
    """Fetch a page, and return its record and its body.

    `api` reads the message of an error, and `timeouts` replace those of the network.
    """

    class Raw(Api):
        def parser(self, reply: Reply) -> Parser:
            return _Body(reply)

        def error_message(self, body: bytes) -> str:
            return api.error_message(body) if api else super().error_message(body)

    record = send(Raw(), msgspec.structs.replace(network, **timeouts), url, replace(request, framing="whole"))
    return record, "".join(choice.text for choice in record.choices).encode()
