"""Reads a row of a user's file: its cells, as people and their tools write them, and what it asks.

Datasets and tasks both read a prompt here, so that they send the same.
"""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from evalkit.plugin import BadRowError, Message, Row

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""

_PASSAGES = ("instruction", "context", "passage", "input")
_LIST_OF_MESSAGES = re.compile(r'\[\s*\{\s*"(role|content)"', re.IGNORECASE)
_ROLES = ("system", "developer", "user", "assistant", "tool", "function")

Prompt = str | list[Message] | list[int]


def text_of(value: Any) -> str:
    """Return a cell as text. A spreadsheet writes the whole number 3 as 3.0."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if not isinstance(value, str | int | float):
        raise BadRowError(f"it has {json.dumps(value, default=str)[:40]} where text is needed")
    return str(value).strip()


def is_blank(value: Any) -> bool:
    """Return whether a cell is null, NaN or only white space."""
    return value is None or value != value or (isinstance(value, str) and not value.strip())


def from_json(value: Any) -> Any:
    """Return what a text holds as JSON. Text that is not JSON, and any other value, is returned unchanged."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def tool_definitions(value: Any) -> list[dict[str, Any]]:
    """Return a row's `tools`, after checking that they are a list of objects."""
    if not (isinstance(value, list) and all(isinstance(tool, dict) for tool in value)):
        raise BadRowError('its "tools" are not a list of definitions')
    return value


def structured(value: Any) -> Any:
    """Parse a list or an object that a table holds as JSON or as pandas writes it. Anything else is unchanged."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
        if re.fullmatch(rf"\s*\[\s*(?:(?:{_QUOTED})\s*)+\]\s*", value):  # an array of NumPy's has no commas
            value = f"[{', '.join(re.findall(_QUOTED, value))}]"
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return json.loads(json.dumps(ast.literal_eval(value.strip())))
    return value


def _part(part: Any) -> Any:
    if not isinstance(part, str | dict):
        raise BadRowError("a part of a message's content is neither text nor an object")
    if isinstance(part, dict) and part.keys() == {"type", "text"} and isinstance(part["text"], str):
        return part["text"]
    return part


def _message(item: Any) -> Message:
    given = item if isinstance(item, dict) else {}
    fields = {key.strip().lower(): value for key, value in given.items() if value is not None}
    role, content = fields.pop("role", None), fields.pop("content", None)
    only_calls = content is None and fields.keys() & {"tool_calls", "function_call"}
    if not (isinstance(role, str) and (isinstance(content, str | list) or only_calls)):
        raise BadRowError('each message needs a "role" and a "content"')
    return Message(role.lower(), [_part(part) for part in content] if isinstance(content, list) else content, fields)


def as_prompt(value: Any) -> Prompt:
    """Convert a field's value to text, messages or token ids, or raise a BadRowError."""
    if isinstance(value, str) and value.strip():
        return value
    if isinstance(value, list) and value:
        return value if all(type(item) is int and item >= 0 for item in value) else [_message(item) for item in value]
    if value == []:
        raise BadRowError("its conversation has no question")
    if isinstance(value, dict) and value:
        raise BadRowError(
            "its prompt is neither text nor a list of messages, but an object; add a dot and one of its fields "
            f"({', '.join(map(str, value))[:200]}) to its name in --prompt-column"
        )
    raise BadRowError("its prompt is neither text nor a list of messages")


def _are_messages(value: Any) -> bool:
    """Return whether it is a list of messages, and not other data that has roles, such as a list of staff."""
    items = [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
    return any(str(item.get("role")).lower() in _ROLES and "content" in item for item in items)


def _decoded(text: str, in_table: bool) -> Any:
    """Return the messages or the request that a text holds, as logs store them. Any other text is unchanged."""
    value = structured(text)
    if _are_messages([value]):
        return [value]
    if _are_messages(value.get("messages") if isinstance(value, dict) else value):
        return value
    if _LIST_OF_MESSAGES.match(text):
        if in_table and value is not text:
            return value
        goes_on = "}]" in text and not text.rstrip().endswith("]")  # a prompt may quote such a list
        if value is text and (in_table or not goes_on):
            raise BadRowError("its list of messages is not valid JSON")
    return text


def given_prompt(row: Row) -> Any:
    """Return the prompt's field: text, messages, token ids or a whole request."""
    prompt = row.prompt()
    if not (isinstance(prompt, str) and prompt.lstrip().startswith(("[", "{")) and isinstance(row.value, dict)):
        return prompt
    instruction = dict.get(row.value, "instruction")
    if isinstance(instruction, str) and instruction.strip() and instruction != prompt:
        return prompt  # it is the data that the instruction is about
    decoded = _decoded(prompt, row.in_table)
    # The row gets it too, or its text would also be sent as a passage.
    row.value.update({name: decoded for name, value in row.value.items() if value is prompt})
    return decoded


def prompt_key(body: Any) -> str | None:
    """Return the key of a request's prompt, or None if it is no request."""
    return next((key for key in ("messages", "prompt", "input") if isinstance(body, dict) and body.get(key)), None)


def _texts(row: Row, name: str) -> list[str]:
    """Return a field's text or texts. A field of any other kind is left unread, so that the user hears of it."""
    value = dict.get(row.value, name) if isinstance(row.value, dict) else None
    texts: list[Any] = value if isinstance(value, list) else [value]
    if not all(isinstance(text, str) for text in texts):
        return []
    given = row.value[name]  # which marks it as read
    return [text for text in (given if isinstance(given, list) else [given]) if text.strip()]


def passages(row: Row, question: Any) -> list[str]:
    """Return the texts of a row's other fields that its question cannot be answered without."""
    return [text for name in _PASSAGES for text in _texts(row, name) if text != question]


def earlier_messages(row: Row) -> list[Message]:
    """Return a row's system prompt, and its `history`: messages, or pairs of a question and its reply."""
    if not isinstance(row.value, dict):
        return []
    system = "\n\n".join(_texts(row, "system") or _texts(row, "system_prompt"))
    messages = [Message("system", system)] if system else []
    history = dict.get(row.value, "history")
    if row.in_table:
        history = from_json(history)
    if not isinstance(history, list):
        return messages
    row.value["history"] = history
    for item in row.value["history"]:
        if isinstance(item, list) and len(item) == 2 and all(isinstance(text, str) for text in item):
            messages += [Message("user", item[0]), Message("assistant", item[1])]
        else:
            messages.append(_message(item))
    return messages


def whole_prompt(row: Row, given: Any, *, chat: bool = True) -> Prompt:
    """Return `given` with its row's passages and earlier messages. Without `chat`, text stays text."""
    prompt = as_prompt(given)
    if isinstance(prompt, str):
        # A finished prompt has its passages already. But a very short one may be in the question by chance.
        lacking = [text for text in passages(row, prompt) if len(text) < 12 or text not in prompt]
        prompt, earlier = "\n\n".join([*lacking, prompt]), earlier_messages(row)
        if earlier and chat:
            return [*earlier, Message("user", prompt)]
        return "\n\n".join([*(message.text for message in earlier), prompt])
    messages = [item for item in prompt if isinstance(item, Message)]
    if not messages:
        return prompt
    return [*(message for message in earlier_messages(row) if message not in messages), *messages]
