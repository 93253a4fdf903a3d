"""The viewer's HTTP server: who may ask, which page answers, and how slow pages keep out of the way."""

import asyncio
import os
import secrets
import signal
import sys
import threading
import webbrowser
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from importlib.metadata import distribution
from pathlib import Path

from aiohttp import web

from ...errors import EvalkitError
from ...files.images import WEB_TYPES
from ...load.threads import give_way, in_background
from ...store.rows import ImageRow
from .pages import commands, comparison, over_time, request, requests, result, samples
from .pages.base import Asked, Page
from .rendering import Renderer
from .site import Site

_HOSTS = ("127.0.0.1", "localhost")  # with any port, as at the near end of an SSH tunnel
_HEADERS = {
    # Both chart libraries style their SVG inline. With nowhere to fetch from, a style can send nothing away.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data:; connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
_PAGES: dict[str, Callable[[Asked], Page]] = {
    "": commands.page,
    "compare": comparison.page,
    "history": comparison.history_page,
    "runs/{run}": result.page,
    "runs/{run}/time": over_time.page,
    "runs/{run}/time/figures": over_time.charts_in_view,
    "runs/{run}/requests": requests.page,
    "runs/{run}/requests/{seq:[0-9]{1,15}}": request.page,
    "runs/{run}/samples": samples.page,
}
_HERE = Path(__file__).parent
_FILES = {
    "view.js": _HERE / "static/view.js",
    "charts.js": _HERE / "static/charts.js",
    "view.css": _HERE / "static/view.css",
    "page.css": _HERE.parents[1] / "report/page.css",
    "plotly.js": Path(str(distribution("plotly").locate_file("plotly/package_data/plotly.min.js"))),
}
_PATIENCE = 1.5  # seconds, after which a browser gets a page that says what it is waiting for
_KEPT = 5.0  # seconds for which a page that came late waits to be fetched
_Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


class _Viewer:
    """Answers the browser. Pages are made one at a time, to bound the memory, and apart from the list of runs."""

    def __init__(self, site: Site) -> None:
        self._site, self._renderer = site, Renderer(site)
        self._turns = {True: threading.Lock(), False: threading.Lock()}
        self._making: dict[tuple[str, bool], asyncio.Future[web.Response]] = {}
        # Other users can read a browser's command line, so that gets an address which works only once.
        self.ticket: str | None = secrets.token_urlsafe(16)

    def application(self) -> web.Application:
        application = web.Application(middlewares=[self._guard])
        for path, make in _PAGES.items():
            application.router.add_get(self._site.url(path), partial(self._page, make))
        for name, file in _FILES.items():
            application.router.add_get(self._site.url(f"static/{name}"), partial(_file, file))
        application.router.add_get(self._site.url("runs/{run}/images/{sha256:[0-9a-f]{64}}"), self._image)
        application.router.add_get(self._site.url("version"), self._version)
        application.router.add_get(self._site.url("{rest:.+}"), partial(self._page, _missing))
        application.on_response_prepare.append(_add_headers)
        return application

    @web.middleware
    async def _guard(self, request: web.Request, handler: _Handler) -> web.StreamResponse:
        if request.headers.get("Host", "").lower().rsplit(":", 1)[0] not in _HOSTS:
            raise web.HTTPForbidden(text="The viewer answers only as 127.0.0.1 or localhost. From afar, use `ssh -L`.")
        given = request.raw_path.lstrip("/").partition("/")[0].encode(errors="replace")
        if self.ticket and secrets.compare_digest(given, self.ticket.encode()):
            self.ticket = None
            raise web.HTTPFound(self._site.opening)
        if not secrets.compare_digest(given, self._site.token.encode()):
            raise web.HTTPForbidden(
                text="This address is incomplete, or too old. Open the one that `evalkit view` printed."
            )
        if request.raw_path == f"/{self._site.token}":
            raise web.HTTPFound(self._site.url(""))
        return await handler(request)

    async def _version(self, _: web.Request) -> web.Response:
        try:
            return web.Response(text=await asyncio.wrap_future(in_background(self._site.version, "view")))
        except EvalkitError as error:
            return web.Response(text=self._site.terminal.redactor.text(str(error)), status=503)

    async def _image(self, request: web.Request) -> web.Response:
        def read() -> ImageRow | None:
            database, selection = self._site.select(request.match_info["run"])
            return database.store.image(selection.ids[0], request.match_info["sha256"])

        with suppress(EvalkitError):
            # The database may be a stranger's, and a type such as SVG or HTML could run a script.
            if (image := await asyncio.wrap_future(in_background(read, "view"))) and image.media_type in WEB_TYPES:
                return web.Response(body=image.data, content_type=image.media_type)
        raise web.HTTPNotFound(text="The run has no such image.")

    async def _page(self, make: Callable[[Asked], Page], request: web.Request) -> web.Response:
        """Answer with a page, or if that takes long with one whose script comes back for it."""
        fetch = request.headers.get("Evalkit-Fetch")  # the script says `wait`, or `whole` for the slow parts too
        asked = Asked(self._site, request.match_info, request.query, request.path, is_patient=fetch == "whole")

        def work() -> web.Response:
            give_way()  # to any run that is measuring on this machine
            with self._turns[make is commands.page]:
                return self._renderer.response(make, asked)

        if (key := (request.path_qs, asked.is_patient)) not in self._making:
            self._making[key] = asyncio.wrap_future(in_background(work, "view"))
            self._making[key].add_done_callback(lambda done: done.get_loop().call_later(_KEPT, self._drop, key, done))
        making = self._making[key]
        if not (await asyncio.wait([making], timeout=None if fetch else _PATIENCE))[0]:
            return self._renderer.loading(asked)
        self._drop(key, making)
        made = making.result()  # several may be waiting for it, and a response can be sent only once
        return web.Response(body=made.body, status=made.status, headers=made.headers)

    def _drop(self, key: tuple[str, bool], making: asyncio.Future[web.Response]) -> None:
        if self._making.get(key) is making:
            del self._making[key]


def _missing(_: Asked) -> Page:
    raise EvalkitError("There is no such page. Choose a run from the list.")


async def _file(file: Path, _: web.Request) -> web.FileResponse:
    return web.FileResponse(file, headers={"Cache-Control": "private, max-age=86400"})  # each start has new addresses


async def _add_headers(_: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)
    response.headers.setdefault("Cache-Control", "no-store")  # prompts stay off the disk


def _has_a_browser() -> bool:
    """Return whether there is a screen. Without one, a text browser would take over the terminal."""
    return sys.platform == "darwin" or any(map(os.environ.get, ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY")))


async def _serve(site: Site, port: int) -> None:
    viewer, stop = _Viewer(site), asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    runner = web.AppRunner(viewer.application(), access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, "127.0.0.1", port).start()
        except OSError as error:
            cause = os.strerror(error.errno or 0)
            raise EvalkitError(f"Port {port} cannot be used: {cause}. Give another --port, or none.") from None
        origin = f"http://127.0.0.1:{runner.addresses[0][1]}"
        site.terminal.result(origin + site.opening)
        site.terminal.message("Whoever has this address can read the prompts. Ctrl-C stops the viewer.")
        if _has_a_browser():
            in_background(partial(webbrowser.open, f"{origin}/{viewer.ticket}"), "browser")
        await stop.wait()
    finally:
        await runner.cleanup()


def serve(site: Site, port: int) -> None:
    """Serve the viewer on 127.0.0.1 until a signal ends it."""
    asyncio.run(_serve(site, port))
