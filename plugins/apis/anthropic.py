"""Anthropic's Messages API."""

import json
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Literal

import msgspec

from evalkit.plugin import Audio, Deltas, EvalkitError, Image, Message, Reply, Request, Target, Turn, option

from ..user_rows import from_json
from . import content
from .json_api import Generating, output_format, whole_number
from .json_events import Event, JsonParser, NoError, leading, section

_INPUTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")  # the prompt is their sum
_SYSTEM = ("system", "developer")
_CUT_OFF = ("max_tokens", "model_context_window_exceeded")
_THINKING_BLOCKS = "thinking_blocks"  # the field of an assistant's message that holds them between turns


def _part(part: Any) -> content.Json:
    if isinstance(part, Image):
        source = {"type": "base64", "media_type": part.media_type, "data": content.encoded(part)}
        return {"type": "image", "source": source}
    if isinstance(part, Audio):
        raise EvalkitError("--api anthropic takes no audio. Use --api openai or openai_transcription.")
    return {"type": "text", "text": part} if isinstance(part, str) else dict(part)


def _tool(function: dict[str, Any]) -> content.Json:
    schema = function.pop("parameters", None) or {"type": "object", "properties": {}}
    return function | {"input_schema": schema}


def _input(arguments: str) -> Any:
    """Parse a call's arguments. The API requires an object, so those of a truncated call become an empty one."""
    return parsed if isinstance(parsed := from_json(arguments), dict) else {}


def _messages(messages: list[Message]) -> list[content.Json]:
    written: list[dict[str, Any]] = []
    results: list[content.Json] = []  # the results for one assistant turn go in one user turn
    for message, calls, result_of in content.paired_history(messages):
        blocks = content.message(message, _part)["content"]
        if result_of:
            if not results:
                written.append({"role": "user", "content": results})
            results.append({"type": "tool_result", "tool_use_id": result_of, "content": blocks or ""})
            continue
        results, has_content = [], content.has_content(message)
        if calls:
            uses = [{"type": "tool_use", "id": c.id, "name": c.name, "input": _input(c.arguments)} for c in calls]
            parts = map(_part, message.parts) if has_content else ()
            blocks = [*message.fields.get(_THINKING_BLOCKS, ()), *parts, *uses]
        if calls or has_content or message.role != "assistant":
            written.append({"role": message.role, "content": blocks})
    return list(written)


class _TextDelta(msgspec.Struct, gc=False):
    text: str = ""
    thinking: str = ""
    partial_json: None = None
    signature: None = None


class _TextEvent(NoError):
    """Nearly every event is one of these."""

    type: Literal["content_block_delta"]
    delta: _TextDelta
    index: int = 0


_decode_text = msgspec.json.Decoder(_TextEvent).decode


class _Parser(JsonParser):
    def __init__(self, reply: Reply) -> None:
        super().__init__(reply)
        self._inputs: dict[str, int] = {}
        self._calls: dict[int, str] = {}  # by block: its initial arguments, until deltas replace them
        self._thinking: dict[int, Event] = {}  # the thinking blocks so far, by index
        self._has_calls = False

    def deltas(self, events: Iterable[bytes], name: str) -> Deltas:
        plain = leading(_decode_text, events) if name in ("", "content_block_delta") else []
        for event in plain if self._thinking else ():
            self._keep(event.index, "thinking", event.delta.thinking)
        return Deltas([event.delta.text for event in plain], [event.delta.thinking for event in plain])

    def streamed(self, event: Event, kind: str) -> None:
        delta, index = section(event, "delta"), event.get("index", 0)
        if kind == "content_block_delta":
            self._read_text(delta)
            self._keep(index, "thinking", delta.get("thinking"))
            self._keep(index, "signature", delta.get("signature"))
            if delta.get("partial_json") and index in self._calls:
                self._calls[index] = ""
                self.reply.tool_call(index, "", delta["partial_json"])
        elif kind == "content_block_start":
            self._open(index, section(event, "content_block"))
        elif kind == "content_block_stop":
            self._close(index)
        elif kind == "message_start":
            # Its output count is a placeholder, which would be wrong if the stream never sent the final one.
            self._usage(section(section(event, "message"), "usage") | {"output_tokens": None})
            self.identify(section(event, "message"))
        elif kind == "message_delta":
            self._usage(section(event, "usage"))
            self._finish(delta)
        elif kind == "message_stop":
            self.reply.end()

    def complete(self, reply: Any) -> bool:
        if not (isinstance(reply, dict) and isinstance(reply.get("content"), list)):
            return False
        for index, block in enumerate(reply["content"]):
            self._open(index, block)
            self._close(index)
        self.identify(reply)
        self._usage(section(reply, "usage"))
        self._finish(reply)
        return True

    def _keep(self, index: int, key: str, piece: str | None) -> None:
        if piece and (block := self._thinking.get(index)):
            block[key] = (block.get(key) or "") + piece

    def _read_text(self, block: Event) -> None:
        self.reply.reasoning(block.get("thinking") or "")
        self.reply.text(block.get("text") or "")

    def _open(self, index: int, block: Event) -> None:
        if block.get("type") in ("thinking", "redacted_thinking"):
            self._thinking[index] = block
        self._read_text(block)
        if block.get("type") == "tool_use":
            self._has_calls = True
            self._calls[index] = json.dumps(block.get("input") or {}, ensure_ascii=False)
            self.reply.tool_call(index, block.get("name") or "", "")
            self.reply.tool_call_id(index, str(block.get("id") or ""))

    def _close(self, index: int) -> None:
        if index in self._thinking and not self._thinking[index].get("thinking"):
            self.reply.extra(hidden_reasoning=True)
        if arguments := self._calls.pop(index, ""):
            self.reply.tool_call(index, "", arguments)

    def _finish(self, ending: Event) -> None:
        if self._has_calls and self._thinking:
            self.reply.send_back({_THINKING_BLOCKS: list(self._thinking.values())})
        if reason := ending.get("stop_reason"):
            self.reply.finish("length" if reason in _CUT_OFF else reason)

    def _usage(self, usage: Event) -> None:
        reported = {name: usage[name] for name in _INPUTS if type(usage.get(name)) is int}
        if any(reported.values()):  # some servers repeat them as zeros at the end
            self._inputs |= reported
        self.reply.usage(
            prompt=sum(self._inputs.values()) or None,
            completion=usage.get("output_tokens"),
            cached=self._inputs.get("cache_read_input_tokens"),
            reasoning=section(usage, "output_tokens_details").get("thinking_tokens"),
        )


class Anthropic(Generating):
    """Anthropic's Messages API."""

    key_variable = "ANTHROPIC_API_KEY"
    parser_class = _Parser
    routes = ("/messages",)
    optional = {"ignore_eos": None}

    temperature: float | None = option(None, "Sampling temperature. Sent only if given.", minimum=0)
    top_k: int | None = option(None, "Top-k sampling. Sent only if given.", minimum=-1)
    stop: tuple[str, ...] = option((), "Stop strings.", metavar="TEXT", roles=("private", "verbatim"))

    def credentials(self, target: Target) -> dict[str, str]:
        return {"anthropic-version": "2023-06-01"} | ({"x-api-key": target.key} if target.key else {})

    def request(self, turn: Turn, target: Target) -> Request:
        messages = content.require_messages(turn, "anthropic")
        turn, wanted = output_format(turn)
        defaults = {
            "model": target.model,
            "system": "\n\n".join(m.text for m in messages if m.role in _SYSTEM) or None,
            "messages": _messages([m for m in messages if m.role not in _SYSTEM]),
            "tools": content.tools(turn, _tool),
            "max_tokens": turn.max_tokens,
            "top_k": self.top_k,
            "stop_sequences": self.stop or None,
            "stream": self.stream,
        }
        body = self.overlaid(self.adapted(defaults | self.sampling(target), target), turn)
        if wanted and "schema" in wanted:
            schema = {"type": "json_schema", "schema": wanted["schema"]}
            body["output_config"] = section(body, "output_config") | {"format": schema}
        cap, forced = whole_number(body.get("max_tokens")), body.get("ignore_eos") and not body.get("stop_sequences")
        return self.post(body, target, max_tokens=cap, min_tokens=cap if forced else None)

    def probe(self, turn: Turn, target: Target) -> Request:
        # A thinking budget must be below max_tokens, so thinking is left out of the probe.
        fields = {**turn.fields, "max_tokens": turn.max_tokens or 1, "thinking": None}
        return self.request(replace(turn, fields=fields), target)
