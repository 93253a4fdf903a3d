"""API plugins, which build requests and parse replies."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

from .base import Plugin
from .turn import Turn


@dataclass(frozen=True)
class Target:
    """Where requests go, as far as an API needs to know."""

    path: str  # of `--url`, without a final slash
    model: str
    key: str | None = field(default=None, repr=False)
    seed: int | None = None
    token_ids: bool = False  # prompts will be token ids
    force_length: bool = False  # every reply is to reach its cap, as on a server that evalkit started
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


class Logprob(NamedTuple):
    """One position. A token is named by its text; one that is part of a character has U+FFFD, or its bytes as \\xNN."""

    token: str
    logprob: float
    top: Sequence[tuple[str, float]] = ()  # the likeliest tokens there
    id: int | None = None


class Reply(Protocol):
    """Where a parser reports what an event holds. Report its output before its counts."""

    def text(self, text: str, choice: int = 0) -> None: ...

    def reasoning(self, text: str, choice: int = 0) -> None: ...

    def tool_call(self, index: int, name: str, arguments: str, choice: int = 0) -> None:
        """A fragment of a call; fragments with one index are joined."""

    def tool_call_id(self, index: int, call_id: str, choice: int = 0) -> None:
        """The server's id for that call, by which a conversation gives its result."""

    def token_ids(self, ids: Sequence[int], choice: int = 0, *, textless: bool = False) -> None:
        """The ids that are new in this event. They are output even without text, so `textless` changes nothing."""

    def prompt_token_ids(self, ids: Sequence[int]) -> None: ...

    def logprobs(self, positions: Sequence[Logprob]) -> None:
        """Those of the first choice that are new in this event."""

    def prompt_logprobs(self, positions: Sequence[Logprob]) -> None:
        """One for each token of a prompt that was scored. The first token's is a stand-in."""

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


class Deltas(NamedTuple):
    """What some consecutive events add to the first choice. A field has an entry for each event, or is empty."""

    texts: Sequence[str]  # "" where an event has none
    reasoning: Sequence[str] = ()
    token_ids: Sequence[Sequence[int]] = ()  # those that are new
    completion_tokens: Sequence[int] = ()  # the server's running count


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

    def deltas(self, events: Iterable[bytes], name: str) -> Deltas:
        """Optional, and more general than `texts`: the leading events that hold nothing but what `Deltas` has.

        They are all of the SSE type `name`. Those that this returns are not given to `event`.
        """
        return Deltas([] if name else self.texts(events))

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

    def version_pages(self, target: Target) -> Sequence[Request]:
        """Where a server may tell its version. They are tried in order."""
        return ()

    def server_version(self, body: bytes) -> str | None:
        """From the reply to one of `version_pages`."""
        return None

    def error_message(self, body: bytes) -> str:
        """The readable part of an HTTP error's body."""
        return body.decode(errors="replace")

    def server(self, launch: Launch) -> Server | None:
        """How to start a server that speaks this API."""
        return None
