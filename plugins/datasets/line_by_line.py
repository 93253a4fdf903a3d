"""A user's own prompts."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from evalkit.plugin import BadRowError, Batch, Context, Dataset, Message, Row, Turn

# Beside `prompt`, any of these makes an object a request body, not a record with other columns.
_REQUEST_FIELDS = {
    "model",
    "max_tokens",
    "max_completion_tokens",
    "temperature",
    "top_p",
    "stream",
    "stop",
    "n",
    "ignore_eos",
}
_LIST_OF_MESSAGES = re.compile(r'\[\s*\{\s*"(role|content)"', re.IGNORECASE)


def _part(part: Any) -> Any:
    if not isinstance(part, str | dict):
        raise BadRowError("a part of a message's content is neither text nor an object")
    if isinstance(part, dict) and part.keys() == {"type", "text"} and isinstance(part["text"], str):
        return part["text"]
    return part


def _message(item: Any) -> Message:
    fields = (
        {key.strip().lower(): value for key, value in item.items() if value is not None}
        if isinstance(item, dict)
        else {}
    )
    role, content = fields.pop("role", None), fields.pop("content", None)
    if not isinstance(role, str) or not (
        isinstance(content, str | list) or (content is None and fields.keys() & {"tool_calls", "function_call"})
    ):
        raise BadRowError('each message needs a "role" and a "content"')
    return Message(role.lower(), [_part(part) for part in content] if isinstance(content, list) else content, fields)


def _prompt(value: Any) -> str | list[Message] | list[int]:
    if isinstance(value, str) and value.strip():
        return value
    if isinstance(value, list) and value:
        return value if all(type(item) is int and item >= 0 for item in value) else [_message(item) for item in value]
    raise BadRowError("its prompt is neither text nor a list of messages")


def turn_of(row: Row) -> Turn:
    value, prompt = row.value, row.prompt()
    if row.in_table and isinstance(prompt, str) and _LIST_OF_MESSAGES.match(prompt):
        try:
            prompt = json.loads(prompt)
        except (ValueError, RecursionError):
            raise BadRowError("its list of messages is not valid JSON") from None
    if row.in_table or not isinstance(value, dict):
        return Turn(_prompt(prompt))
    if not (value.get("messages") is prompt or (value.get("prompt") is prompt and _REQUEST_FIELDS & value.keys())):
        return Turn(_prompt(prompt))
    return request_turn(value, prompt)


def request_turn(body: dict[str, Any], prompt: Any) -> Turn:
    """A whole request body, whose fields beat the flags."""
    fields = {key: item for key, item in body.items() if key not in ("messages", "prompt", "model")}
    model = body.get("model")
    return Turn(_prompt(prompt), fields=fields, model=model if isinstance(model, str) else None)


class LineByLine(Dataset):
    """Each row of --dataset-path: plain text, a JSON list of messages or a whole request body."""

    def load(self, context: Context) -> Iterator[Turn]:
        return context.read(context.dataset_path(), turn_of)


class Custom(LineByLine):
    """evalscope's name for line_by_line."""


def _ranking(row: Row) -> Turn:
    value = row.value if isinstance(row.value, dict) else {}
    query, documents = value.get("query"), value.get("documents") or value.get("passages") or value.get("texts")
    if row.in_table and isinstance(documents, str):
        with suppress(ValueError, RecursionError):
            documents = json.loads(documents)
    texts = [d.get("text") if isinstance(d, dict) else d for d in documents] if isinstance(documents, list) else []
    if not (isinstance(query, str) and query.strip() and texts and all(isinstance(text, str) for text in texts)):
        raise BadRowError('it needs a "query" and a list of texts named "documents"')
    return Turn(Batch([str(text) for text in texts], query))


class Rerank(Dataset):
    """Each row of --dataset-path: a query and its list of documents."""

    def load(self, context: Context) -> Iterator[Turn]:
        return context.read(context.dataset_path(), _ranking, column="query")
