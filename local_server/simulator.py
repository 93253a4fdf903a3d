"""Backends with no model, which count a token for each word: one with fixed latencies, and one that batches."""

import asyncio
import zlib
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

import msgspec

from .engine_model import Profile, Scheduler, Sequence, Step
from .generation import Deliver, Load, Logprob, Output, Prefill, Prompt, ReplyFormat, RequestError, Sampling, Times
from .prefixes import BlockKeys, SimulatedPrefixCache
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
class SimulatedRequest:
    """A request, with the output that it has had so far."""

    ids: list[int]  # the prompt's, and then those that the reply's text would have in a later prompt
    sampling: Sampling
    deliver: Deliver
    call: str | None  # the rest of a forced tool call, which is sent with the last token
    sequence: Sequence  # its lengths, and its keys in the prefix cache
    made: int = 0
    unsent_text: str = ""
    times: Times = field(default_factory=lambda: Times(monotonic()))


class SimulatedModel:
    """A backend that checks requests and writes their replies. A subclass decides when each token comes."""

    tool_format = "hermes"
    speech = None
    vocabulary_size = _VOCABULARY

    def __init__(
        self, slots: int, max_queue: int, context: int, failure_rate: float, tokens_per_chunk: int = 1
    ) -> None:
        self.max_model_len = context
        self._slots, self._max_queue = slots, max_queue
        self._failure_rate, self._tokens_per_chunk = failure_rate, tokens_per_chunk
        self._cache = SimulatedPrefixCache(0)
        self._requests: dict[Sequence, SimulatedRequest] = {}  # those that run or wait
        self._submitted = 0

    def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        return [zlib.crc32(word.encode()) % _VOCABULARY for word in text.split()]

    def decode(self, ids: Iterable[int]) -> str:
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
        self._cache.keys.clear()

    def submit(self, prompt: Prompt, sampling: Sampling, deliver: Deliver) -> Callable[[], None]:
        if sampling.max_tokens is None:
            room = max(1, self.max_model_len - len(prompt.ids))
            sampling = msgspec.structs.replace(sampling, max_tokens=min(max(_UNCAPPED, sampling.min_tokens), room))
        sampling = sampling.fitted(prompt.ids, _VOCABULARY, self.max_model_len)
        if sampling.prompt_logprobs is not None:
            raise RequestError("A simulated model cannot score a prompt.", param="prompt_logprobs")
        if len(self._requests) >= self._slots + self._max_queue:
            raise RequestError("The queue is full. Try again later.", 429)
        self._submitted += 1
        if int(self._submitted * self._failure_rate) > int((self._submitted - 1) * self._failure_rate):  # evenly spread
            raise RequestError("A simulated failure.", 500)
        ids = list(prompt.ids)
        sequence = Sequence(len(ids), sampling.max_tokens or 1, BlockKeys(ids, {}, sampling.cache_salt))
        request = SimulatedRequest(ids, sampling, deliver, prompt.inputs.get("call"), sequence)
        self._requests[sequence] = request
        self._start(request)
        return lambda: self._release(request)

    def _release(self, request: SimulatedRequest) -> None:
        """Forget a request that has ended or was cancelled. It may be called again."""
        if self._requests.pop(request.sequence, None):
            self._stop(request)

    def _start(self, request: SimulatedRequest) -> None:
        raise NotImplementedError

    def _stop(self, request: SimulatedRequest) -> None:
        raise NotImplementedError

    def _emit_token(self, request: SimulatedRequest) -> None:
        """Deliver a request's next token, and release the request if that is its last."""
        sampling, position = request.sampling, request.made
        request.made += 1
        last = request.made == sampling.max_tokens
        token = sampling.allowed_token_ids[0] if sampling.allowed_token_ids else position
        text, prefill = self.decode([token]), None if position else Prefill(request.sequence.cached_tokens or 0)
        logprob = None if sampling.top_logprobs is None else Logprob(token, 0.0, [(token, 0.0)], len(text))
        if self._cache.blocks:
            request.ids += self.encode(text)
        request.unsent_text, text = request.unsent_text + text, ""
        if last or position % self._tokens_per_chunk == 0:
            text, request.unsent_text = request.unsent_text, ""
        reason = "length" if last else None
        if request.call:
            text, reason = (request.call, "stop") if last else ("", None)
        times = request.times
        times.last_token = monotonic()
        if not position:
            times.first_token = times.last_token
        for index in range(sampling.n):
            request.deliver(Output(index, token, text, logprob, reason, prefill, times if last else None))
        if last:
            self._release(request)


class Simulator(SimulatedModel):
    """A simulated backend with a fixed number of slots, in which no prompt delays another request."""

    def __init__(self, behaviour: Behaviour, slots: int, max_queue: int, context: int, cache_tokens: int = 0) -> None:
        super().__init__(slots, max_queue, context, behaviour.failure_rate)
        self._behaviour = behaviour
        self._cache = SimulatedPrefixCache(cache_tokens)
        self._running: dict[SimulatedRequest, asyncio.TimerHandle] = {}  # each with its next token's timer
        self._waiting: deque[SimulatedRequest] = deque()

    def load(self) -> Load:
        return Load(len(self._running), len(self._waiting), cache_usage=0.0)

    def _start(self, request: SimulatedRequest) -> None:
        self._waiting.append(request)
        self._admit()

    def _admit(self) -> None:
        while self._waiting and len(self._running) < self._slots:
            request, admitted = self._waiting.popleft(), monotonic()
            sequence, request.times.scheduled = request.sequence, admitted
            sequence.cached_tokens = self._cache.cached_tokens(sequence.keys, sequence.prompt_tokens)
            prefill_ms = self._behaviour.prefill_ms_per_token * (sequence.prompt_tokens - sequence.cached_tokens)
            self._schedule(request, admitted + (self._behaviour.ttft_ms + prefill_ms) / 1e3)

    def _schedule(self, request: SimulatedRequest, due: float) -> None:
        self._running[request] = asyncio.get_running_loop().call_later(due - monotonic(), self._emit, request, due)

    def _emit(self, request: SimulatedRequest, due: float) -> None:
        if not request.made:
            self._cache.add(request.sequence.keys, request.sequence.prompt_tokens)
        self._emit_token(request)
        if request in self._running:
            gap_ms = self._behaviour.gap_ms + self._behaviour.gap_ms_per_request * (len(self._running) - 1)
            self._schedule(request, due + gap_ms / 1e3)

    def _stop(self, request: SimulatedRequest) -> None:
        if request in self._running:
            if request.made == request.sampling.max_tokens:
                self._cache.add(request.sequence.keys, len(request.ids))
            self._running.pop(request).cancel()
            self._admit()
        else:
            self._waiting.remove(request)


class BatchingSimulator(SimulatedModel):
    """A simulated backend whose tokens come as the engine model's steps end."""

    def __init__(self, profile: Profile, max_queue: int, context: int, failure_rate: float = 0.0) -> None:
        context = min(context, profile.longest_request or context)
        super().__init__(profile.max_sequences, max_queue, context, failure_rate, profile.tokens_per_chunk)
        self._scheduler = Scheduler(profile)
        self._cache = self._scheduler.cache
        self._decoding: dict[Sequence, None] = {}
        self._is_stepping = False

    def load(self) -> Load:
        scheduler, kv_tokens = self._scheduler, self._scheduler.profile.kv_tokens
        usage = scheduler.used_tokens / kv_tokens if kv_tokens else 0.0
        return Load(len(scheduler.running), len(scheduler.waiting), usage, preemptions=scheduler.preemptions)

    def _start(self, request: SimulatedRequest) -> None:
        if delay := self._scheduler.profile.delay_seconds(request.sequence.prompt_tokens):
            asyncio.get_running_loop().call_later(delay, self._queue, request)
        else:
            self._queue(request)

    def _queue(self, request: SimulatedRequest) -> None:
        if request.sequence not in self._requests:  # it was cancelled on its way
            return
        self._scheduler.add(request.sequence)
        if not self._is_stepping:
            self._begin_step(monotonic())

    def _stop(self, request: SimulatedRequest) -> None:
        self._decoding.pop(request.sequence, None)
        if request.made < request.sequence.output_tokens:
            self._scheduler.cancel(request.sequence)

    def _begin_step(self, at: float) -> None:
        """Each step follows the last one's due time, so that the lateness of timers does not add up."""
        self._is_stepping = not self._scheduler.is_idle
        if self._is_stepping:
            step = self._scheduler.step()
            for sequence in step.admitted:
                times = self._requests[sequence].times
                times.scheduled = times.scheduled or max(at, times.queued)  # `at` is past when a timer ran late
            due = at + step.seconds
            asyncio.get_running_loop().call_later(due - monotonic(), self._end_step, step, due)

    def _end_step(self, step: Step, due: float) -> None:
        for sequence in step.preempted:
            self._decoding.pop(sequence, None)
        self._decoding |= (started := dict.fromkeys(one for one in step.started if one in self._requests))
        for sequence in list(self._decoding if step.decodes else started):
            self._emit_token(self._requests[sequence])
        self._begin_step(due)
