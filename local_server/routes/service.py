"""What the routes share: the backend, its Prometheus metrics, reading and running a request, and streaming events."""

import asyncio
import json
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from itertools import product
from typing import Any, TypeVar

import msgspec
from aiohttp import web
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from ..generation import Backend, Load, Output, Prompt, RequestError, Sampling

_MODES = ("streaming", "non_streaming")
_OUTCOMES = ("tool_call", "no_tool_call", "error")
_REQUEST_TYPES = ("chat_completions", "responses", "other")
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 160)
_MAX_PROMPTS = 1024

T = TypeVar("T")
_Outputs = asyncio.Queue[Output | RequestError]


class Metrics:
    """The Prometheus page. Each server has a registry of its own, so two in one process do not collide."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._registry = registry = CollectorRegistry()
        labels = ["model_name"]

        def gauge(name: str, about: str) -> Gauge:
            return Gauge(f"evalkit:{name}", about, labels, registry=registry)

        def counter(name: str, about: str) -> Counter:
            return Counter(f"evalkit:{name}", about, labels, registry=registry).labels(model)

        def histogram(name: str, about: str) -> Histogram:
            return Histogram(f"evalkit:{name}", about, labels, registry=registry, buckets=_SECONDS).labels(model)

        self._running = gauge("num_requests_running", "Sequences that hold a slot.")
        self._waiting = gauge("num_requests_waiting", "Sequences in the queue.")
        self._cache = gauge("kv_cache_usage_perc", "The fraction of the KV cache that running sequences hold.")
        self._memory = gauge("gpu_memory_peak_bytes", "The most that torch has held. No value without a GPU.")
        self.prompt_tokens = counter("prompt_tokens", "Tokens of the prompts that have been read.")
        self.generation_tokens = counter("generation_tokens", "Tokens generated.")
        self.prefix_queries = counter("prefix_cache_queries", "Tokens that were looked up in the prefix cache.")
        self.prefix_hits = counter("prefix_cache_hits", "Tokens that were found in the prefix cache.")
        self._preemptions = counter("num_preemptions", "Sequences preempted to free KV cache blocks.")
        self._preemptions_counted = 0
        self.ttft = histogram("time_to_first_token_seconds", "From a request's arrival to its first token.")
        self.gaps = histogram("inter_token_latency_seconds", "Time between the tokens of one choice.")
        self.queue_time = histogram("request_queue_time_seconds", "From joining the queue to being first scheduled.")
        self.prefill_time = histogram("request_prefill_time_seconds", "From being first scheduled to the first token.")
        self._parsed = Counter(
            "evalkit:tool_call_parser_invocations",
            "Runs of the tool-call parser: one for each choice of a whole reply, or each delta of a stream.",
            [*labels, "mode", "outcome", "request_type"],
            registry=registry,
        )
        for values in product(_MODES, _OUTCOMES, _REQUEST_TYPES):
            self._parsed.labels(model, *values)

    def parsed(self, streaming: bool, outcome: str) -> None:
        self._parsed.labels(self._model, _MODES[not streaming], outcome, _REQUEST_TYPES[0]).inc()

    def page(self, load: Load) -> bytes:
        self._running.labels(self._model).set(load.running)
        self._waiting.labels(self._model).set(load.waiting)
        self._cache.labels(self._model).set(load.cache_usage)
        self._preemptions.inc(load.preemptions - self._preemptions_counted)
        self._preemptions_counted = load.preemptions
        if load.peak_gpu_memory is not None:
            self._memory.labels(self._model).set(load.peak_gpu_memory)
        return generate_latest(self._registry)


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
        """Return the JSON body, without its nulls."""
        try:
            body = msgspec.json.decode(await request.read(), type=dict[str, Any])
        except (ValueError, RecursionError) as error:
            raise RequestError(f"The body is not a JSON object: {error}") from None
        self.check_model(body.get("model"))
        return {name: value for name, value in body.items() if value is not None}

    async def off_loop(self, work: Callable[..., T], *arguments: Any) -> T:
        """Run work in a thread, since tokenizing and reading images must not hold up the streams."""
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._threads, work, *arguments) if self._threads else work(*arguments)

    @contextmanager
    def generate(
        self, prompts: Sequence[Prompt], sampling: Sampling, arrived: float | None
    ) -> Iterator[AsyncIterator[Output]]:
        """Yield all choices' outputs, numbered on from prompt to prompt. Leaving frees their slots and blocks.

        `arrived` is when the request came, or None if these outputs do not hold its first token.
        """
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
        self, queue: _Outputs, prompts: Sequence[Prompt], n: int, arrived: float | None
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
            elif not last and arrived is not None:
                self.metrics.ttft.observe(now - arrived)
            last[item.index] = now
            if item.prefill and item.index % n == 0:
                self.metrics.prompt_tokens.inc(len(prompts[item.index // n].ids))
                self.metrics.prefix_queries.inc(len(prompts[item.index // n].ids))
                self.metrics.prefix_hits.inc(item.prefill.cached_tokens)
            if times := item.times:
                self.metrics.queue_time.observe(times.scheduled - times.queued)
                self.metrics.prefill_time.observe(times.first_token - times.scheduled)
            self.metrics.generation_tokens.inc()
            choices -= item.finish_reason is not None
            yield item


def error_body(error: RequestError) -> dict[str, Any]:
    """Return an error in OpenAI's shape."""
    kinds = {401: "authentication_error", 429: "rate_limit_error"}
    kind = "server_error" if error.status >= 500 else kinds.get(error.status, "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def _encode(value: Any) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:  # a model may write half a surrogate pair as a JSON escape
        return json.dumps(value).encode()


def reply(value: Any, status: int = 200) -> web.Response:
    """Return a JSON response."""
    return web.Response(body=_encode(value), status=status, content_type="application/json")


async def stream(request: web.Request, events: AsyncIterator[dict[str, Any]]) -> web.StreamResponse:
    """Send server-sent events and then `[DONE]`. An error on the way is sent as an event."""
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
    with suppress(ConnectionError):  # the client has left
        await response.prepare(request)
        try:
            async for event in events:
                await response.write(b"data: %b\n\n" % _encode(event))
        except RequestError as error:
            await response.write(b"data: %b\n\n" % _encode(error_body(error)))
        await response.write_eof(b"data: [DONE]\n\n")
    return response
