"""Dataset plugins, and what they and tasks may use to make or read prompts."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from random import Random
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

from ..errors import BadRowError
from .base import Plugin
from .options import option
from .turn import Conversation, Turn

T = TypeVar("T")


class Tokenizer(Protocol):
    def encode(self, text: str, *, special_tokens: bool = False) -> list[int]: ...

    def decode(self, ids: Sequence[int]) -> str: ...


class Files(Protocol):
    """A data set on a hub, or the user's copy of it."""

    def find(self, *patterns: str) -> list[str]:
        """The sorted names that match the first pattern to match any. A `*` crosses folders."""

    def get(self, name: str) -> Path:
        """The file, downloaded if need be."""


class Row(Protocol):
    """One row of a user's file."""

    @property
    def value(self) -> Any:
        """A line of text, a JSON value, or a table's row. A mapping takes keys in lower case, and dotted paths."""

    @property
    def stray(self) -> bool:
        """Whether this is a line of plain text in a file of JSON."""

    @property
    def in_table(self) -> bool:
        """Whether it comes from CSV, TSV, Parquet or a workbook."""

    @property
    def subset(self) -> str | None:
        """The name of its file or its sheet, where there are several or a folder was given."""

    def prompt(self) -> Any:
        """The field that `--prompt-column` names, or that plainly holds the prompt; else `value`."""

    def missing(self, name: str, flag: str | None = None) -> BadRowError:
        """The error for a field that the row lacks. It lists those that it has, and the flag that names another."""


class Context(Protocol):
    """What a dataset or a task may use."""

    name: str  # what `--dataset` or `--task` was given as, such as `hf:owner/name`
    tokenizer: Tokenizer | None
    chat: bool  # whether the server takes messages, and not only text
    template_tokens: int  # what the server adds to plain text, as far as that is known
    shape_random: Random  # the same on every run: draw lengths and sizes from it
    text_random: Random  # new on every run: draw content from it, so that no cache knows it

    def length_range(self) -> tuple[int, int]:
        """The least and greatest length that synthetic prompts are to have."""

    def output_range(self) -> tuple[int, int]:
        """The least and greatest output cap."""

    def turn_range(self) -> tuple[int, int]:
        """The fewest and most turns that synthetic conversations are to have."""

    def tool_delay(self) -> float:
        """The seconds that a tool takes."""

    def words(self, count: int, key: str | None = None) -> str:
        """Random text of `count` tokens. Within a run, texts with one `key` begin alike as far as they go."""

    def prompt_of_length(self, tokens: int, prefix: str = "") -> str:
        """Random text after `prefix`, which the server will count as `tokens` with its template."""

    def dataset_path(self) -> Path:
        """`--dataset-path`, which is then required."""

    def files(self, huggingface: str, modelscope: str | None = None) -> Files:
        """`--dataset-path`, or else the data set with these names on the hubs."""

    def read(
        self,
        path: Path | Sequence[Path],
        parse: Callable[[Row], T],
        column: str | Sequence[str] = "prompt",
        *,
        recognise: bool = False,
    ) -> Iterator[T]:
        """Check every row with `parse`, which may raise `BadRowError`; then yield its results.

        `path` is a file, a folder or several files. `column` is the usual name of the prompt's field, or several in
        order of preference. With `recognise`, layouts such as Alpaca's, ShareGPT's and SQuAD's are read as plain rows,
        and the user is told of fields that `parse` did not read.
        """

    def table(self, path: Path, parse: Callable[[dict[str, Any]], T], columns: Sequence[str]) -> Iterator[T]:
        """Like `read`, for rows that hold no prompt. It is several times quicker, and reads the file only once.

        `parse` gets each row by its names in lower case. The header is the line that has one of `columns`.
        A bad row is found only when it is reached, so read them all before yielding the first prompt.
        """

    def note(self, message: str) -> None:
        """Tell the user something."""


class Dataset(Plugin):
    # A synthetic dataset makes its own lengths and is loaded afresh for each run. Any other is
    # filtered by length, goes on where the last run stopped, and starts again when it runs out.
    synthetic: ClassVar[bool] = False
    # Whether its output caps are recorded lengths, which the server is asked to reach.
    holds_output_lengths: ClassVar[bool] = False

    def load(self, context: Context) -> Iterable[str | Turn | Conversation]:
        raise NotImplementedError

    def times(self, context: Context) -> Sequence[float] | None:
        """For a trace: when each item of `load` is due, in rising seconds. It is replayed once, unfiltered."""
        return None

    def class_slos(self) -> Mapping[str, Sequence[str]]:
        """The SLOs of each `traffic_class` that its turns name, as `--slo` takes them."""
        return {}


class TraceSize(NamedTuple):
    items: int
    longest: int  # the most tokens, in and out, of one request


class Trace(Dataset):
    """Recorded traffic. Give its times and pauses as they were: evalkit applies the speed."""

    speed: tuple[float, ...] = option(
        (1.0,),
        "Replay it this many times as fast. A list is a sweep.",
        metavar="X",
        minimum=1e-6,
        maximum=1e9,
        widened=True,
    )

    @classmethod
    def recognises(cls, fields: Collection[str]) -> bool:
        """Whether a file with these fields, and no prompt, is of this kind. It then needs no --dataset."""
        return False

    def size(self, context: Context) -> TraceSize | None:
        """If it is known, a run has that many items by default, and is warned of a context that is too short."""
        return None
