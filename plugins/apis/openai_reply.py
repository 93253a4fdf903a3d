"""Reads chat and completions replies, from OpenAI and from the servers that imitate it."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import msgspec

from evalkit.plugin import Deltas, Logprob, Parser, Reply

from .json_events import IDLE_EVENTS, error_message, excerpt, loads, message_of, read_metrics, read_timings, section
from .openai_deltas import plain_deltas
from .tool_calls import Thinking, ToolCalls

_CACHE_COUNTS = ("cache_read_input_tokens", "cache_creation_input_tokens")

_IMPOSSIBLE = -9999.0  # for null, which is how some servers write minus infinity


class _Delta(msgspec.Struct, gc=False):
    content: Any = None
    reasoning_content: Any = None
    reasoning: Any = None
    reasoning_details: Any = None  # OpenRouter's
    extra_content: Any = None  # Gemini's
    refusal: Any = None
    tool_calls: list[Any] | dict[str, Any] | None = None
    function_call: Any = None


class _Choice(msgspec.Struct, gc=False):
    index: int | None = 0
    delta: _Delta | None = None
    message: _Delta | None = None
    text: str | None = None
    finish_reason: Any = None
    native_finish_reason: Any = None  # what a gateway's provider said
    token_ids: list[int] | None = None
    response_token_ids: list[int] | None = None  # SGLang's name for them
    prompt_token_ids: list[int] | None = None
    logprobs: Any = None
    prompt_logprobs: Any = None
    usage: Any = None
    error: Any = None


class _Chunk(msgspec.Struct, gc=False):
    id: Any = None
    model: Any = None
    object: Any = None
    type: Any = None
    code: Any = None
    detail: Any = None
    choices: list[_Choice] | None = None
    usage: Any = None
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: Any = None
    error: Any = None
    timings: Any = None  # llama.cpp's
    metrics: Any = None  # vLLM's


_decode = msgspec.json.Decoder(_Chunk).decode


def _decode_leniently(data: bytes) -> _Chunk:
    try:
        return msgspec.convert(loads(data), _Chunk, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(f"the reply is not a completion ({error}): {excerpt(data)}") from None


class OpenAIParser(Parser):
    """Parses one chat or completions reply, streamed or whole."""

    _identified = False
    _plain = False  # whether the last event had a choice, so that the next ones may take the fast path
    _irregular = False  # whether its running usage keeps the rest of the reply off the fast path

    def __init__(self, reply: Reply) -> None:
        super().__init__(reply)
        self._calls: dict[int, ToolCalls] = {}  # by choice
        self._thinking = Thinking()  # of the first choice

    def deltas(self, events: Iterable[bytes], name: str) -> Deltas:
        if name or not self._plain or self._irregular:
            return Deltas([])
        deltas = plain_deltas(events)
        self._irregular = deltas is None
        return deltas if deltas and self._thinking.takes(deltas.reasoning) else Deltas([])

    def event(self, data: bytes, name: str) -> None:
        if name:
            if name == "error":
                return self.reply.fail(error_message(data))
            if name in IDLE_EVENTS:
                return None
        try:
            chunk = _decode(data)
        except (ValueError, RecursionError):
            if (word := data.strip()) == b"[DONE]":
                return self._done()
            if word in (b"", b"null"):
                return None
            chunk = _decode_leniently(data)
        self._plain = bool(chunk.choices)  # the first chunk with a choice has given the id
        return self._read(chunk, data, streamed=True)

    def _done(self) -> None:
        self._send_back()
        self.reply.end()

    def whole(self, body: bytes) -> None:
        chunk = _decode_leniently(body)
        self._read(chunk, body, streamed=False)
        answered = any(c.message or c.delta or c.text is not None or c.finish_reason for c in chunk.choices or ())
        if not answered and not self._is_error(chunk):
            raise ValueError(f"the reply has no choices: {excerpt(body)}")
        self._send_back()

    def _send_back(self) -> None:
        if 0 in self._calls:
            self.reply.send_back(self._thinking.fields())

    @staticmethod
    def _is_error(chunk: _Chunk) -> bool:
        complains = chunk.detail or (type(chunk.code) is int and chunk.code >= 400)
        return bool(chunk.error or (complains and not chunk.choices)) or "error" in (chunk.object, chunk.type)

    def _read(self, chunk: _Chunk, data: bytes, streamed: bool) -> None:
        reply, usage = self.reply, chunk.usage
        if not self._identified and chunk.id:
            self._identified = True
            reply.identify(str(chunk.id))
        if chunk.model and isinstance(chunk.model, str):
            reply.answered_by(chunk.model)
        if self._is_error(chunk):
            reply.fail(error_message(data))
        for choice in chunk.choices or ():
            index = choice.index or 0
            if choice.text:
                reply.text(choice.text, index)
            # A stream's `message`, where there is one, repeats what the deltas gave.
            elif delta := choice.delta if streamed else choice.message or choice.delta:
                if delta.reasoning_content or delta.reasoning or delta.reasoning_details or delta.extra_content:
                    self._read_reasoning(delta, index)
                if delta.refusal and isinstance(delta.refusal, str):
                    reply.text(delta.refusal, index)
                if calls := delta.tool_calls or (delta.function_call and [delta.function_call]):
                    self._read_calls(calls, index, streamed)
                if type(content := delta.content) is str:
                    reply.text(content, index)
                elif content is not None:
                    self._read_parts(content, index, reply.text)
            if ids := choice.token_ids or choice.response_token_ids:
                reply.token_ids(ids, index)
            if not index and (choice.logprobs or choice.prompt_logprobs or chunk.prompt_logprobs):
                self._read_logprobs(choice.logprobs, choice.prompt_logprobs or chunk.prompt_logprobs, usage)
            if choice.prompt_token_ids:
                reply.prompt_token_ids(choice.prompt_token_ids)
            if choice.error or choice.finish_reason or choice.native_finish_reason:
                self._read_ending(choice, index)
            usage = usage or choice.usage
        if chunk.prompt_token_ids:
            reply.prompt_token_ids(chunk.prompt_token_ids)
        if usage and isinstance(usage, dict):
            self._read_usage(usage)
        if chunk.timings:
            read_timings(reply, chunk.timings)
        if chunk.metrics:
            read_metrics(reply, chunk.metrics)

    def _read_logprobs(self, of_reply: Any, of_prompt: Any, usage: Any) -> None:
        with suppress(AttributeError, TypeError, ValueError):  # an unknown format must not fail the request
            self.reply.logprobs(positions := _choice_logprobs(of_reply))
            if of_prompt:
                self.reply.prompt_logprobs(_prompt_logprobs(of_prompt))
            elif _is_echo(of_reply):
                self.reply.prompt_logprobs(positions[: (usage or {}).get("prompt_tokens") or -1])

    def _read_parts(self, parts: Any, index: int, report: Any) -> None:
        if not isinstance(parts, list | str):
            raise ValueError(f"a choice's content is neither text nor parts: {parts!r}")
        for part in [parts] if isinstance(parts, str) else parts:
            if isinstance(part, str):
                report(part, index)
            elif part.get("thinking"):
                self._read_parts(part["thinking"], index, self.reply.reasoning)
            elif isinstance(part.get("text"), str):
                report(part["text"], index)

    def _read_reasoning(self, delta: _Delta, index: int) -> None:
        if isinstance(thought := delta.reasoning_content or delta.reasoning, str):
            self.reply.reasoning(thought, index)
        if not index:
            self._thinking.add("reasoning_content" if delta.reasoning_content else "reasoning", thought)
            self._thinking.add_details(delta.reasoning_details, delta.extra_content)

    def _read_calls(self, fragments: list[Any] | dict[str, Any], index: int, streamed: bool) -> None:
        for fragment in filter(None, [fragments] if isinstance(fragments, dict) else fragments):
            self._calls.setdefault(index, ToolCalls(self.reply, index)).read(fragment, whole=not streamed)

    def _read_ending(self, choice: _Choice, index: int) -> None:
        if choice.error:
            self.reply.fail(message_of(choice.error))
        if reason := choice.finish_reason:
            self._finish(str(reason.get("type", reason) if isinstance(reason, dict) else reason), index)
            self._send_back()
        if isinstance(native := choice.native_finish_reason, str) and native:
            self._finish(native, index)

    def _finish(self, reason: str, index: int) -> None:
        self.reply.finish(reason, index)

    def _read_usage(self, usage: dict[str, Any]) -> None:
        input_details = section(usage, "prompt_tokens_details") or section(usage, "input_tokens_details")
        output_details = section(usage, "completion_tokens_details") or section(usage, "output_tokens_details")
        prompt: Any = usage.get("prompt_tokens", usage.get("input_tokens"))
        completion = usage.get("completion_tokens", usage.get("output_tokens"))
        reasoning = output_details.get("reasoning_tokens", usage.get("reasoning_tokens"))
        cached = input_details.get("cached_tokens", usage.get("prompt_cache_hit_tokens", usage.get("cached_tokens")))
        total: Any = usage.get("total_tokens")
        if prompt and type(prompt) is type(completion) is type(total) is int:
            # Some vendors leave reasoning out of completion_tokens and count it in the total. Others do the same with
            # cached tokens, which are not output.
            rest = total - prompt - completion
            from_cache = (cached, sum(n for name in _CACHE_COUNTS if type(n := usage.get(name)) is int))
            if rest > 0 and (rest == reasoning or not (reasoning or rest in from_cache)):
                completion, reasoning = completion + rest, rest
        self.reply.usage(
            prompt=prompt,
            completion=completion,
            cached=cached,
            reasoning=reasoning,
            image=input_details.get("image_tokens"),
            video=input_details.get("video_tokens"),
            audio=input_details.get("audio_tokens"),
        )
        if output_details.get("audio_tokens"):
            self.reply.extra(output_audio_tokens=output_details["audio_tokens"])


def _is_echo(logprobs: Any) -> bool:
    """Return whether log probabilities begin with a prompt's first token, which has none."""
    values = logprobs.get("token_logprobs") if isinstance(logprobs, dict) else None
    return isinstance(values, list) and len(values) > 1 and values[0] is None and values[1] is not None


def _logprob(value: Any) -> float:
    return max(_IMPOSSIBLE, float(value)) if isinstance(value, int | float) and value == value else _IMPOSSIBLE


def _token_and_logprob(entry: dict[str, Any]) -> tuple[str, float]:
    """Read a token's text from its bytes if given, since every partial character has the same replacement text."""
    text = str(entry.get("token") or "")
    if isinstance(raw := entry.get("bytes"), list) and raw:
        text = bytes(byte & 0xFF for byte in raw).decode(errors="backslashreplace")
    return text, _logprob(entry.get("logprob"))


def _choice_logprobs(logprobs: Any) -> list[Logprob]:
    """Read either format, since llama.cpp uses chat's for completions too."""
    if not isinstance(logprobs, dict):
        return []
    positions = []
    if isinstance(content := logprobs.get("content"), list):
        for entry in content:
            others = [_token_and_logprob(other) for other in entry.get("top_logprobs") or ()]
            positions.append(Logprob(*_token_and_logprob(entry), others, entry.get("id")))
        return positions
    tokens, values = logprobs.get("tokens") or [], logprobs.get("token_logprobs") or []
    for token, value, top in zip(tokens, values, logprobs.get("top_logprobs") or [None] * len(tokens), strict=False):
        others = [(other, _logprob(score)) for other, score in top.items()] if type(top) is dict else []
        positions.append(Logprob(token, _logprob(value), others))
    return positions


def _prompt_logprobs(positions: list[Any]) -> list[Logprob]:
    """Read vLLM's `prompt_logprobs`. Each position maps ids to entries, with the prompt's own token first."""
    logprobs = []
    for position in positions:
        entries = list((position or {}).items())
        top = [(str(entry.get("decoded_token") or ""), _logprob(entry.get("logprob"))) for _, entry in entries]
        logprobs.append(Logprob(*top[0], top, int(entries[0][0])) if top else Logprob("", 0.0))
    return logprobs
