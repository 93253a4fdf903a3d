"""What the tasks share: finding the reference and the subset in a user's rows."""

import ast
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from evalkit.plugin import BadRowError, Context, EvalkitError, Files, Message, Row, Task, option

from .. import row_prompts

T = TypeVar("T")
QUESTIONS = ("question", "prompt", "problem", "query", "input", "text")
ANSWERS = (
    "answer",
    "answers",
    "reference",
    "target",
    "expected",
    "label",
    "output",
    "correct_answer",
    "correct",
    "response",
    "ideal",
    "recorded_reply",
)
_NOT_SETTINGS = ("system", "instructions", "tools", "model", "stream", "stream_options")
_SUBSETS = ("subset", "subject", "category")
_SPREADSHEET_ERROR = re.compile(r"#(N/A|NAME\?|(DIV/0|VALUE|REF|NUM|NULL)!)")
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_FORMATS = ("parquet", "jsonl", "json", "csv", "tsv", "jsonl.gz", "xlsx")


def text_of(value: Any) -> str:
    """A cell as text. A spreadsheet writes the whole number 3 as 3.0."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if not isinstance(value, str | int | float):
        raise BadRowError(f"it has {json.dumps(value, default=str)[:40]} where text is needed")
    return str(value).strip()


def is_blank(value: Any) -> bool:
    return value is None or value != value or (isinstance(value, str) and not value.strip())


def structured(value: Any) -> Any:
    """A list or an object that a table holds as text, in JSON or as pandas writes it. Anything else is unchanged."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
        if re.fullmatch(rf"\s*\[\s*(?:(?:{_QUOTED})\s*)+\]\s*", value):  # an array of NumPy's has no commas
            value = f"[{', '.join(re.findall(_QUOTED, value))}]"
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return json.loads(json.dumps(ast.literal_eval(value.strip())))
    return value


def fields(row: Row) -> dict[str, Any]:
    if not isinstance(row.value, dict):
        raise BadRowError("it has no named fields; give JSON objects, or a table with a header")
    return row.value


class Asked(NamedTuple):
    question: str
    passage: str  # what the question cannot be answered without
    history: list[Message]

    @property
    def whole(self) -> str:
        """For a task whose template has no place for a passage."""
        return f"{self.passage}\n\n{self.question}" if self.passage else self.question


def asked(row: Row) -> Asked:
    """In a conversation, the question is the last message from the user."""
    row_fields, given = fields(row), row_prompts.given_prompt(row)
    if prompt_key := row_prompts.prompt_key(given):  # a whole request
        row_fields.setdefault("system", given.get("system") or given.get("instructions"))
        row_fields.setdefault("tools", given.get("tools"))
        # The reader names the fields that nothing has read, and so tells the user of these.
        settings = {name: value for name, value in given.items() if name not in (prompt_key, *_NOT_SETTINGS)}
        row_fields.update({f"request.{name}": value for name, value in settings.items()})
        given = given[prompt_key]
    prompt = row_prompts.as_prompt(given)
    if isinstance(prompt, str):
        return Asked(prompt, "\n\n".join(row_prompts.passages(row, prompt)), row_prompts.earlier_messages(row))
    messages = [item for item in row_prompts.whole_prompt(row, given) if isinstance(item, Message)]
    while messages and messages[-1].role == "assistant":
        row_fields["recorded_reply"] = messages.pop().text
    if not (messages and messages[-1].role == "user" and all(isinstance(part, str) for part in messages[-1].parts)):
        raise BadRowError("its question is not text, or its conversation does not end in a text from the user")
    return Asked(messages[-1].text, "\n\n".join(row_prompts.passages(row, messages[-1].text)), messages[:-1])


def read(context: Context, parse: Callable[[Row], T], column: Sequence[str] = QUESTIONS) -> Iterator[T]:
    """The rows of `--dataset-path`."""
    return context.read(context.dataset_path(), parse, column, recognise=True)


def _names(files: Files, patterns: Sequence[str]) -> list[str]:
    return files.find(*(f"{pattern}.{suffix}" for pattern in patterns for suffix in _FORMATS))


def split(context: Context, files: Files, parse: Callable[[Row], T], *patterns: str) -> Iterator[T]:
    """The rows of the files that the first matching pattern names, in any format; or else all of a user's folder."""
    try:
        names = _names(files, patterns)
    except EvalkitError as error:
        try:
            context.dataset_path()
        except EvalkitError:
            raise error from None
        return read(context, parse)
    return context.read([files.get(name) for name in names], parse, QUESTIONS, recognise=True)


def other_split(context: Context, files: Files, parse: Callable[[Row], T], *patterns: str) -> Iterator[T]:
    """The same, but nothing if there are none, or if the user gave one file that stands for every split."""
    try:
        names = _names(files, patterns)
    except EvalkitError:
        return
    if names != files.find("*"):
        yield from split(context, files, parse, *patterns)


class FromRows(Task):
    answer_column: str | None = option(
        None, "The column with the right answer. Default: answer, or a name like it.", metavar="NAME"
    )
    subset_column: str | None = option(
        None, "The column that groups the rows. Default: subset, subject or category.", metavar="NAME"
    )

    def answer_key(self, row: Row, usual: Sequence[str] = ANSWERS) -> str:
        return key(row, self.answer_column, usual, "--answer-column")

    def answer(self, row: Row, usual: Sequence[str] = ANSWERS) -> Any:
        if is_blank(value := fields(row)[name := self.answer_key(row, usual)]):
            raise BadRowError(f"its {name!r} is empty")
        if isinstance(value, str) and _SPREADSHEET_ERROR.fullmatch(value):
            raise BadRowError(f"its {name!r} is a spreadsheet's error, {value}")
        return value

    def subset(self, row: Row, but: str = "") -> str | None:
        usual = [name for name in _SUBSETS if name != but and name in fields(row)]
        if not (usual or self.subset_column):
            return row.subset
        value = fields(row)[key(row, self.subset_column, usual, "--subset-column")]
        return row.subset if is_blank(value) else text_of(value)


def key(row: Row, named: str | None, usual: Sequence[str], flag: str) -> str:
    """The field that `flag` names, or else the first of the usual ones that the row has."""
    names = [named.strip().lower()] if named else usual
    if found := next((name for name in names if name in fields(row)), None):
        return found
    raise row.missing(names[0], flag)
