"""What the tasks share: finding the reference and the subset in a user's rows."""

import ast
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from evalkit.plugin import BadRowError, Context, EvalkitError, Files, Row, Task, option

T = TypeVar("T")
QUESTIONS = ("question", "prompt", "problem", "query", "input", "text")
ANSWERS = ("answer", "answers", "reference", "target", "expected", "label", "output", "correct_answer", "correct")
_SUBSETS = ("subset", "subject", "category")
_SPREADSHEET_ERROR = re.compile(r"#(N/A|NAME\?|(DIV/0|VALUE|REF|NUM|NULL)!)")
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_FORMATS = ("parquet", "jsonl", "json", "csv", "tsv", "jsonl.gz")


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


def question(row: Row) -> str:
    named = fields(row)
    try:
        text = row.prompt()
    except BadRowError:
        if not (is_blank(named.get("input", "absent")) and named.keys().isdisjoint(("question", "prompt"))):
            raise
        text = named.get("instruction")  # as in Alpaca, where the input is optional
    if not (isinstance(text, str) and text.strip()):
        raise BadRowError("its question is empty, or is not text")
    return text


def passage(row: Row) -> str:
    """For {context}: the fields, other than the question, that it cannot be answered without."""
    found = (fields(row).get(name) for name in ("instruction", "context", "passage", "input"))
    return "\n\n".join(text for text in found if isinstance(text, str) and text.strip() and text != question(row))


def split(context: Context, files: Files, parse: Callable[[Row], T], *patterns: str) -> Iterator[T]:
    """The rows of the files that the first matching pattern names, in any format."""
    for name in files.find(*(f"{pattern}.{suffix}" for pattern in patterns for suffix in _FORMATS)):
        yield from context.read(files.get(name), parse, QUESTIONS)


def other_split(context: Context, files: Files, parse: Callable[[Row], T], *patterns: str) -> Iterator[T]:
    """The same, but nothing if there are none, or if the user gave one file that stands for every split."""
    try:
        names = files.find(*(f"{pattern}.{suffix}" for pattern in patterns for suffix in _FORMATS))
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
        return _key(row, self.answer_column, usual, "--answer-column")

    def answer(self, row: Row, usual: Sequence[str] = ANSWERS) -> Any:
        if is_blank(value := fields(row)[key := self.answer_key(row, usual)]):
            raise BadRowError(f"its {key!r} is empty")
        if isinstance(value, str) and _SPREADSHEET_ERROR.fullmatch(value):
            raise BadRowError(f"its {key!r} is a spreadsheet's error, {value}")
        return value

    def subset(self, row: Row, but: str = "") -> str | None:
        usual = [name for name in _SUBSETS if name != but and name in fields(row)]
        if not (usual or self.subset_column):
            return None
        value = fields(row)[_key(row, self.subset_column, usual, "--subset-column")]
        return None if is_blank(value) else text_of(value)


def _key(row: Row, named: str | None, usual: Sequence[str], flag: str) -> str:
    names = [named.strip().lower()] if named else usual
    if found := next((name for name in names if name in fields(row)), None):
        return found
    shown = ", ".join(key[:30] for key in list(fields(row))[:12] if key)
    raise BadRowError(f"it has no {names[0]!r}; name that field with {flag} (its fields: {shown})")
