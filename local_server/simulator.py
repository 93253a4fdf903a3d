"""A backend with no model: fixed latencies, a fixed number of slots, and a token for each word."""

import asyncio
import zlib
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

import msgspec

from .generation import Deliver, Load, Logprob, Output, Prefill, Prompt, ReplyFormat, RequestError, Sampling
from .prefixes import BLOCK_SIZE, BlockKeys, blocks_for
from .reply_parser import CLOSE_CALL, call_opening

_WORDS = ("the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog")
_VOCABULARY = 2**20
_UNCAPPED = 64  # tokens in a reply whose request sets no max_tokens


@dataclass(frozen=True)
class Behaviour:
    """The simulated latencies and failure rate. Each field is named after its flag."""

    ttft_ms: float = 100.0
    gap_ms: float = 20.0
    prefill_ms_per_token: float = 0.0
    gap_ms_per_request: float = 0.0
    failure_rate: float = 0.0


@dataclass(eq=False)
class _Request:
    ids: list[int]  # the prompt's, and then those that the reply's text would have in a later prompt
    sampling: Sampling
    deliver: Deliver
    call: str | None  # the rest of a forced tool call, which is sent with the last token
    cached_tokens: int = 0
    timer: asyncio.TimerHandle | None = None
    keys: BlockKeys = field(init=False)

    def __post_init__(self) -> None:
        self.keys = BlockKeys(self.ids, {}, self.sampling.cache_salt)


class _PrefixCache:
    """Hits and evicts as the real one does, but holds nothing, and so keeps no request waiting."""

    def __init__(self, tokens: int) -> None:
        self._blocks = blocks_for(tokens)
        self.keys: OrderedDict[bytes, None] = OrderedDict()  # the next to be evicted first

    def cached_tokens(self, request: _Request) -> int:
        hits = 0
        while hits < (len(request.ids) - 1) // BLOCK_SIZE and request.keys[hits] in self.keys:
            hits += 1
        return hits * BLOCK_SIZE

    def add(self, request: _Request) -> None:
        for block in reversed(range(len(request.ids) // BLOCK_SIZE)):
            self.keys[request.keys[block]] = None
            self.keys.move_to_end(request.keys[block])
        while len(self.keys) > self._blocks:
            self.keys.popitem(last=False)


class Simulator:
    tool_format = "hermes"
    transcribes = False
    vocabulary_size = _VOCABULARY

    def __init__(self, behaviour: Behaviour, slots: int, max_queue: int, context: int, cache_tokens: int = 0) -> None:
        self.max_model_len = context
        self._behaviour, self._slots, self._max_queue = behaviour, slots, max_queue
        self._cache = _PrefixCache(cache_tokens) if cache_tokens else None
        self._requests = 0
        self._running: set[_Request] = set()
        self._waiting: deque[_Request] = deque()

    def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        return [zlib.crc32(word.encode()) % _VOCABULARY for word in text.split()]

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(f" {_WORDS[i % len(_WORDS)]}" for i in ids)

    def chat_prompt(
        self, messages: list[dict[str, Any]], tools: list[Any], opening: str, variables: dict[str, Any]
    ) -> Prompt:
        ids = self.encode(" ".join(part.get("text", "") for m in messages for part in m["content"]))
        if not opening:
            return Prompt(ids)
        is_named = opening != call_opening(self.tool_format, None)
        begun = opening if is_named else call_opening(self.tool_format, tools[0]["function"]["name"])
        return Prompt(ids, inputs={"call": f"{begun.removeprefix(opening)} {{}}}}{CLOSE_CALL}"})

    def grammar(self, reply_format: ReplyFormat, thinking: bool) -> None:
        if reply_format.schema is not None:
            raise RequestError("A simulated model does not support response_format.", param="response_format")

    def reset_prefix_cache(self) -> None:
        if self._cache:
            self._cache.keys.clear()

    def load(self) -> Load:
        return Load(len(self._running), len(self._waiting), len(self._running) / self._slots)

    def submit(self, prompt: Prompt, sampling: Sampling, deliver: Deliver) -> Callable[[], None]:
        if sampling.max_tokens is None:
            room = max(1, self.max_model_len - len(prompt.ids))
            sampling = msgspec.structs.replace(sampling, max_tokens=min(max(_UNCAPPED, sampling.min_tokens), room))
        sampling = sampling.fitted(prompt.ids, _VOCABULARY, self.max_model_len)
        if sampling.prompt_logprobs is not None:
            raise RequestError("A simulated model cannot score a prompt.", param="prompt_logprobs")
        if len(self._waiting) >= self._max_queue and len(self._running) >= self._slots:
            raise RequestError("The queue is full. Try again later.", 429)
        self._requests += 1
        rate = self._behaviour.failure_rate
        if int(self._requests * rate) > int((self._requests - 1) * rate):  # evenly spread
            raise RequestError("A simulated failure.", 500)
        request = _Request(list(prompt.ids), sampling, deliver, prompt.inputs.get("call"))
        self._waiting.append(request)
        self._admit()
        return lambda: self._release(request)

    def _admit(self) -> None:
        while self._waiting and len(self._running) < self._slots:
            request = self._waiting.popleft()
            self._running.add(request)
            admitted = monotonic()
            if self._cache:
                request.cached_tokens = self._cache.cached_tokens(request)
            prefill_ms = self._behaviour.prefill_ms_per_token * (len(request.ids) - request.cached_tokens)
            self._schedule(request, 0, admitted + (self._behaviour.ttft_ms + prefill_ms) / 1e3)

    def _schedule(self, request: _Request, position: int, due: float) -> None:
        request.timer = asyncio.get_running_loop().call_later(due - monotonic(), self._emit, request, position, due)

    def _emit(self, request: _Request, position: int, due: float) -> None:
        sampling = request.sampling
        last = position + 1 == sampling.max_tokens
        token = sampling.allowed_token_ids[0] if sampling.allowed_token_ids else position
        logprob = (
            None if sampling.top_logprobs is None else Logprob(token, 0.0, [(token, 0.0)], len(self.decode([token])))
        )
        text, prefill = self.decode([token]), None if position else Prefill(request.cached_tokens)
        if self._cache:
            request.ids += self.encode(text)
            if last or not position:
                self._cache.add(request)
        reason = "length" if last else None
        if request.call:
            text, reason = (request.call, "stop") if last else ("", None)
        for index in range(sampling.n):
            request.deliver(Output(index, token, text, logprob, reason, prefill))
        if last:
            self._release(request)
        else:
            gap_ms = self._behaviour.gap_ms + self._behaviour.gap_ms_per_request * (len(self._running) - 1)
            self._schedule(request, position + 1, due + gap_ms / 1e3)

    def _release(self, request: _Request) -> None:
        if request in self._running:
            self._running.remove(request)
            assert request.timer
            request.timer.cancel()
            self._admit()
        elif request.timer is None and request in self._waiting:
            self._waiting.remove(request)
