"""Dataset, task and scorer plugins, and the `Context` through which datasets and tasks generate or read prompts."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

from ..errors import BadRowError
from .options import Plugin, option
from .turn import Conversation, Message, Part, Turn

T = TypeVar("T")


class Tokenizer(Protocol):
    """The model's tokenizer."""

    def encode(self, text: str, *, special_tokens: bool = False) -> list[int]:
        """Return the text's token ids. `special_tokens` adds those that the model puts around a text, such as BOS."""

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of these token ids."""


class Files(Protocol):
    """The files of a dataset on a hub, or of the user's local copy."""

    def find(self, *patterns: str) -> list[str]:
        """Return the sorted file names that match a glob. The first pattern with any match is used.

        A `*` also matches `/`.
        """

    def get(self, name: str) -> Path:
        """Return the file's local path, downloading it if needed."""


class Row(Protocol):
    """One row of a user's file."""

    @property
    def value(self) -> Any:
        """A line of text, a JSON value, or a table's row.

        For an object or a table's row, look fields up by their lower-case names, or by dotted paths like `data.text`.
        """

    @property
    def stray(self) -> bool:
        """Whether this is a line of plain text in a file of JSON."""

    @property
    def in_table(self) -> bool:
        """Whether it comes from CSV, TSV, Parquet or a workbook."""

    @property
    def subset(self) -> str | None:
        """The name of the row's file or sheet, if there are several or a folder was given."""

    def prompt(self) -> Any:
        """Return the field that `--prompt-column` names, or else the one with a usual name such as `prompt`.

        A row without fields returns `value`. Raises `BadRowError` if the field is missing, empty or ambiguous.
        """

    def missing(self, name: str, flag: str | None = None) -> BadRowError:
        """Return the error to raise for a missing field. `flag` is the option that selects another field, if any."""


class Context(Protocol):
    """The run's settings, tokenizer and file readers, as passed to a dataset or a task."""

    name: str  # the value of `--dataset` or `--task`, such as `hf:owner/name`
    tokenizer: Tokenizer | None
    chat: bool  # whether the server takes chat messages, and not only plain text
    template_tokens: int  # the tokens that the chat template adds to a plain prompt, or 0 if unknown
    shape_random: Random  # for lengths and sizes: it gives the same values on every run
    text_random: Random  # for content: it gives new values on every run, which avoids prefix cache hits

    def length_range(self) -> tuple[int, int]:
        """The minimum and maximum length of a synthetic prompt, in tokens."""

    def output_range(self) -> tuple[int, int]:
        """The minimum and maximum of a request's `max_tokens`."""

    def turn_range(self) -> tuple[int, int]:
        """The minimum and maximum number of turns in a synthetic conversation."""

    def tool_delay(self) -> float:
        """The seconds that a simulated tool call takes."""

    def words(self, count: int, key: str | None = None) -> str:
        """Return random text of `count` tokens. Within a run, texts with the same `key` share a prefix.

        The shorter of two such texts is a prefix of the longer.
        """

    def prompt_of_length(self, tokens: int, prefix: str = "") -> str:
        """Return `prefix` followed by random text, `tokens` long in all, including the chat template."""

    def dataset_path(self) -> Path:
        """Return `--dataset-path`. Raises `EvalkitError` if the user did not give it."""

    def files(self, huggingface: str, modelscope: str | None = None) -> Files:
        """Return the files under `--dataset-path` if it is given, or else those of this dataset on a hub."""

    def read(
        self,
        path: Path | Sequence[Path],
        parse: Callable[[Row], T],
        column: str | Sequence[str] = "prompt",
        *,
        recognise: bool = False,
    ) -> Iterator[T]:
        """Read a user's data in any supported format, and yield `parse(row)` for each row.

        Every row is validated before the first is yielded. `parse` raises `BadRowError` for a bad one, which is an
        error in a user's file. A downloaded set's few bad rows are skipped, and counted in a note.

        `path` is a file, a folder or several files. `column` is the default name of the prompt's field, or several
        names in order of preference. With `recognise`, layouts such as Alpaca, ShareGPT and SQuAD are converted to
        plain rows, and the user is told about fields that `parse` did not read. For a task, a row is bad if such a
        field holds an image, a sound or a video.
        """

    def table(self, path: Path, parse: Callable[[dict[str, Any]], T], columns: Sequence[str]) -> Iterator[T]:
        """Like `read`, for rows without a prompt, such as a trace's. It reads the file once, and is much faster.

        `parse` gets each row as a dict with lower-case keys. The header is the line that has one of `columns`. Rows are
        not validated in advance, so read them all before yielding the first prompt.
        """

    def note(self, message: str) -> None:
        """Print a note for the user. A repeated message is shown once."""


class Dataset(Plugin):
    """A source of prompts, chosen with `--dataset`. Implement `load`."""

    # A synthetic dataset generates prompts of the requested lengths, and is loaded again for each run. Any other is
    # filtered by length, continues where the previous run stopped, and starts again when it runs out.
    synthetic: ClassVar[bool] = False
    # Whether each turn's `max_tokens` is a recorded output length, which the server is asked to generate in full.
    holds_output_lengths: ClassVar[bool] = False

    def load(self, context: Context) -> Iterable[str | Turn | Conversation]:
        """Yield the prompts."""
        raise NotImplementedError

    def times(self, context: Context) -> Sequence[float] | None:
        """For a trace, return the arrival time of each item of `load`, in seconds, in ascending order.

        A dataset with times is replayed on that schedule, and is not filtered by length.
        """
        return None

    def class_slos(self) -> Mapping[str, Sequence[str]]:
        """Return the SLOs for each `Turn.traffic_class`, in the syntax of `--slo`."""
        return {}


class TraceSize(NamedTuple):
    """How large a trace is."""

    items: int  # how many items `load` yields
    longest: int  # the most input plus output tokens in any one request


class Trace(Dataset):
    """A dataset of recorded traffic. Give its times and pauses as recorded; evalkit applies `--speed`."""

    speed: tuple[float, ...] = option(
        (1.0,),
        "Replay the trace this many times as fast. A list is a sweep.",
        metavar="X",
        minimum=1e-6,
        maximum=1e9,
    )

    @classmethod
    def recognises(cls, fields: Collection[str]) -> bool:
        """Whether a file with these columns and no prompt is this kind of trace, so that it needs no `--dataset`."""
        return False

    def size(self, context: Context) -> TraceSize | None:
        """Return the trace's size, if known.

        A run then sends that many items by default, and warns if the server's context length is too short.
        """
        return None


@dataclass(frozen=True)
class Answer:
    """A reply's first choice, without its reasoning."""

    text: str
    tool_calls: Sequence[Mapping[str, str]] = ()  # each has a `name`, and `arguments` as the server wrote them
    cut_off: bool = False  # whether the reply stopped at `max_tokens`


@dataclass(frozen=True)
class Score:
    """The score of one answer."""

    prediction: str | None  # the answer extracted from the reply, or None if it has none
    value: float  # 1 is correct, and is the maximum
    weight: float = 1.0  # its weight in the run's mean
    explanation: str | None = None  # why the answer is wrong, for `show --wrong`


# One score, or several by name, of which the first is the main one. Every sample must have the same names.
Scores = Score | Mapping[str, Score]


class Scorer(Plugin):
    """A way to score replies. A task's TOML or YAML file selects it by name, and sets its options."""

    metric: ClassVar[str] = "accuracy"  # what the mean score is called
    version: ClassVar[int] = 1  # stored with each score; raise it when scoring changes
    needs_reference: ClassVar[bool] = True  # whether a row without a reference answer is an error

    def prepare(self, references: list[str], fields: Mapping[str, Any]) -> Any:
        """Turn a row's reference answers and fields into the JSON value that `score` gets as `details`.

        It is called before any request is sent, and may raise `BadRowError`.
        """
        return references

    def score(self, answer: Answer, reference: str, details: Any) -> Scores:
        """Score an answer. `details` is what `prepare` returned for its row."""
        raise NotImplementedError


@dataclass(frozen=True)
class Sample:
    """One question of an eval, with its reference answer.

    Its id is a hash of `question`, `values`, `subset`, `media`, `tools` and `history`, followed by its `variant`.
    """

    question: str
    reference: str
    subset: str | None = None
    values: Mapping[str, str] = field(default_factory=dict)  # for the template's other placeholders
    labels: Sequence[str] = ()  # every possible answer, for `--constrain` and the placeholder {labels}
    details: Any = None  # JSON that `Task.score` needs in addition to the reference
    solution: str | None = None  # the reply to show when it is a few-shot example; the default is the reference
    media: Sequence[Part | Callable[[], Part]] = ()  # a function is called only when the sample is sent, to save memory
    tools: Sequence[Mapping[str, Any]] = ()
    history: Sequence[Message] = ()  # messages before the question, such as a system prompt
    # Samples that differ only in `variant` and `fields` are one question asked in several ways, each scored separately.
    variant: str | None = None
    fields: Mapping[str, Any] = field(default_factory=dict)  # request body fields, which override the flags
    tokens: int | None = None  # the expected prompt length in tokens, with the task's default template
    key: str | None = None  # if set, the id is a hash of this alone; use it when the text depends on the tokenizer
    instruction: str = ""  # a paragraph that follows the task's template, but not the user's `--prompt-template`


class Task(Plugin):
    """An eval, chosen with `--task`. Implement `load` and `score`."""

    template: ClassVar[str] = "{question}"  # for the last user message, unless `--prompt-template` is given
    version: ClassVar[int | str] = 1  # stored with each score; raise it when scoring changes
    needs_tools: ClassVar[bool] = False  # whether a sample without tools is an error, unless `--tools` is given
    needs_judge: ClassVar[bool] = False  # whether `--judge-url` is required
    has_own_score: ClassVar[bool] = True  # if false, `score` is never called, and only the judge scores
    # Whether it has its own data. When several tasks run, it then ignores `--dataset-path`, unless that is a folder
    # with an entry named after the task.
    has_data: ClassVar[bool] = False

    @property
    def metric(self) -> str:
        """The name of the mean score. For a name of the form `1 - X`, such as `1 - WER`, X is shown too."""
        return "accuracy"

    def load(self, context: Context) -> Iterable[Sample]:
        """Yield the samples."""
        raise NotImplementedError

    def examples(self, context: Context) -> Iterable[Sample]:
        """Yield the examples for `--few-shot`, in order. If there are none, other samples are used."""
        return ()

    def score(self, answer: Answer, reference: str, details: Any) -> Scores:
        """Score an answer against its sample's `reference` and `details`.

        It is also called with an empty answer for a failed request, to get the sample's weight.
        """
        raise NotImplementedError
