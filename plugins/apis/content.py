"""Writes messages and tool definitions, where several APIs have the same format."""

import base64
from collections.abc import Callable, Mapping
from typing import Any

from evalkit.plugin import Audio, EvalkitError, Image, Message, Turn

Json = Mapping[str, Any]


def encoded(part: Image | Audio) -> str:
    return base64.b64encode(part.data).decode()


def data_url(image: Image) -> str:
    return f"data:{image.media_type};base64,{encoded(image)}"


def input_audio(audio: Audio) -> Json:
    return {"type": "input_audio", "input_audio": {"data": encoded(audio), "format": audio.format}}


def message(given: Message, part: Callable[[Any], Json]) -> dict[str, Any]:
    """A message with only text is sent as a string, which every server accepts."""
    plain = all(isinstance(item, str) for item in given.parts)
    content = None if given.content is None else given.text if plain else [part(item) for item in given.parts]
    return {"role": given.role, "content": content, **given.fields}


def require_messages(turn: Turn, api: str) -> list[Message]:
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
