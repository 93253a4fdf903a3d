"""What the routes share: the backend, reading a request, running it, and streaming events."""

import asyncio
import json
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any, TypeVar

import msgspec
from aiohttp import web

from ..generation import Backend, Output, Prompt, RequestError, Sampling
from ..metrics import Metrics

T = TypeVar("T")
_MAX_PROMPTS = 1024
_Outputs = asyncio.Queue[Output | RequestError]


class _Mailbox:
    """Carries outputs from the engine's thread to the event loop, which is woken once for all of a step's."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop, self._is_due = loop, False
        self._items: deque[tuple[_Outputs, Output | RequestError]] = deque()

    def post(self, queue: _Outputs, item: Output | RequestError) -> None:
        self._items.append((queue, item))
        if not self._is_due:
            self._is_due = True
            self._loop.call_soon_threadsafe(self._hand_out)

    def _hand_out(self) -> None:
        self._is_due = False  # first, so that an item which this call misses asks for another
        while self._items:
            queue, item = self._items.popleft()
            queue.put_nowait(item)


class Service:
    """The model that a server serves, with its metrics."""

    def __init__(self, model: str, backend: Backend | None = None, *, quick: bool = False) -> None:
        """`quick` says that making a prompt takes no time, and needs no thread."""
        self.model, self.metrics, self.started = model, Metrics(model), int(time.time())
        self.loaded = backend
        self._threads = None if quick else ThreadPoolExecutor(4)

    @property
    def backend(self) -> Backend:
        if self.loaded is None:
            raise RequestError("The model is still loading.", 503)
        return self.loaded

    @cached_property
    def _mailbox(self) -> _Mailbox:
        return _Mailbox(asyncio.get_running_loop())

    def check_model(self, name: Any) -> None:
        if name not in (None, "", self.model):
            raise RequestError(f"There is no model {name!r}; this is {self.model!r}.", 404, "model", "model_not_found")

    async def read(self, request: web.Request) -> dict[str, Any]:
        """The JSON body, without its nulls."""
        try:
            body = msgspec.json.decode(await request.read(), type=dict[str, Any])
        except (ValueError, RecursionError) as error:
            raise RequestError(f"The body is not a JSON object: {error}") from None
        self.check_model(body.get("model"))
        return {name: value for name, value in body.items() if value is not None}

    async def off_loop(self, work: Callable[..., T], *arguments: Any, **named: Any) -> T:
        """Tokenizing and reading images must not hold up the streams."""
        call = partial(work, *arguments, **named)
        return await asyncio.get_running_loop().run_in_executor(self._threads, call) if self._threads else call()

    @contextmanager
    def generate(
        self, prompts: Sequence[Prompt], sampling: Sampling, arrived: float
    ) -> Iterator[AsyncIterator[Output]]:
        """Outputs of all choices, numbered on from prompt to prompt. Leaving frees their slots and blocks."""
        if not 0 < len(prompts) <= _MAX_PROMPTS:
            raise RequestError(f"Give from 1 to {_MAX_PROMPTS} prompts.", param="prompt")
        queue: _Outputs = asyncio.Queue()
        post = partial(self._mailbox.post, queue) if self._threads else queue.put_nowait

        def deliver(first: int, item: Output | RequestError) -> None:
            if first and isinstance(item, Output):
                item.index += first
            post(item)

        with ExitStack() as cancels:
            for place, prompt in enumerate(prompts):
                cancels.callback(self.backend.submit(prompt, sampling, partial(deliver, place * sampling.n)))
            yield self._outputs(queue, prompts, sampling.n, arrived)

    async def _outputs(
        self, queue: _Outputs, prompts: Sequence[Prompt], n: int, arrived: float
    ) -> AsyncIterator[Output]:
        last: dict[int, float] = {}
        choices = len(prompts) * n
        while choices:
            item = await queue.get()
            if isinstance(item, RequestError):
                raise item
            now = time.monotonic()
            if item.index in last:
                self.metrics.gaps.observe(now - last[item.index])
            elif not last:
                self.metrics.ttft.observe(now - arrived)
            last[item.index] = now
            if item.prefill and item.index % n == 0:
                self.metrics.prompt_tokens.inc(len(prompts[item.index // n].ids))
                self.metrics.prefix_queries.inc(len(prompts[item.index // n].ids))
                self.metrics.prefix_hits.inc(item.prefill.cached_tokens)
            self.metrics.generation_tokens.inc()
            choices -= item.finish_reason is not None
            yield item


SERVICE = web.AppKey("service", Service)


def error_body(error: RequestError) -> dict[str, Any]:
    kinds = {401: "authentication_error", 429: "rate_limit_error"}
    kind = "server_error" if error.status >= 500 else kinds.get(error.status, "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def _encode(value: Any) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:  # a model may write half a surrogate pair as a JSON escape
        return json.dumps(value).encode()


def reply(value: Any, status: int = 200) -> web.Response:
    return web.Response(body=_encode(value), status=status, content_type="application/json")


async def stream(request: web.Request, events: AsyncIterator[dict[str, Any]]) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
    try:
        await response.prepare(request)
        try:
            async for event in events:
                await response.write(b"data: %b\n\n" % _encode(event))
        except RequestError as error:
            await response.write(b"data: %b\n\n" % _encode(error_body(error)))
        await response.write_eof(b"data: [DONE]\n\n")
    except ConnectionError:
        pass  # the client has left
    return response
