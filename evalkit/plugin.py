"""The plugin interfaces and the types that they exchange. Plugins import nothing else from evalkit.

A plugin is a class whose annotated attributes are its options. It never touches a socket or a clock.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import Any, ClassVar, Literal, Protocol, TypeVar

from .errors import BadRowError, EvalkitError
from .options import Options, option
from .registry import register
from .sample import Answer, Sample, Score
from .turn import Audio, Batch, Conversation, Image, Message, Turn

__all__ = [
    "Answer",
    "Api",
    "Audio",
    "BadRowError",
    "Batch",
    "Context",
    "Conversation",
    "Dataset",
    "EvalkitError",
    "Files",
    "Image",
    "Launch",
    "Message",
    "Parser",
    "Reply",
    "Request",
    "Row",
    "Sample",
    "Score",
    "Server",
    "ServerMetric",
    "Target",
    "Task",
    "Tokenizer",
    "Tracker",
    "Turn",
    "option",
    "register",
]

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

    def note(self, message: str) -> None:
        """Tell the user something."""


class Plugin(Options):
    # Values for other options of the run, used where the user gives none. An API may also
    # name a `file_dataset`, which reads a `--dataset-path` that comes without `--dataset`.
    defaults: ClassVar[Mapping[str, Any]] = {}


class Dataset(Plugin):
    # A synthetic dataset makes its own lengths and is loaded afresh for each run. Any other is
    # filtered by length, goes on where the last run stopped, and starts again when it runs out.
    synthetic: ClassVar[bool] = False

    def load(self, context: Context) -> Iterable[str | Turn | Conversation]:
        raise NotImplementedError

    def times(self, context: Context) -> Sequence[float] | None:
        """For a trace: when each item of `load` is due, in rising seconds. It is replayed once, unfiltered."""
        return None


class Task(Plugin):
    """Samples, and how to score a reply to one."""

    template: ClassVar[str] = "{question}"  # of the last user message, unless `--prompt-template` is given
    version: ClassVar[int] = 1  # stored with each score; raise it when scoring changes
    needs_tools: ClassVar[bool] = False  # a sample without any is an error, unless `--tools` is given

    @property
    def metric(self) -> str:
        """What the mean score is called. One named `1 - X` is shown with X beside it."""
        return "accuracy"

    def load(self, context: Context) -> Iterable[Sample]:
        raise NotImplementedError

    def examples(self, context: Context) -> Iterable[Sample]:
        """For `--few-shot`, in order. If there are none, other samples serve."""
        return ()

    def score(self, answer: Answer, reference: str, details: Any) -> Score:
        raise NotImplementedError


@dataclass(frozen=True)
class Target:
    """Where requests go, as far as an API needs to know."""

    path: str  # of `--url`, without a final slash
    model: str
    key: str | None = field(default=None, repr=False)
    seed: int | None = None
    token_ids: bool = False  # prompts will be token ids
    force_length: bool = False  # evalkit started this server, and wants every reply to reach its cap
    refused: Sequence[str] = ()  # those of `Api.optional_fields` that the server does not take


@dataclass(frozen=True)
class Request:
    """The bytes to send, and what they ask for, so that the reply can be checked against it."""

    path: str
    body: bytes = b""
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    method: str = "POST"
    framing: Literal["sse", "ndjson", "whole"] = "sse"
    choices: int = 1
    max_tokens: int | None = None
    min_tokens: int | None = None
    allowed_token_ids: Sequence[int] = ()
    inputs: int | None = None  # how many texts, for a request that generates nothing, such as an embedding
    results: int | None = None  # how many its reply must hold; the parser reports them with `usage`


class Reply(Protocol):
    """Where a parser reports what an event holds. Report its output before its counts."""

    def text(self, text: str, choice: int = 0) -> None: ...

    def reasoning(self, text: str, choice: int = 0) -> None: ...

    def tool_call(self, index: int, name: str, arguments: str, choice: int = 0) -> None:
        """A fragment of a call; fragments with one index are joined."""

    def token_ids(self, ids: Sequence[int], choice: int = 0, *, textless: bool = False) -> None:
        """The ids that are new in this event. They are output even without text, so `textless` changes nothing."""

    def prompt_token_ids(self, ids: Sequence[int]) -> None: ...

    def usage(self, **counts: Any) -> None:
        """Totals so far: `prompt`, `completion`, `cached`, `reasoning`, `image`, `video`, `audio`, `results`."""

    def audio_seconds(self, seconds: float) -> None:
        """The length of the audio that was sent, used if the dataset did not know it."""

    def identify(self, response_id: str) -> None: ...

    def extra(self, **values: Any) -> None:
        """JSON values for the row's `extra` column."""

    def finish(self, reason: str, choice: int = 0) -> None:
        """`reason` is the server's word, but `length` for any output that was cut off."""

    def end(self) -> None:
        """The API's end marker."""

    def fail(self, message: str) -> None:
        """The server reported an error."""


class Parser:
    """Reads one reply. An exception, such as ValueError for bad JSON, fails that request as `protocol`."""

    def __init__(self, reply: Reply) -> None:
        self.reply = reply

    def event(self, data: bytes, name: str) -> None:
        """One event of a stream. `name` is its SSE type, or empty."""
        raise ValueError("the reply is a stream, which this API does not read")

    def texts(self, events: Iterable[bytes]) -> list[str]:
        """Optional, for speed: the text of the leading SSE events that hold only text of the first choice.

        Those are not given to `event`.
        """
        return []

    def whole(self, body: bytes) -> None:
        """A reply that was not streamed. It counts as ended unless this raises or calls `fail`."""
        raise ValueError("the reply is not a stream")


@dataclass(frozen=True)
class Launch:
    """What a started server is to serve. Without a model, it is the one for a demonstration."""

    model: str | None
    port: int
    data_source: str | None = None
    trust_remote_code: bool = False


@dataclass(frozen=True)
class Server:
    """A server for evalkit to start on loopback, and to stop afterwards."""

    command: Sequence[str]
    model: str
    health_path: str = "/health"
    memory_gauge: str | None = None  # the name of its peak GPU memory, in bytes, on its /metrics page


@dataclass(frozen=True)
class ServerMetric:
    """What a series on a Prometheus page means. Series of one name are added up, or averaged for a share."""

    name: str
    kind: Literal["gauge", "share", "counter"]
    by: str | None = None  # a label whose values are kept apart


class Api(Plugin):
    known_metrics: ClassVar[Mapping[str, ServerMetric]] = {}  # by Prometheus name, for `--server-metrics`
    key_variable: ClassVar[str | None] = None  # the environment's stand-in for `--api-key`
    starts_server: ClassVar[bool] = False  # always run `server()`, instead of taking a `--url`

    def request(self, turn: Turn, target: Target) -> Request:
        raise NotImplementedError

    def parser(self, reply: Reply) -> Parser:
        raise NotImplementedError

    def is_chat(self, target: Target) -> bool:
        """Whether the server wraps plain text in the model's chat template."""
        return True

    def probe(self, turn: Turn, target: Target) -> Request:
        """The request that checks the connection. `turn` asks for one token, or for a few if one was refused."""
        return self.request(turn, target)

    def optional_fields(self) -> Mapping[str, str | None]:
        """Fields that `request` adds unasked, each with its other name, or None if it can be left out.

        One that the server refuses in the probe is then in `Target.refused`.
        """
        return {}

    def template_variables(self) -> Mapping[str, Any]:
        """What every request passes to the model's chat template, beside its messages and tools."""
        return {}

    def list_models(self, target: Target) -> Request | None:
        return None

    def model_names(self, body: bytes) -> list[str]:
        """The names in the reply to `list_models`."""
        return []

    def context_length(self, body: bytes, model: str) -> int | None:
        """The most tokens in and out together, if the reply to `list_models` tells."""
        return None

    def error_message(self, body: bytes) -> str:
        """The readable part of an HTTP error's body."""
        return body.decode(errors="replace")

    def server(self, launch: Launch) -> Server | None:
        """How to start a server that speaks this API."""
        return None


class Tracker(Plugin):
    """Receives one invocation's redacted settings and numbers.

    All but `environment` runs in a process of its own, which is not given the secret options.
    """

    variable_prefixes: ClassVar[tuple[str, ...]] = ()  # of the environment's variables that it may see

    def environment(self) -> dict[str, str]:
        """More variables for that process, such as its key."""
        return {}

    def start(self, name: str, config: Mapping[str, Any], folder: Path) -> None:
        """Called before the load, which an exception prevents. Files belong under `folder`."""

    def live(self, values: Mapping[str, float]) -> None:
        """Called once a second at most during a run."""

    def summary(self, values: Mapping[str, float], load: str) -> None:
        """One run's figures, under the JSON's names. `load` is the key to plot them against."""

    def finish(self, table: Sequence[Sequence[Any]], figures: Mapping[str, Path]) -> str | None:
        """The percentiles, with their header first, and PNG files. May return where the results went."""
