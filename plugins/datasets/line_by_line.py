"""A user's own prompts."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from evalkit.plugin import BadRowError, Batch, Context, Conversation, Dataset, Row, Turn

from ..user_rows import as_prompt, from_json, given_prompt, prompt_key, tool_definitions, whole_prompt

# Beside `prompt`, any of these makes an object a request body, not a record with other columns.
_REQUEST_FIELDS = frozenset(
    ["model", "max_tokens", "max_completion_tokens", "temperature", "top_p", "stream", "stop", "n", "ignore_eos"]
)
_NOT_FOR_THE_SERVER = ("model", "label")


def turn_of(row: Row, chat: bool) -> Turn:
    """Return the request that a row of a user's file makes."""
    fields, given = row.value, given_prompt(row)
    if not isinstance(fields, dict):
        return Turn(as_prompt(given), label=row.subset)
    if key := prompt_key(given):
        turn = request_turn(given, key)
    elif not row.in_table and (key := _request_prompt_key(fields, given)):
        prompt = whole_prompt(row, given, chat=chat)
        sent_already = [name for name in ("system", "system_prompt", "context") if isinstance(fields.get(name), str)]
        body = {name: fields[name] for name in fields if name not in sent_already}
        turn = replace(request_turn(body, key), prompt=prompt)
    else:
        turn = Turn(whole_prompt(row, given, chat=chat), tools=tool_definitions(from_json(fields.get("tools") or [])))
    label, request_id = fields.get("label"), fields.get("custom_id")
    has_label = isinstance(label, str | int | float) and label == label and label != ""
    return replace(turn, label=str(label) if has_label else row.subset, id=str(request_id) if request_id else None)


def turns_of(row: Row, context: Context) -> Turn | Conversation:
    """Return the row's request, or with --multi-turn all of its turns if it has a list of them."""
    first = turn_of(row, context.chat)
    if not (isinstance(row.value, dict) and context.turn_range()[1] > 1 and (later := row.value.get("later_turns"))):
        return first
    return Conversation([first, *(replace(first, prompt=text) for text in later)])


def _request_prompt_key(fields: dict[str, Any], given: Any) -> str | None:
    """Return the prompt's key, if the row is itself a request."""
    if fields.get("messages") is given:
        return "messages"
    return "prompt" if dict.get(fields, "prompt") is given and _REQUEST_FIELDS & fields.keys() else None


def request_turn(body: dict[str, Any], key: str) -> Turn:
    """Return a whole request as a turn, whose fields override the flags. `key` is that of its prompt."""
    prompt, model = body.get(key), body.get("model")
    fields = {name: body[name] for name in body if name not in (key, "messages", "prompt", *_NOT_FOR_THE_SERVER)}
    is_batch = key == "input" and isinstance(prompt, list) and all(isinstance(text, str) for text in prompt)
    prompt = Batch(body[key]) if is_batch else as_prompt(prompt)
    return Turn(prompt, fields=fields, model=model if isinstance(model, str) else None)


class LineByLine(Dataset):
    """Each row of --dataset-path: plain text, a JSON list of messages or a whole request body."""

    def load(self, context: Context) -> Iterator[Turn | Conversation]:
        def parse(row: Row) -> Turn | Conversation:
            if isinstance(row.value, dict) and "prompt_tokens" in row.value and "completion_tokens" in row.value:
                context.note("The rows' text is sent. To replay their times and lengths instead, give --dataset trace.")
            return turns_of(row, context)

        return context.read(context.dataset_path(), parse, recognise=True)


class Custom(LineByLine):
    """evalscope's name for line_by_line."""


def _ranking(row: Row) -> Turn:
    value = row.value if isinstance(row.value, dict) else {}
    if not (name := next((name for name in ("documents", "passages", "texts") if name in value), None)):
        raise row.missing("documents")
    query, documents = row.prompt(), from_json(value[name]) if row.in_table else value[name]
    texts = [d.get("text") if isinstance(d, dict) else d for d in documents] if isinstance(documents, list) else []
    if not (isinstance(query, str) and query.strip() and texts and all(isinstance(text, str) for text in texts)):
        raise BadRowError('it needs a "query" and a list of texts named "documents"')
    return Turn(Batch([str(text) for text in texts], query))


class Rerank(Dataset):
    """Each row of --dataset-path: a query and its list of documents."""

    def load(self, context: Context) -> Iterator[Turn]:
        return context.read(context.dataset_path(), _ranking, column="query")
