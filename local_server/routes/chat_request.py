"""Reads a chat request's messages and tools, and makes its prompt."""

import base64
import binascii
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any, Literal

import msgspec

from ..generation import Backend, Function, Prompt, ReplyFormat, RequestError, checked
from ..reply_parser import call_opening
from ..response_format import response_schema

_MAX_IMAGES = 16


class _Function(msgspec.Struct):
    name: Annotated[str, msgspec.Meta(min_length=1)]
    arguments: str | dict[str, Any] = "{}"
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Tool(msgspec.Struct):
    """The shape of a tool, of a call and of a named choice alike."""

    function: _Function
    type: Literal["function"] = "function"
    id: str | None = None


class _Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[dict[str, Any]] | None = None
    name: str | None = None
    tool_calls: list[_Tool] | None = None
    tool_call_id: str | None = None


class _Chat(msgspec.Struct):
    messages: Annotated[list[_Message], msgspec.Meta(min_length=1)]
    tools: list[_Tool] = []
    tool_choice: Literal["none", "auto", "required"] | _Tool = "auto"
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None


FIELDS = _Chat.__struct_fields__


def _image(part: dict[str, Any]) -> bytes:
    url = part["image_url"].get("url") if isinstance(part.get("image_url"), dict) else part.get("image_url")
    header, _, data = url.partition(",") if isinstance(url, str) else ("", "", "")
    if not (header.startswith("data:") and header.endswith(";base64")):
        raise RequestError("An image must be a base64 data: URL. This server fetches no URL and opens no file.")
    try:
        return base64.b64decode(data)
    except (binascii.Error, ValueError):
        raise RequestError("An image's data is not valid base64.") from None


def _part(part: dict[str, Any]) -> dict[str, Any]:
    """Made afresh, so that no URL or path in a request can reach the model's processor."""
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
    parts = (
        [_part(part) for part in content] if isinstance(content, list) else [{"type": "text", "text": content or ""}]
    )
    more = {"name": message.name, "tool_call_id": message.tool_call_id}
    calls = {"tool_calls": [_call(call) for call in message.tool_calls]} if message.tool_calls else {}
    role = "system" if message.role == "developer" else message.role
    return {"role": role, "content": parts, **calls, **{name: value for name, value in more.items() if value}}


class ChatRequest:
    def __init__(self, body: dict[str, Any], backend: Backend) -> None:
        self._chat: _Chat = checked(body, _Chat)
        self._backend, choice = backend, self._chat.tool_choice
        self._tools = body.get("tools", []) if choice != "none" else []
        self.tool_format = backend.tool_format if self._tools else None
        offered = [tool.function for tool in self._chat.tools if choice != "none"]
        name = choice.function.name if isinstance(choice, _Tool) else None
        functions = [Function(f.name, f.parameters, bool(f.strict)) for f in offered if name in (None, f.name)]
        self.opening = ""
        self.reply_format = ReplyFormat(response_schema(body), functions, "auto", self._chat.parallel_tool_calls)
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
