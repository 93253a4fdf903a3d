"""Earlier tool calls and their results, paired up, for the APIs that do not take them in chat's form."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from evalkit.plugin import Message, ToolCall


class Entry(NamedTuple):
    message: Message
    calls: list[ToolCall]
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
        if results := message.tool_results:
            call_id = results[0].call_id or next(iter(unanswered), f"call_{place}")
            unanswered = [other for other in unanswered if other != call_id]
            yield Entry(message, [], call_id)
            continue
        calls = [replace(call, id=call.id or f"call_{place}_{n}") for n, call in enumerate(message.tool_calls)]
        unanswered = [call.id for call in calls]
        yield Entry(message, calls, None)


def has_content(message: Message) -> bool:
    return any(not isinstance(part, str) or part.strip() for part in message.parts)
