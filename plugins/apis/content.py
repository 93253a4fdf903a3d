"""Writes messages, earlier tool calls and tool definitions, where several APIs have the same format."""

import base64
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from evalkit.plugin import Audio, EvalkitError, Image, Message, ToolCall, Turn

Json = Mapping[str, Any]


def encoded(part: Image | Audio) -> str:
    """Return an image's or a sound's bytes in base64."""
    return base64.b64encode(part.data).decode()


def data_url(image: Image) -> str:
    """Return an image as a `data:` URL."""
    return f"data:{image.media_type};base64,{encoded(image)}"


def input_audio(audio: Audio) -> Json:
    """Write a sound as a part of a message, in OpenAI's format."""
    return {"type": "input_audio", "input_audio": {"data": encoded(audio), "format": audio.format}}


def message(given: Message, part: Callable[[Any], Json]) -> dict[str, Any]:
    """Write a message. One with only text is sent as a string, which every server accepts."""
    plain = all(isinstance(item, str) for item in given.parts)
    content = None if given.content is None else given.text if plain else [part(item) for item in given.parts]
    return {"role": given.role, "content": content, **given.fields}


def require_messages(turn: Turn, api: str) -> list[Message]:
    """Return a turn's messages, or refuse a turn that has token ids or a batch instead."""
    if turn.token_ids:
        raise EvalkitError(
            "A prompt of token ids needs completions. Use --api openai, with --url ending in /completions."
        )
    if not turn.messages:
        raise EvalkitError(f"--api {api} takes no batch of texts. Use --api openai_embedding or openai_rerank.")
    return turn.messages


def tools(turn: Turn, write: Callable[[dict[str, Any]], Json]) -> list[Json] | None:
    """Convert tools from the Chat, Responses or Messages format. `write` gets each function's bare definition."""

    def one(tool: Json) -> Json:
        function = tool.get("function", tool)
        if tool.get("type", "function") not in ("function", "custom") or "name" not in function or "format" in tool:
            return tool  # a vendor's built-in tool
        bare = {key: value for key, value in function.items() if key not in ("type", "input_schema")}
        return write(bare | ({"parameters": function["input_schema"]} if "input_schema" in function else {}))

    return [one(tool) for tool in turn.tools] or None


def paired_history(messages: Sequence[Message]) -> Iterator[tuple[Message, list[ToolCall], str | None]]:
    """Yield each message, its tool calls, and the id of the call that it answers.

    Older logs have no ids, and there results answer calls in order.
    """
    unanswered: list[str] = []
    for place, message in enumerate(messages):
        if results := message.tool_results:
            call_id = results[0].call_id or next(iter(unanswered), f"call_{place}")
            unanswered = [other for other in unanswered if other != call_id]
            yield message, [], call_id
            continue
        calls = [replace(call, id=call.id or f"call_{place}_{n}") for n, call in enumerate(message.tool_calls)]
        unanswered = [call.id for call in calls]
        yield message, calls, None


def has_content(message: Message) -> bool:
    """Return whether a message has more than white space."""
    return any(not isinstance(part, str) or part.strip() for part in message.parts)
