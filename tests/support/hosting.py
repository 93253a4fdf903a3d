"""Serves a backend of the bundled server from a thread of this process."""

import asyncio
import threading
from contextlib import contextmanager


def backend_for(*flags):
    """Return what `evalkit serve` loads for these flags. A new process would first have to import torch."""
    from evalkit_server import command

    return command._backend(command._read(list(map(str, flags))))


@contextmanager
def hosted(backend, api_key=None):
    from aiohttp import web

    from evalkit_server.routes.app import create_app
    from evalkit_server.routes.service import Service

    loop = asyncio.new_event_loop()
    runner = web.AppRunner(create_app(Service("m", backend), api_key), handler_cancellation=True, shutdown_timeout=0.1)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
