"""Earlier tool calls and their results, which messages hold in chat's form, for the APIs that have their own."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from evalkit.plugin import Message


class Call(NamedTuple):
    id: str
    name: str
    arguments: str


class Entry(NamedTuple):
    message: Message
    calls: list[Call]
    result_of: str | None  # the id of the call that this message answers


def _text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments or {}, ensure_ascii=False)


def with_text_arguments(call: Any) -> Any:
    if not (isinstance(call, dict) and isinstance(function := call.get("function"), dict)):
        return call
    return call | {"function": function | {"arguments": _text(function.get("arguments"))}}


def entries(messages: Sequence[Message]) -> Iterator[Entry]:
    """Older logs have `function_call` and no ids. There, results answer calls in order."""
    unanswered: list[str] = []
    for place, message in enumerate(messages):
        fields = message.fields
        if message.role in ("tool", "function"):
            call_id = str(fields.get("tool_call_id") or next(iter(unanswered), f"call_{place}"))
            unanswered = [other for other in unanswered if other != call_id]
            yield Entry(message, [], call_id)
            continue
        calls = []
        for number, call in enumerate(filter(None, fields.get("tool_calls") or [fields.get("function_call")])):
            function = call.get("function", call)
            call_id = str(call.get("id") or f"call_{place}_{number}")
            calls.append(Call(call_id, str(function.get("name", "")), _text(function.get("arguments"))))
        unanswered = [call.id for call in calls]
        yield Entry(message, calls, None)


def has_content(message: Message) -> bool:
    return any(not isinstance(part, str) or part.strip() for part in message.parts)
