"""OpenAI's Responses API."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, Literal

import msgspec

from evalkit.plugin import Audio, Deltas, Image, Message, Reply, Request, Target, Turn

from . import content
from .json_api import Generating, output_format, whole_number
from .json_events import Event, JsonParser, NoError, leading, message_of, read_metrics, read_timings, section

_MIN_OUTPUT_TOKENS = 16  # OpenAI refuses less
_TEXT = {"response.output_text.delta", "response.refusal.delta"}
_REASONING = {"response.reasoning_text.delta", "response.reasoning_summary_text.delta"}
_ARGUMENTS = {"response.function_call_arguments.delta", "response.custom_tool_call_input.delta"}
_ENDS = {"response.completed", "response.incomplete", "response.failed"}
_CALLS = ("function_call", "custom_tool_call")
_REASONING_ITEMS = "reasoning_items"  # the field of an assistant's message that holds them between turns


def _part(part: Any) -> content.Json:
    if isinstance(part, Image):
        return {"type": "input_image", "image_url": content.data_url(part), "detail": "auto"}
    if isinstance(part, Audio):
        return content.input_audio(part)
    return {"type": "input_text", "text": part} if isinstance(part, str) else dict(part)


def _items(messages: list[Message]) -> Iterator[content.Json]:
    for message, calls, result_of in content.paired_history(messages):
        parts = content.message(message, _part)["content"]
        yield from message.fields.get(_REASONING_ITEMS, ())
        if result_of:
            yield {"type": "function_call_output", "call_id": result_of, "output": parts or ""}
        elif message.role != "assistant" or content.has_content(message):
            yield {"type": "message", "role": message.role, "content": parts}  # llama.cpp needs the type
        for call in calls:
            yield {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": call.arguments}


class _TextEvent(NoError):
    """Nearly every event is one of these."""

    type: Literal[
        "response.output_text.delta", "response.reasoning_text.delta", "response.reasoning_summary_text.delta"
    ]
    delta: str


_decode_text = msgspec.json.Decoder(_TextEvent).decode


class _Parser(JsonParser):
    def __init__(self, reply: Reply) -> None:
        super().__init__(reply)
        self._calls: dict[Any, int] = {}  # by the item's id and by its output index; servers give either
        self._count = 0
        self._has_arguments: set[int] = set()
        self._has_output = False
        self._reasoning: list[Event] = []

    def deltas(self, events: Iterable[bytes], name: str) -> Deltas:
        plain = leading(_decode_text, events) if not name or name.endswith(".delta") else []
        self._has_output |= bool(plain)
        texts = [event.delta if event.type in _TEXT else "" for event in plain]
        return Deltas(texts, [event.delta if event.type in _REASONING else "" for event in plain])

    def streamed(self, event: Event, kind: str) -> None:
        if kind in _TEXT or kind in _REASONING:
            self._has_output = True
            report = self.reply.text if kind in _TEXT else self.reply.reasoning
            report(event["delta"])
        elif kind in _ARGUMENTS and event["delta"]:
            self._call(event.get("item_id"), event.get("output_index"), "", event["delta"])
        elif kind in ("response.output_item.added", "response.output_item.done"):
            item, done = section(event, "item"), kind.endswith("done")
            index = self._calls.get(item.get("id"), self._calls.get(event.get("output_index")))
            if done and item.get("type") == "reasoning":
                self._reasoning.append(item)
            if item.get("type") in _CALLS and not (done and index in self._has_arguments):
                self._call_item(item, event.get("output_index"), _arguments(item) if done else "")
        elif kind in _ENDS:
            response = section(event, "response")
            if not self._has_output:  # some servers give everything in the last event
                self._output(response)
            read_timings(self.reply, event.get("timings"))
            self._end(response, kind.removeprefix("response."))

    def _call_item(self, item: Event, place: Any, arguments: str) -> None:
        index = self._call(item.get("id"), place, item.get("name") or "", arguments)
        self.reply.tool_call_id(index, str(item.get("call_id") or ""))

    def _call(self, item_id: Any, place: Any, name: str, arguments: str) -> int:
        index = self._calls.get(item_id, self._calls.get(place))
        if index is None and (name or not self._count):
            self._count += 1
        index = self._count - 1 if index is None else index
        self._calls |= {key: index for key in (item_id, place) if key is not None}
        if arguments:
            self._has_arguments.add(index)
        self._has_output = True
        self.reply.tool_call(index, name, arguments)
        return index

    def complete(self, reply: Any) -> bool:
        if not (isinstance(reply, dict) and isinstance(reply.get("output"), list)):
            return False
        self._output(reply)
        self._end(reply, reply.get("status") or "completed")
        return True

    def _output(self, response: Event) -> None:
        for place, item in enumerate(response.get("output") or ()):
            if item.get("type") in _CALLS:
                self._call_item(item, place, _arguments(item))
            report = self.reply.reasoning if item.get("type") == "reasoning" else self.reply.text
            for part in item.get("content") or item.get("summary") or ():
                report(part.get("text") or part.get("refusal") or "")

    def _end(self, response: Event, status: str) -> None:
        usage, status = section(response, "usage"), response.get("status") or status
        self.reply.usage(
            prompt=usage.get("input_tokens"),
            completion=usage.get("output_tokens"),
            cached=section(usage, "input_tokens_details").get("cached_tokens"),
            reasoning=section(usage, "output_tokens_details").get("reasoning_tokens"),
        )
        read_metrics(self.reply, response.get("metrics"))
        self.identify(response)
        if self._count:
            items = [item for item in response.get("output") or () if item.get("type") == "reasoning"]
            self.reply.send_back({_REASONING_ITEMS: items or self._reasoning})
        if status not in ("completed", "incomplete"):
            return self.reply.fail(message_of(response.get("error") or f"the response's status is {status!r}"))
        reason = section(response, "incomplete_details").get("reason") or status
        self.reply.finish({"max_output_tokens": "length"}.get(reason, reason))
        return self.reply.end()


def _arguments(item: Event) -> str:
    return str(item.get("arguments") or item.get("input") or "")


class Responses(Generating):
    """OpenAI's Responses API."""

    parser_class = _Parser
    routes = ("/responses",)
    neutral = {"repetition_penalty": 1.0}
    optional = dict.fromkeys(["temperature", "ignore_eos", *neutral])

    def request(self, turn: Turn, target: Target) -> Request:
        messages = content.require_messages(turn, "openai_responses")
        turn, wanted = output_format(turn)
        defaults = {
            "model": target.model,
            "input": list(_items(messages)),
            # Unlike chat, this API takes a function as strict unless it is told otherwise.
            "tools": content.tools(turn, lambda function: {"type": "function", "strict": False, **function}),
            "max_output_tokens": turn.max_tokens,
            "stream": self.stream,
        }
        body = self.overlaid(self.adapted(defaults | self.sampling(target), target), turn)
        if wanted:
            body["text"] = section(body, "text") | {"format": wanted}
        cap = whole_number(body.get("max_output_tokens"))
        return self.post(body, target, max_tokens=cap, min_tokens=cap if body.get("ignore_eos") else None)

    def probe(self, turn: Turn, target: Target) -> Request:
        cap = max(_MIN_OUTPUT_TOKENS, turn.max_tokens or 0)
        return self.request(replace(turn, fields={**turn.fields, "max_output_tokens": cap}), target)
