"""A worker process. It sends requests and parses replies, and talks to its parent over the socket on its stdin."""

import asyncio
import gc
import os
import resource
import socket
import traceback
from contextlib import suppress
from time import perf_counter
from typing import Any, NoReturn

import uvloop

from ..errors import EvalkitError
from ..plugin.registry import load_address
from . import transports
from .messages import Begin, Connect, Crashed, Drain, Go, Job, Order, Ping, Ready, Report, Stop, Stopped, Unpacker, pack
from .pacer import Pacer
from .threads import BEHIND_THE_READER, give_way
from .transports.reader import Reader, best_reader


class Worker(asyncio.Protocol):
    """Obeys the main process's orders, with a new `Pacer` for each run."""

    def __init__(self) -> None:
        self._unpacker = Unpacker(Order)
        self._pacer: Pacer | None = None
        self._transports: list[transports.Transport] = []
        self._reader: Reader | None = None
        self._connections = 0
        self._task: asyncio.Task[None] | None = None

    def connection_made(self, transport: Any) -> None:
        self._parent: asyncio.WriteTransport = transport

    def connection_lost(self, exc: Exception | None) -> NoReturn:
        os._exit(0)  # no worker outlives its parent

    def data_received(self, data: bytes) -> None:
        try:
            for order in self._unpacker.feed(data):
                self._handle(order)
        except Exception as error:
            self.crash(error)

    def crash(self, error: BaseException) -> None:
        expected = isinstance(error, EvalkitError)
        self._tell(Crashed(str(error) if expected else "".join(traceback.format_exception(error))))

    def _tell(self, report: Report) -> None:
        self._parent.write(pack(report))

    def _handle(self, order: Order) -> None:
        match order:
            case Job() if self._pacer:
                self._pacer.add(order)
            case Begin():
                api = load_address(*order.api).build(order.api_options)
                reader = self._shared_reader() if order.network.transport == "direct" else None
                self._transports = [transports.create(order.network, url, reader) for url in order.network.urls]
                self._pacer = Pacer(order, api, self._transports, reader, self._tell)
                self._connections = order.connections
            case Connect():
                self._task = asyncio.ensure_future(self._connect())
            case Go() if self._pacer:
                self._pacer.go(order.origin)
            case Drain() if self._pacer:
                self._pacer.drain()
            case Stop():
                stopped = self._pacer.stop() if self._pacer else Stopped(None)
                self._pacer = None
                self._task = asyncio.ensure_future(self._disconnect(self._task, stopped))
            case Ping():
                self._tell(Ready(perf_counter(), socket.gethostname(), self._reader.name if self._reader else None))

    def _shared_reader(self) -> Reader:
        """Return the one reader of all runs. A new thread would inherit this one's lowered priority for good."""
        if self._reader is None:
            self._reader = best_reader()
            if self._reader.stalls() is not None:  # it has a thread of its own
                give_way(BEHIND_THE_READER)
        return self._reader

    async def _connect(self) -> None:
        each = -(-self._connections // len(self._transports))
        await asyncio.gather(*(transport.open(each) for transport in self._transports))
        gc.freeze()  # a full collection in mid-run would stall every stream
        self._handle(Ping())

    async def _disconnect(self, connecting: asyncio.Task[None] | None, stopped: Stopped) -> None:
        if connecting:
            connecting.cancel()
        for transport in self._transports:
            await transport.close()
        gc.unfreeze()
        self._tell(stopped)


def main() -> None:
    """Serve the socket on stdin until it closes."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (hard, 2**20, 10240):  # macOS refuses its own "unlimited"
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
            break
    gc.set_threshold(50_000)
    loop, worker = uvloop.new_event_loop(), Worker()

    def on_error(_: Any, context: dict[str, Any]) -> None:
        if "exception" in context and not isinstance(context["exception"], OSError):
            worker.crash(context["exception"])

    loop.set_exception_handler(on_error)
    loop.run_until_complete(loop.create_connection(lambda: worker, sock=socket.socket(fileno=os.dup(0))))
    loop.run_forever()


if __name__ == "__main__":
    main()
