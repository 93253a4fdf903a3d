"""A backend with no model: set times, a set number of slots, and a token for each word."""

import asyncio
import zlib
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any

from .generation import Deliver, Load, Logprob, Output, Prompt, RequestError, Sampling

_WORDS = ("the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog")
_VOCABULARY = 2**20
_UNCAPPED = 64


@dataclass(eq=False)
class _Stream:
    sampling: Sampling
    deliver: Deliver
    timer: asyncio.TimerHandle | None = None


class Simulator:
    tool_format = "hermes"
    transcribes = False
    vocabulary_size = _VOCABULARY

    def __init__(self, ttft: float, gap: float, slots: int, failure_rate: float, max_queue: int, context: int) -> None:
        self.max_model_len = context
        self._ttft, self._gap, self._slots, self._max_queue = ttft, gap, slots, max_queue
        self._failure_rate, self._requests = failure_rate, 0
        self._running: set[_Stream] = set()
        self._waiting: deque[_Stream] = deque()

    def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        return [zlib.crc32(word.encode()) % _VOCABULARY for word in text.split()]

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(f" {_WORDS[i % len(_WORDS)]}" for i in ids)

    def chat_prompt(
        self, messages: list[dict[str, Any]], tools: list[Any], opening: str, variables: dict[str, Any]
    ) -> Prompt:
        return Prompt(self.encode(" ".join(part.get("text", "") for m in messages for part in m["content"])))

    def load(self) -> Load:
        return Load(len(self._running), len(self._waiting), len(self._running) / self._slots)

    def submit(self, prompt: Prompt, sampling: Sampling, deliver: Deliver) -> Callable[[], None]:
        sampling.fitted(prompt.ids, _VOCABULARY, self.max_model_len)
        if len(self._waiting) >= self._max_queue and len(self._running) >= self._slots:
            raise RequestError("The queue is full. Try again later.", 429)
        self._requests += 1
        if int(self._requests * self._failure_rate) > int((self._requests - 1) * self._failure_rate):  # evenly spread
            raise RequestError("A simulated failure.", 500)
        stream = _Stream(sampling, deliver)
        self._waiting.append(stream)
        self._admit()
        return lambda: self._release(stream)

    def _admit(self) -> None:
        while self._waiting and len(self._running) < self._slots:
            stream = self._waiting.popleft()
            self._running.add(stream)
            self._schedule(stream, 0, monotonic() + self._ttft)

    def _schedule(self, stream: _Stream, position: int, due: float) -> None:
        stream.timer = asyncio.get_running_loop().call_later(due - monotonic(), self._emit, stream, position, due)

    def _emit(self, stream: _Stream, position: int, due: float) -> None:
        sampling = stream.sampling
        last = position + 1 == (sampling.max_tokens or _UNCAPPED)
        token = sampling.allowed_token_ids[0] if sampling.allowed_token_ids else position
        logprob = (
            None if sampling.top_logprobs is None else Logprob(token, 0.0, [(token, 0.0)], len(self.decode([token])))
        )
        for index in range(sampling.n):
            stream.deliver(Output(index, token, self.decode([token]), logprob, "length" if last else None))
        if last:
            self._release(stream)
        else:
            self._schedule(stream, position + 1, due + self._gap)

    def _release(self, stream: _Stream) -> None:
        if stream in self._running:
            self._running.remove(stream)
            assert stream.timer
            stream.timer.cancel()
            self._admit()
        elif stream.timer is None and stream in self._waiting:
            self._waiting.remove(stream)
