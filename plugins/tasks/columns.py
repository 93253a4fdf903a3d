"""What the tasks share: finding the reference and the subset in a user's rows."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from evalkit.plugin import (
    BadRowError,
    Context,
    EvalkitError,
    Files,
    Image,
    Message,
    Row,
    Sample,
    Task,
    option,
    shown_path,
)

from .. import user_rows
from ..user_rows import is_blank, structured, text_of

T = TypeVar("T")
QUESTIONS = ("question", "prompt", "problem", "query", "input", "text")
ANSWERS = (
    *("answer", "answers", "reference", "target", "expected", "label", "output"),
    *("correct_answer", "correct", "response", "ideal", "recorded_reply"),
)
_NOT_SETTINGS = ("system", "instructions", "tools", "model", "stream", "stream_options")
_SUBSETS = ("subset", "subject", "category")
_SPREADSHEET_ERROR = re.compile(r"#(N/A|NAME\?|(DIV/0|VALUE|REF|NUM|NULL)!)")
_IMAGE_PARTS, _IN_MESSAGE = ("image_url", "input_image", "image"), "message's image"
_FORMATS = ("parquet", "jsonl", "json", "csv", "tsv", "jsonl.gz", "xlsx")


def fields(row: Row) -> dict[str, Any]:
    """Return a row's named fields, or raise a BadRowError if it has none."""
    if not isinstance(row.value, dict):
        raise BadRowError("it has no named fields; give JSON objects, or a table with a header")
    return row.value


def key_of(name: object) -> str:
    """Return a column's name as a row has it."""
    return str(name).strip().lower()


def cell(row: Row, name: str | None) -> str | None:
    """Return the text in a column that a row may lack, or have empty."""
    value = fields(row).get(key_of(name)) if name else None
    return None if is_blank(value) else text_of(value)


def usual_subset(row: Row, but: str = "") -> str | None:
    """Return a row's subset, from a column of a usual name other than `but`, or else from its file."""
    name = next((name for name in _SUBSETS if name != but and name in fields(row)), None)
    return cell(row, name) or row.subset


class Asked(NamedTuple):
    """A question, with the passage and the messages that go before it."""

    question: str
    passage: str  # what the question cannot be answered without
    history: list[Message]
    images: Sequence[Callable[[], Image]] = ()

    def sample(self, reference: str, subset: str | None, **others: Any) -> Sample:
        """Return its sample, with the passage in the question, for a template that has no {context}."""
        question = f"{self.passage}\n\n{self.question}" if self.passage else self.question
        return Sample(question, reference, subset, history=self.history, images=self.images, **others)

    def sample_in_context(self, reference: str, subset: str | None, values: Mapping[str, str], **others: Any) -> Sample:
        """Return its sample, with the passage as the template's {context}, beside its other `values`."""
        values = {**values, "context": self.passage}
        return Sample(self.question, reference, subset, values, history=self.history, images=self.images, **others)


def asked_in_words(row: Row) -> Asked:
    """Return what a row asks, without its images. In a conversation, the question is the last message from the user."""
    row_fields, given = fields(row), user_rows.given_prompt(row)
    if prompt_key := user_rows.prompt_key(given):  # a whole request
        row_fields.setdefault("system", given.get("system") or given.get("instructions"))
        row_fields.setdefault("tools", given.get("tools"))
        # The reader names the fields that nothing has read, and so tells the user of these.
        settings = {name: value for name, value in given.items() if name not in (prompt_key, *_NOT_SETTINGS)}
        row_fields.update({f"request.{name}": value for name, value in settings.items()})
        given = given[prompt_key]
    prompt = user_rows.as_prompt(given)
    if isinstance(prompt, str):
        return Asked(prompt, "\n\n".join(user_rows.passages(row, prompt)), user_rows.earlier_messages(row))
    messages = [item for item in user_rows.whole_prompt(row, given) if isinstance(item, Message)]
    while messages and messages[-1].role == "assistant":
        row_fields["recorded_reply"] = messages.pop().text
    parts = messages[-1].parts if messages and messages[-1].role == "user" else []
    pictures = [part for part in parts if isinstance(part, Mapping) and part.get("type") in _IMAGE_PARTS]
    if not parts or not all(isinstance(part, str) or part in pictures for part in parts):
        raise BadRowError("its question is not text, or its conversation does not end in a text from the user")
    # A part may hold its image, or only mark the place of one from another field. Ollama lists them beside the text.
    held = [source for part in pictures if (source := part.get("image_url") or part.get("image") or part.get("url"))]
    if held := held or messages[-1].fields.get("images") or []:
        row_fields[_IN_MESSAGE] = held
    question = "\n".join(part if isinstance(part, str) else "<image>" for part in parts)
    if pictures and not (held or row.image_fields()):
        raise BadRowError("its question has a place for an image, and no field holds one")
    return Asked(question, "\n\n".join(user_rows.passages(row, messages[-1].text)), messages[:-1])


def read(context: Context, parse: Callable[[Row], T], column: Sequence[str] = QUESTIONS) -> Iterator[T]:
    """Return the rows of `--dataset-path`."""
    return context.read(context.dataset_path(), parse, column, recognise=True)


def _names(files: Files, patterns: Sequence[str]) -> list[str]:
    """Return the files that the patterns name. One without a format's suffix stands for every format."""
    whole: list[str] = []
    for pattern in patterns:
        has_suffix = pattern.endswith(tuple(f".{suffix}" for suffix in _FORMATS))
        whole += [pattern] if has_suffix else [f"{pattern}.{suffix}" for suffix in _FORMATS]
    return files.find(*whole)


def split(
    context: Context, files: Files, parse: Callable[[Row], T], *patterns: str, column: Sequence[str] = QUESTIONS
) -> Iterator[T]:
    """Return the rows of the files that the first matching pattern names, or else all of a user's folder."""
    try:
        names = _names(files, patterns)
    except EvalkitError as error:
        try:
            name = shown_path(context.dataset_path())
        except EvalkitError:
            raise error from None
        context.note(f"{name} has no file like {patterns[0]}, so all of its files are read.")
        return read(context, parse, column)
    return context.read([files.get(name) for name in names], parse, column, recognise=True)


def other_split(
    context: Context, files: Files, parse: Callable[[Row], T], *patterns: str, column: Sequence[str] = QUESTIONS
) -> Iterator[T]:
    """Yield rows as `split` does, but none if no file matches, or if the user gave one file for every split."""
    try:
        names = _names(files, patterns)
    except EvalkitError:
        return
    if names != files.find("*"):
        yield from split(context, files, parse, *patterns, column=column)


class FromRows(Task):
    """The base of the tasks whose answers and subsets are columns of a file."""

    answer_column: str | None = option(
        None, "The column with the right answer. Default: answer, or a name like it.", metavar="NAME"
    )
    subset_column: str | None = option(
        None, "The column that groups the rows. Default: subset, subject or category.", metavar="NAME"
    )
    image_column: tuple[str, ...] = option(
        (), "The columns with a question's images. Default: image, image_1, or a name like it.", metavar="NAME"
    )
    image_folder: str | None = option(
        None, "A folder that images may lie in, apart from the data's own.", metavar="DIR", roles=("resumable",)
    )

    def asked(self, row: Row) -> Asked:
        """Return what a row asks, with its images."""
        usual = row.image_fields()
        names = [key(row, name, (), "--image-column") for name in self.image_column]
        for name in usual if names else ():  # the user has chosen among them
            fields(row).get(name)
        names = names or [name for name in usual if not self.leaves_out(name)]
        asked = asked_in_words(row)
        images = row.images(names + [_IN_MESSAGE] * (_IN_MESSAGE in fields(row)), self.image_folder)
        if images and any("<image>" in message.text for message in asked.history):
            raise BadRowError(
                "an earlier message has <image>, and a column's images go only in the last; "
                "put that one among its message's parts, as an image_url"
            )
        return asked._replace(images=images)

    def leaves_out(self, column: str) -> bool:
        """Return whether a column is no part of the question, whatever it holds."""
        return column == key_of(self.answer_column)

    def answer_key(self, row: Row, usual: Sequence[str] = ANSWERS) -> str:
        if not self.answer_column and "answer_number" in fields(row):  # MGSM's `answer` is empty, or the working
            return "answer_number"
        return key(row, self.answer_column, usual, "--answer-column")

    def answer(self, row: Row, usual: Sequence[str] = ANSWERS) -> Any:
        if is_blank(value := fields(row)[name := self.answer_key(row, usual)]):
            raise BadRowError(f"its {name!r} is empty")
        if isinstance(value, str) and _SPREADSHEET_ERROR.fullmatch(value):
            raise BadRowError(f"its {name!r} is a spreadsheet's error, {value}")
        if isinstance(message := structured(value), dict) and message.get("role") == "assistant":  # as a log has it
            return message.get("tool_calls") or message.get("content") or ""
        return value

    def accepted_answers(self, row: Row, usual: Sequence[str] = ANSWERS) -> list[str]:
        """Return the row's one right answer, or its list of them."""
        given = self.answer(row, usual)
        if self.answer_key(row, usual).rpartition(".")[2] == "answers":  # in any other column, brackets are text
            given = structured(given)
        given = given.get("text") if isinstance(given, dict) else given  # as in SQuAD
        listed = given if isinstance(given, list) else [given]
        if not listed:
            raise BadRowError(
                "its list of answers is empty, as for SQuAD 2's unanswerable questions; these are not scored, "
                "so a score without them covers only the questions that have an answer"
            )
        listed = [each.get("text", each) if isinstance(each, dict) else each for each in listed]
        if not (accepted := list(dict.fromkeys(text_of(each) for each in listed if not is_blank(each)))):
            raise BadRowError("it has no answer")
        return accepted

    def subset(self, row: Row, but: str = "") -> str | None:
        if self.subset_column:
            return cell(row, key(row, self.subset_column, (), "--subset-column")) or row.subset
        return usual_subset(row, but)


def key(row: Row, named: str | None, usual: Sequence[str], flag: str) -> str:
    """Return the field that `flag` names, or else the first of the usual ones that the row has."""
    names = [key_of(named)] if named else usual
    if present := next((name for name in names if name in fields(row)), None):
        return present
    raise row.missing(names[0], flag)
