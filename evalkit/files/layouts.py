"""Recognises layouts such as Alpaca and SQuAD from a file's first rows, and converts them to plain rows."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from string import ascii_uppercase
from typing import Any, NamedTuple

from ..errors import BadRowError
from .fields import PROMPT_NAMES, Column, Fields, key_of, nested
from .json_rows import is_message

# Fields of the enclosing object that every row in it inherits, each with the name that it gets in the row.
_INHERITED = {
    **{name: name for name in ("system", "system_prompt", "instruction", "context", "passage")},
    "task_prefix": "instruction",
}
_ROW_SIGNS = ("conversations", "conversation", "body", "params")
_SQUAD_LEVELS = ("data", "paragraphs", "qas")

HEAD_ROWS = 20  # how many rows are used to recognise a layout
_PROMPT = "<prompt>"  # the field where a layout puts the prompt, named so as not to clash with a user's
_SHAREGPT_ROLES = {
    **dict.fromkeys(["human", "user"], "user"),
    **dict.fromkeys(["gpt", "chatgpt", "bard", "bing", "model", "assistant"], "assistant"),
    "system": "system",
}
_TOOL_SPEAKERS = ("function_call", "observation", "function", "tool")
_NUMBER = re.compile(r"[-−]?\d[\d., ]*")
_BATCH_ROUTES = {
    "/v1/completions": "a --url that ends in /v1/completions",
    "/v1/embeddings": "--api openai_embedding",
    "/v1/responses": "--api openai_responses",
}


class Inner(NamedTuple):
    """A row that was found inside one of a file's values."""

    place: str  # its path inside the value, such as `examples[3]`
    value: Any
    subset: str | None = None


Unwrap = Callable[[Any], Iterator[Inner]]


def _as_it_is(value: Any) -> Iterator[Inner]:
    yield Inner("", value)


def _unwrapper(head: Sequence[Any], column: Column) -> Unwrap:
    """Choose the function that extracts rows from each of a file's values, given the first few in `head`."""
    if not (head and isinstance(head[0], dict)):
        return _as_it_is
    first = Fields(head[0])
    candidates = column.candidates(first)
    if not candidates and _is_squad(first):
        return _squad
    prompt_names = candidates if column.key is None else [column.key]
    if len(head) > 1 or any(isinstance(first.get(name), str) and name not in _INHERITED for name in prompt_names):
        return _as_it_is
    if candidates and _is_by_column(first):
        return _by_column
    if lists := [name for name, value in first.items() if _holds_rows(name, value, column)]:
        return partial(_in_lists, lists, column)
    if len(first) > 1 and all(isinstance(row, dict) and column.candidates(Fields(row)) for row in first.values()):
        return _by_id
    return _as_it_is


def _is_squad(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    level = next((name for name in _SQUAD_LEVELS if isinstance(value.get(name), list) and value[name]), None)
    return level == "qas" or (level is not None and _is_squad(value[level][0]))


def _squad(value: Any, place: str = "") -> Iterator[Inner]:
    """Yield SQuAD's questions, each with its paragraph as its context."""
    level = next((name for name in _SQUAD_LEVELS if isinstance(value, dict) and name in value), None)
    if level is None or not isinstance(value[level], list):
        yield Inner(place, value)
        return
    for index, item in enumerate(value[level]):
        if level == "qas" and isinstance(item, dict):
            item = {"context": value.get("context")} | item
        yield from _squad(item, f"{place}.{level}[{index}]".lstrip("."))


def _is_by_column(fields: Fields) -> bool:
    columns = list(fields.values())
    if all(isinstance(cells, list) for cells in columns):
        holds_text = all(cells and not isinstance(cells[0], dict) for cells in columns)
        is_token_ids = len(columns) == 1 and holds_text and isinstance(columns[0][0], int)
        return holds_text and not is_token_ids and len({len(cells) for cells in columns}) == 1
    by_number = all(isinstance(cells, dict) and all(key.isdecimal() for key in cells) for cells in columns)
    return by_number and all(cells.keys() == columns[0].keys() for cells in columns)


def _by_column(value: dict[str, Any]) -> Iterator[Inner]:
    """Yield the rows of a list for each column, or of an object by row number, as pandas writes it."""
    first = next(iter(value.values()))
    for key in first if isinstance(first, dict) else range(len(first)):
        yield Inner(f"row {key}", {name: cells[key] for name, cells in value.items()})


def _holds_rows(name: str, value: Any, column: Column) -> bool:
    if not (isinstance(value, list) and value) or is_message(value[0]):
        return False
    if isinstance(value[0], str):
        return name in column.candidates([name]) and name != "messages"
    if not isinstance(value[0], dict):
        return False
    row = Fields(value[0])
    if column.key is not None:
        return column.key.removeprefix(f"{name}.") in row
    if name in _ROW_SIGNS and "from" in row:
        return False
    # A list with one of these names holds rows, even if their prompt field is not recognised.
    is_usual = name in ("data", "examples", "rows", "items", "records", *PROMPT_NAMES)
    return is_usual or bool(column.candidates(row)) or any(sign in row for sign in _ROW_SIGNS)


def _in_lists(names: Sequence[str], column: Column, value: dict[str, Any]) -> Iterator[Inner]:
    """Yield the rows of an object's lists. Several, such as `train` and `test`, are each a subset."""
    wrapper = Fields(value)
    shared = {row_name: wrapper[name] for name, row_name in _INHERITED.items() if isinstance(wrapper.get(name), str)}
    for name in names:
        for index, item in enumerate(wrapper[name]):
            row = shared | item if isinstance(item, dict) else shared | {"prompt": item}
            if column.key and column.key.startswith(f"{name}.") and column.key not in Fields(row):
                row[name] = item  # so that a path may begin at the wrapper
            yield Inner(f"{name}[{index}]", row, name if len(names) > 1 else None)


def _by_id(value: dict[str, Any]) -> Iterator[Inner]:
    return (Inner(repr(key), row) for key, row in value.items())


@dataclass(frozen=True)
class Layout:
    """How a file's values become plain rows, and where those have their prompt."""

    column: Column
    unwrap: Unwrap = _as_it_is
    convert: Callable[[Fields], None] = lambda _: None  # adds fields to a row
    note: str | None = None

    @property
    def finds_prompt(self) -> bool:
        """Whether it knows where the prompt is, whatever the fields are called."""
        return self.column.named == _PROMPT


def recognise(head: Sequence[Any], column: Column) -> Layout:
    """Return the layout of a file whose first values are `head`."""
    unwrap, named = _unwrapper(head, column), column.key
    values = islice((inner.value for value in head for inner in unwrap(value)), HEAD_ROWS)
    if not (rows := [Fields(value) for value in values if isinstance(value, dict)]):
        return Layout(column, unwrap)
    prompts = {name for row in rows for name in row if name in (*PROMPT_NAMES, *column.usual)}
    converted = partial(Layout, Column(_PROMPT, column.usual), unwrap)
    usual_lists = ("conversations", "conversation", "messages") if prompts <= {"messages"} else ()
    if names := [name for name in ([named] if named else usual_lists) if _is_sharegpt(rows, name)]:
        return converted(partial(_sharegpt, names))
    if name := _turns_name(rows, named, prompts):
        return converted(partial(_turns, name))
    if named is None and not prompts:
        for name in ("body", "params"):
            if _is_request(rows[0], name):
                return converted(partial(_batch, name), _batch_note(rows[0], name))
    is_alpaca = prompts == {"instruction"} or {"instruction", "input"} <= prompts <= {"instruction", "input", "text"}
    if (named is None and is_alpaca) or (named in ("instruction", "input") and {"instruction", "input"} <= prompts):
        return converted(_alpaca)
    if "function" in rows[0] and isinstance(rows[0].get("question"), list):
        return Layout(column, unwrap, _refuse_bfcl)
    if named and "." in named:
        return Layout(column, unwrap, partial(_lift_neighbours, named))
    return Layout(column, unwrap)


def implied_header(records: Sequence[Sequence[str]], column: Column) -> list[str] | None:
    """Return the header for a table that has none.

    MMLU's has a question, three or more options and the right letter, perhaps after the row's number. MGSM's has a
    question and a number.
    """
    records = [cells for cells in records if any(cells)]
    while records and not any(cells[-1].strip() for cells in records if cells):  # a sheet's empty columns
        records = [cells[:-1] for cells in records if cells[:-1]]
    if column.named is not None or not records:
        return None
    if all(len(cells) == 2 and _NUMBER.fullmatch(cells[1].strip()) for cells in records):
        return ["question", "answer"] if _is_a_sentence(records[0][0]) else None
    if len(records[0]) < 5:
        return None
    letters, names = list(ascii_uppercase[: len(records[0]) - 2]), [key_of(cell) for cell in records[0]]
    if column.candidates(names[:1]) or (column.candidates(names) and {"a", "b"} <= set(names)):
        return None  # the first row is a header whose last column is named by a letter
    if not all(len(cells) == len(names) for cells in records):
        return None
    front = ["question"]
    if all(cells[0].strip().isdecimal() for cells in records):
        front, letters = ["id", "question"], letters[:-1]
    elif all(_may_open_with_a_name(cells) for cells in records):
        return None  # only a header can tell which column is the question
    if len(letters) > 2 and all(cells[-1].strip().upper() in letters for cells in records):
        return [*front, *letters, "answer"]
    return None


def _is_a_sentence(cell: str) -> bool:
    """Return whether a cell ends as a sentence does, or is too long for a column's name such as "Question text"."""
    cell = cell.strip()
    is_long = len(cell.split()) > 4 or (len(cell) > 20 and not cell.isascii())
    return len(re.findall(r"[^\W\d]", cell)) > 3 and (is_long or cell.endswith(tuple(".?。？؟।")))


def _may_open_with_a_name(cells: Sequence[str]) -> bool:
    """Whether an id or a subject seems to come first: one word, before a cell that looks more like a question."""
    is_word = re.fullmatch(r"[\w.-]+", cells[0].strip(), re.ASCII)
    is_longest = len(cells[1]) > max(map(len, [cells[0], *cells[2:]]))
    return bool(is_word) and (is_longest or cells[1].rstrip().endswith(("?", "？")))


def _is_sharegpt(rows: Sequence[Fields], name: str) -> bool:
    """Return whether the field is a conversation to convert. `messages` in OpenAI's format needs no conversion."""
    lists = (nested(row.get(name)) for row in rows)
    first = next((entries[0] for entries in lists if isinstance(entries, list) and entries), None)
    signs = {"from", "human", "role"} if name.startswith("conversation") else {"from", "human"}
    return isinstance(first, dict) and not signs.isdisjoint(first)


def _sharegpt_messages(entry: Any) -> list[dict[str, Any]]:
    if isinstance(entry, dict) and "role" in entry and "content" in entry:
        return [{"role": _SHAREGPT_ROLES.get(entry["role"], entry["role"]), "content": entry["content"]}]
    if isinstance(entry, dict) and "from" in entry:
        if key_of(entry["from"]) in _TOOL_SPEAKERS:
            raise BadRowError(
                f"its conversation has a {key_of(entry['from'])!r} turn, and ShareGPT's tool turns are not supported; "
                'write it as OpenAI does, in "messages" with "tool_calls" and the role "tool"'
            )
        if (role := _SHAREGPT_ROLES.get(key_of(entry["from"]))) is None:
            raise BadRowError(f"its conversation has a speaker {str(entry['from'])[:40]!r}, not human, gpt or system")
        return [{"role": role, "content": entry.get("value", entry.get("text"))}]
    if isinstance(entry, dict) and "human" in entry:
        # A placeholder for a missing reply keeps the two turns separate.
        reply = {"role": "assistant", "content": entry.get("assistant") or "..."}
        system = {"role": "system", "content": entry.get("system")}  # left out later if it is empty
        return [system, {"role": "user", "content": entry["human"]}, reply] if entry["human"] else [system]
    raise BadRowError('an entry of its conversation has no "from" and "value"')


def _sharegpt(names: Sequence[str], row: Fields) -> None:
    """Make a conversation's prompt end at its last question. The reply is the reference, unless the row has one."""
    if not isinstance(entries := nested(row.get(next((name for name in names if name in row), ""))), list):
        raise BadRowError(f"its list {names[0]!r} is missing")
    messages = [
        message for entry in entries for message in _sharegpt_messages(entry) if str(message["content"] or "").strip()
    ]
    while messages and messages[0]["role"] == "assistant":  # the published files cut long conversations anywhere
        del messages[0]
    while messages and messages[-1]["role"] != "user":
        row["recorded_reply"] = messages.pop()["content"]
    row[_PROMPT] = [m | {"content": m["content"].strip()} if isinstance(m["content"], str) else m for m in messages]


def _turn_texts(value: Any) -> list[str] | None:
    """Return the user's turns from a list of texts (MT-Bench), or of objects with only `content` (Arena-Hard)."""
    items = value if isinstance(value, list) else []
    texts = [item["content"] if isinstance(item, dict) and item.keys() == {"content"} else item for item in items]
    return texts if texts and all(isinstance(text, str) for text in texts) else None


def _turns_name(rows: Sequence[Fields], named: str | None, prompts: set[str]) -> str | None:
    """Return the field that has a list of turns. In a request, a list of texts is a batch."""
    name = named or ("prompt" if "prompt" in prompts else None if prompts else "turns")
    if name is None or not {"model", "max_tokens"}.isdisjoint(rows[0]):
        return None
    values = (nested(row.get(name)) if name == "turns" else row.get(name) for row in rows)
    return name if any(map(_turn_texts, values)) else None


def _turns(name: str, row: Fields) -> None:
    """Make the first turn the prompt. A list under `reference` has one answer for each turn."""
    value = nested(row.get(name))
    texts = _turn_texts([value] if isinstance(value, str) else value)
    if not texts or not all(text.strip() for text in texts):
        raise BadRowError(f"its {name!r} is not a list of texts, one for each turn")
    row[_PROMPT], row["later_turns"] = texts[0], texts[1:]
    if isinstance(references := nested(dict.get(row, "reference")), list):
        row["reference"] = next(iter(references), None)


def _is_request(row: Fields, name: str) -> bool:
    body = nested(row.get(name))
    return isinstance(body, dict) and not body.keys().isdisjoint(("messages", "prompt", "input"))


def _batch_note(row: Fields, name: str) -> str | None:
    """Return advice for a batch file whose requests were written for another API than chat."""
    if _system_text(nested(row[name]).get("system") or "") is None:
        return "Its system prompts are blocks for Anthropic's API. To send them, use perf with --api anthropic."
    if needs := _BATCH_ROUTES.get(str(row.get("url"))):
        return f"Its requests were written for {row['url']}, which takes {needs}."
    return None


def _batch(name: str, row: Fields) -> None:
    """Make a batch file's request the prompt. OpenAI has it under `body`, and Anthropic under `params`."""
    if not _is_request(row, name):
        raise BadRowError(f"its {name!r} is missing, or is not a request with messages, a prompt or an input")
    body = dict(nested(row[name]))
    if isinstance(body.get("messages"), list) and (system := _system_text(body.get("system"))):
        # Only Anthropic's API has a `system` field, but a system message works with every API.
        del body["system"]
        body["messages"] = [{"role": "system", "content": system}, *body["messages"]]
    row[_PROMPT] = body


def _system_text(system: Any) -> str | None:
    """Return a system prompt as text, or None if its blocks have keys that would be lost, such as `cache_control`."""
    if isinstance(system, list) and all(isinstance(b, dict) and b.keys() == {"type", "text"} for b in system):
        return "\n\n".join(str(block["text"]) for block in system)
    return system if isinstance(system, str) else None


def _alpaca(row: Fields) -> None:
    """Make `input` the prompt, which the instruction is later put before, or else `instruction` itself."""
    for name in ("input", "instruction"):
        value = row.get(name)
        if type(value) in (int, float) and value == value:
            value = str(value)
        if isinstance(value, dict | list) and value:
            raise BadRowError(f"its {name!r} is not text; write it as one string, just as the model should see it")
        if isinstance(value, str) and value.strip():
            row[_PROMPT] = value
            row.used.add("text")  # the published dataset repeats the whole row there, with its answer
            return
    raise BadRowError("its 'instruction' is missing or empty")


def _refuse_bfcl(_: Fields) -> None:
    raise BadRowError("it is in the layout of BFCL, which `evalkit eval --task bfcl` reads")


def _lift_neighbours(path: str, row: Fields) -> None:
    """Copy the fields beside a nested prompt, such as its answer or its context, to the top of the row."""
    parent_path, _, prompt_name = path.rpartition(".")
    if isinstance(parent := nested(row.get(parent_path)), dict):
        for name, value in Fields(parent).items():
            if name != prompt_name:
                row.setdefault(name, value)
