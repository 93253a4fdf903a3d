"""Single requests outside a run, such as the probe, on the transport that the run will use."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from time import perf_counter

from ..plugin import Api, Parser, Reply, Request
from . import transports
from .exchange import Exchange
from .messages import Network
from .record import Record
from .transports.reader import best_reader


def send(api: Api, network: Network, url: str, request: Request, slow: Callable[[], None] | None = None) -> Record:
    """Runs in a thread, since the caller's may have a running event loop. `slow` is called after 5 s."""
    result: Future[Record] = Future()

    async def exchange() -> Record:
        reader = best_reader() if network.transport == "direct" else None
        transport, done = transports.create(network, url, reader), asyncio.Event()
        record = Record(0, False, 0.0, 0.0)
        Exchange(api, network, request, record, perf_counter(), lambda _: done.set()).start(transport)
        await done.wait()
        await transport.close()
        if reader:
            reader.close()
        return record

    def run() -> None:
        try:
            result.set_result(asyncio.run(exchange()))
        except Exception as error:
            result.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(5)
    if slow and thread.is_alive():
        slow()
    return result.result()


class _Body(Parser):
    def whole(self, body: bytes) -> None:
        self.reply.text(body.decode(errors="replace"))


def fetch(network: Network, url: str, request: Request, api: Api | None = None) -> tuple[Record, bytes]:
    """A reply's record, and its body. `api` reads the message of an error."""

    class Raw(Api):
        def parser(self, reply: Reply) -> Parser:
            return _Body(reply)

        def error_message(self, body: bytes) -> str:
            return api.error_message(body) if api else super().error_message(body)

    record = send(Raw(), network, url, request)
    return record, "".join(choice.text for choice in record.choices).encode()
