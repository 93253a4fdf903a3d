"""/v1/chat/completions: reads a request's messages and tools, and writes its reply."""

import base64
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any, Literal

import msgspec
from aiohttp import web

from ..generation import Backend, Function, Logprob, Output, Prompt, ReplyFormat, RequestError, Result, checked
from ..reply_parser import Parsed, ReplyParser, call_opening
from .answering import Responder
from .service import Service

_MAX_IMAGES = 16


class _Tool(msgspec.Struct):
    """The shape of a tool, of a call and of a named choice alike."""

    function: Function
    type: Literal["function"] = "function"
    id: str | None = None


class _Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[dict[str, Any]] | None = None
    name: str | None = None
    tool_calls: list[_Tool] | None = None
    tool_call_id: str | None = None


class _Body(msgspec.Struct):
    messages: Annotated[list[_Message], msgspec.Meta(min_length=1)]
    tools: list[_Tool] = []
    tool_choice: Literal["none", "auto", "required"] | _Tool = "auto"
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None


def _image(part: dict[str, Any]) -> bytes:
    url = part["image_url"].get("url") if isinstance(part.get("image_url"), dict) else part.get("image_url")
    header, _, data = url.partition(",") if isinstance(url, str) else ("", "", "")
    if not (header.startswith("data:") and header.endswith(";base64")):
        raise RequestError("An image must be a base64 data: URL. This server fetches no URL and opens no file.")
    try:
        return base64.b64decode(data)
    except ValueError:
        raise RequestError("An image's data is not valid base64.") from None


def _part(part: dict[str, Any]) -> dict[str, Any]:
    """Copy a part of a message afresh, so that no URL or path in a request can reach the model's processor."""
    if part.get("type") == "text" and isinstance(part.get("text"), str):
        return {"type": "text", "text": part["text"]}
    if part.get("type") == "image_url":
        return {"type": "image", "data": _image(part)}
    raise RequestError("A part of a message must be of type text or image_url.", param="messages")


def _call(call: _Tool) -> dict[str, Any]:
    arguments = call.function.arguments
    with suppress(ValueError, RecursionError):  # templates expect an object
        arguments = msgspec.json.decode(arguments) if isinstance(arguments, str) else arguments
    return {"id": call.id, "type": "function", "function": {"name": call.function.name, "arguments": arguments}}


def _message(message: _Message) -> dict[str, Any]:
    content = message.content
    if content is None and message.role != "assistant":
        raise RequestError(f"A {message.role} message needs content.", param="messages")
    parts = list(map(_part, content)) if isinstance(content, list) else [{"type": "text", "text": content or ""}]
    more = {"name": message.name, "tool_call_id": message.tool_call_id}
    calls = {"tool_calls": [_call(call) for call in message.tool_calls]} if message.tool_calls else {}
    role = "system" if message.role == "developer" else message.role
    return {"role": role, "content": parts, **calls, **{name: value for name, value in more.items() if value}}


class ChatRequest:
    """A chat request's checked messages and tools, from which its prompt and its reply's format follow."""

    def __init__(self, body: dict[str, Any], backend: Backend) -> None:
        self._chat: _Body = checked(body, _Body)
        self._backend, choice = backend, self._chat.tool_choice
        self._tools = body.get("tools", []) if choice != "none" else []
        self.tool_format = backend.tool_format if self._tools else None
        name = choice.function.name if isinstance(choice, _Tool) else None
        functions = [tool.function for tool in self._chat.tools if self._tools and name in (None, tool.function.name)]
        self.opening = ""
        self.reply_format = ReplyFormat(ReplyFormat.of(body).schema, functions, "auto", self._chat.parallel_tool_calls)
        if choice not in ("none", "auto"):
            if not functions:
                raise RequestError("tool_choice needs its function among the tools.", param="tool_choice")
            self.opening = call_opening(backend.tool_format, name)
            self.reply_format = replace(self.reply_format, tool_choice="named" if name else "required")
        if self.reply_format.schema is not None and self._chat.continue_final_message:
            message = "response_format applies to a whole message, so it cannot go with continue_final_message."
            raise RequestError(message, param="response_format")

    def prompt(self) -> Prompt:
        messages = [_message(message) for message in self._chat.messages]
        if sum(part["type"] == "image" for message in messages for part in message["content"]) > _MAX_IMAGES:
            raise RequestError(f"A request may hold {_MAX_IMAGES} images at most.", param="messages")
        ending = {name: getattr(self._chat, name) for name in ("add_generation_prompt", "continue_final_message")}
        variables = self._chat.chat_template_kwargs | ending
        if self._chat.reasoning_effort:  # a model that has such a setting takes it through its template
            variables["reasoning_effort"] = self._chat.reasoning_effort
        return self._backend.chat_prompt(messages, self._tools, self.opening, variables)


class _Chat(Responder):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"
    route_fields = ("top_logprobs", *_Body.__struct_fields__)

    def __init__(self, service: Service, body: dict[str, Any]) -> None:
        wanted = checked(body.get("logprobs", False), bool)
        if body.get("top_logprobs") and not wanted:
            raise RequestError("top_logprobs needs logprobs to be true.", param="top_logprobs")
        super().__init__(service, body, top_logprobs=body.get("top_logprobs", 0) if wanted else None)
        self.request = ChatRequest(body, service.backend)
        self._parsers: dict[int, ReplyParser] = {}
        self._calls = [0] * self.sampling.n

    def opening_choices(self) -> list[dict[str, Any]]:
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [{"index": index, **opening} for index in range(self.sampling.n)]

    def beside_choices(self, first: Result | None = None) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        if self.delivery.return_token_ids:
            fields["prompt_token_ids"] = self.prompts[0].ids
        if first and self.sampling.prompt_logprobs is not None:
            fields["prompt_logprobs"] = self.prompt_logprobs(first.prompt_logprobs, self.sampling.prompt_logprobs)
        return fields

    def whole_choice(self, index: int, result: Result) -> dict[str, Any]:
        parsed = self._parse(index, result.text, last=True)
        message = {"role": "assistant", "content": "", **self._fields(index, parsed)}
        if parsed.calls and not parsed.content.strip():
            message["content"] = None
        return {"message": message, **self._ending(index, result.logprobs, result.finish_reason)}

    def streamed_choice(self, output: Output) -> dict[str, Any] | None:
        delta = self._fields(output.index, self._parse(output.index, output.text, last=bool(output.finish_reason)))
        if not (delta or output.finish_reason or self.sends_every_token):
            return None
        logprobs = [output.logprob] if output.logprob else []
        return {"delta": delta, **self._ending(output.index, logprobs, output.finish_reason)}

    def _parse(self, index: int, text: str, last: bool) -> Parsed:
        request = self.request
        if index not in self._parsers:
            self._parsers[index] = ReplyParser(request.tool_format, self.prompts[0].thinking, request.opening)
        parsed = self._parsers[index].feed(text, last)
        if not request.reply_format.parallel_calls:
            parsed.calls = [] if self._calls[index] else parsed.calls[:1]
        if request.tool_format:
            self.service.metrics.parsed(self.delivery.stream, parsed.outcome)
        return parsed

    def _fields(self, index: int, parsed: Parsed) -> dict[str, Any]:
        calls = [
            {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": {"name": name, "arguments": given}}
            | ({"index": number} if self.delivery.stream else {})
            for number, (name, given) in enumerate(parsed.calls, self._calls[index])
        ]
        self._calls[index] += len(calls)
        # Clients know reasoning by one name or the other.
        fields = {"content": parsed.content, "reasoning": parsed.reasoning, "reasoning_content": parsed.reasoning}
        return {name: value for name, value in (*fields.items(), ("tool_calls", calls)) if value}

    def _ending(self, index: int, logprobs: Sequence[Logprob], reason: str | None) -> dict[str, Any]:
        def entry(token_id: int, logprob: float) -> dict[str, Any]:
            token = self.token_text(token_id)
            encoded = None if "\ufffd" in token else list(token.encode())
            return {"token": self.token_name(token_id), "logprob": logprob, "bytes": encoded}

        content = [entry(p.token_id, p.logprob) | {"top_logprobs": [entry(*top) for top in p.top]} for p in logprobs]
        return {
            "logprobs": {"content": content} if content else None,
            "finish_reason": "tool_calls" if reason == "stop" and self._calls[index] else reason,
        }


async def chat(service: Service, request: web.Request) -> web.StreamResponse:
    """Answer a request for a chat completion."""
    responder = _Chat(service, await service.read(request))
    prompt = await service.off_loop(responder.request.prompt)
    return await responder.respond(request, [prompt], responder.request.reply_format)
