"""Stored prompts and replies as text for a reader."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

_LONGEST_SYNTAX = 60  # characters of JSON between the texts of two messages


class Said(NamedTuple):
    """One message of a stored prompt."""

    role: str
    text: str
    images: Sequence[str] = ()  # the hash of each, which the text names in its place


def _said(message: Mapping[str, Any]) -> Said:
    """Return a message, with its sounds, its tool calls and any other field as JSON."""
    content, others = message["content"], {k: v for k, v in message.items() if k not in ("role", "content")}
    texts, images = [], []
    for part in filter(None, [*(content if isinstance(content, list) else [content]), others]):
        if isinstance(part, dict) and part.get("type") == "image" and "sha256" in part:
            images.append(str(part["sha256"]))
            part = "[image]"
        texts.append(part if isinstance(part, str) else json.dumps(part, ensure_ascii=False))
    return Said(str(message["role"]), "\n".join(texts), images)


def messages_in(prompt: str) -> list[Said]:
    """Return the messages of a stored prompt, which is text or JSON. `--store-text head` may have cut that short."""
    # A cut between two texts, or within an escape, is only a few characters past a place where it can be closed.
    ends = (prompt, *(prompt[: len(prompt) - cut] + '"}]' for cut in range(_LONGEST_SYNTAX)))
    for text in ends if prompt.startswith('[{"role"') else ():
        with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return list(map(_said, json.loads(text)))
    return [Said("user", prompt)]


def question_in(prompt: str) -> str:
    """Return the last message of a stored prompt, without the examples before it."""
    return messages_in(prompt)[-1].text


def as_dialogue(prompt: str) -> str:
    """Return a stored prompt, which is text or a JSON list of messages, as text for a reader."""
    messages = messages_in(prompt)
    return "\n\n".join(f"{said.role}: {said.text}" for said in messages) if len(messages) > 1 else messages[0].text


def with_calls(text: str | None, tool_calls: Sequence[Mapping[str, Any]] | None) -> str:
    """Return a reply's text, with any tool calls as JSON on a line below."""
    calls = json.dumps(tool_calls, ensure_ascii=False) if tool_calls else None
    return "\n".join(filter(None, [text, calls]))
