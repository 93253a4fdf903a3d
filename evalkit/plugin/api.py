"""API plugins, which build requests and parse replies."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

from .options import Plugin
from .turn import Turn


@dataclass(frozen=True)
class Target:
    """The server that requests go to, with the run's settings that affect every request."""

    path: str  # the path of `--url`, without a trailing slash
    model: str
    key: str | None = field(default=None, repr=False)  # the API key
    seed: int | None = None  # the sampling seed to send, if any
    token_ids: bool = False  # whether prompts are sent as token ids
    force_length: bool = False  # whether to ask that every reply reach `max_tokens`, as `ignore_eos` does
    refused: Sequence[str] = ()  # the `Api.optional_fields` that the server rejected in the probe
    neutral_penalties: bool = False  # whether to turn off the repetition penalties that a server applies by default


@dataclass(frozen=True)
class Request:
    """An HTTP request. The fields from `choices` on say what the body asks for, so that the reply can be checked."""

    path: str
    body: bytes = b""
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    method: str = "POST"
    framing: Literal["sse", "ndjson", "whole"] = "sse"  # server-sent events, JSON Lines, or not streamed
    choices: int = 1  # how many completions it asks for, as OpenAI's `n` does
    max_tokens: int | None = None
    min_tokens: int | None = None
    allowed_token_ids: Sequence[int] = ()
    inputs: int | None = None  # how many texts it sends, if it generates nothing, as with embeddings
    results: int | None = None  # how many results the reply must have; the parser reports its count with `Reply.usage`


class Logprob(NamedTuple):
    """A token's log probability at one position.

    `token` is its text. A token that is only part of a character is written as U+FFFD, or as its bytes (\\xNN).
    """

    token: str
    logprob: float
    top: Sequence[tuple[str, float]] = ()  # the most likely tokens at this position, with their log probabilities
    id: int | None = None


class Reply(Protocol):
    """A parser calls these methods to report what an event contains. evalkit adds the event's arrival time.

    Report an event's output before its `usage`. A request succeeds only if every choice gets `finish`, or `end` is
    called. `choice` is the index of the completion, for a request that asks for several.
    """

    def text(self, text: str, choice: int = 0) -> None:
        """Report new output text."""

    def reasoning(self, text: str, choice: int = 0) -> None:
        """Report new reasoning text, where the server sends it apart from the answer."""

    def tool_call(self, index: int, name: str, arguments: str, choice: int = 0) -> None:
        """Report a fragment of a tool call. Fragments with the same `index` are joined into one call."""

    def tool_call_id(self, index: int, call_id: str, choice: int = 0) -> None:
        """Report the server's id for the call at `index`. The next turn's tool result refers to it."""

    def send_back(self, fields: Mapping[str, Any], call: int | None = None, choice: int = 0) -> None:
        """Report JSON values that the server needs again with the results of the reply's tool calls, such as thinking.

        In the next turn they are in the assistant's `Message.fields`; or, with the index of a `call`, in that call.
        """

    def token_ids(self, ids: Sequence[int], choice: int = 0) -> None:
        """Report new output token ids. They count as output even without text."""

    def prompt_token_ids(self, ids: Sequence[int]) -> None:
        """Report the prompt's token ids, as the server tokenized it."""

    def logprobs(self, positions: Sequence[Logprob]) -> None:
        """Report the log probabilities of the first choice's new tokens."""

    def prompt_logprobs(self, positions: Sequence[Logprob]) -> None:
        """Report one log probability for each prompt token. The first token has none, so give it a placeholder."""

    def usage(self, **counts: Any) -> None:
        """Report the server's running totals. A value of None is ignored.

        The keywords are `prompt`, `completion`, `cached`, `reasoning`, `image`, `video` and `audio`, in tokens;
        `drafted` and `accepted`, the tokens of speculative decoding; and `results`, the number of embeddings or scores.
        """

    def server_times(self, queue: float | None = None, prefill: float | None = None) -> None:
        """Report the server's own times for this request, in seconds. A value of None is ignored.

        `queue` runs from its arrival at the engine until it is first scheduled, and `prefill` from then to its first
        token. evalkit drops times that do not fit in what the request took.
        """

    def audio_seconds(self, seconds: float) -> None:
        """Report the duration of the input audio. It is used if the dataset did not give one."""

    def identify(self, response_id: str) -> None:
        """Report the server's id for this response."""

    def answered_by(self, model: str) -> None:
        """Report the model that the reply names."""

    def extra(self, **values: Any) -> None:
        """Store JSON values in the request's `extra` column."""

    def finish(self, reason: str, choice: int = 0) -> None:
        """Report the finish reason. Pass on the server's own, but use `length` for any output that hit a limit.

        One whose words tell of a failure, such as `network_error`, fails the request.
        """

    def end(self) -> None:
        """Report the end of the stream, such as OpenAI's `[DONE]`."""

    def fail(self, message: str) -> None:
        """Report an error from the server, which fails the request."""


class Deltas(NamedTuple):
    """The output that consecutive events add to the first choice.

    `texts` has one entry for each event. Each other field has one for each event too, or is empty.
    """

    texts: Sequence[str]  # "" for an event without text
    reasoning: Sequence[str] = ()
    token_ids: Sequence[Sequence[int]] = ()  # only the new ids
    completion_tokens: Sequence[int] = ()  # the server's running count


class Parser:
    """Parses one reply, and reports its contents to `self.reply`.

    Override `event` for streams, and `whole` for replies that are not streamed. An exception, such as ValueError for
    bad JSON, fails the request with the error kind `protocol`. Parsers run in the worker processes, so keep them fast.
    """

    def __init__(self, reply: Reply) -> None:
        self.reply = reply

    def event(self, data: bytes, name: str) -> None:
        """Parse one event of a stream. `name` is its SSE event type, or "" if it has none."""
        raise ValueError("the reply is a stream, which this API does not read")

    def deltas(self, events: Iterable[bytes], name: str) -> Deltas:
        """An optional fast path that parses a batch of SSE events, all of the type `name`, in one call.

        Return the output of each event, stopping at the first that has anything that `Deltas` cannot hold. The events
        that are returned here are not passed to `event`.
        """
        return Deltas([])

    def whole(self, body: bytes) -> None:
        """Parse a reply that was not streamed. It succeeds unless this raises or calls `Reply.fail`."""
        raise ValueError("the reply is not a stream")


@dataclass(frozen=True)
class Launch:
    """The settings for a server that evalkit starts. If `model` is None, serve a small demo model."""

    model: str | None
    port: int
    data_source: str | None = None
    trust_remote_code: bool = False


@dataclass(frozen=True)
class Server:
    """The command that starts a server on localhost. evalkit runs it, and stops the server afterwards."""

    command: Sequence[str]
    model: str
    health_path: str = "/health"
    memory_gauge: str | None = None  # the metric on its /metrics page that gives peak GPU memory, in bytes
    engine: str | None = None  # as `Api.engine` names it


@dataclass(frozen=True)
class ServerMetric:
    """evalkit's name for a server's Prometheus metric, and its kind.

    Series with the same `name` are summed, except that those of the kind `share`, which are ratios, are averaged.
    """

    name: str
    kind: Literal["gauge", "share", "counter"]
    by: str | None = None  # a Prometheus label whose values are reported separately
    once_set: str | None = None  # a Prometheus name; while that series is 0, this one means nothing and is left out


class Api(Plugin):
    """A wire format, chosen with `--api`. Implement `request` and `parser`; the other methods are optional."""

    known_metrics: ClassVar[Mapping[str, ServerMetric]] = {}  # by Prometheus name, for `--server-metrics`
    key_variable: ClassVar[str | None] = None  # the environment variable to read if there is no `--api-key`
    starts_server: ClassVar[bool] = False  # if true, evalkit always starts `server()`, and takes no `--url`

    def request(self, turn: Turn, target: Target) -> Request:
        """Build the HTTP request for a turn."""
        raise NotImplementedError

    def parser(self, reply: Reply) -> Parser:
        """Return a new parser for one reply."""
        raise NotImplementedError

    def is_chat(self, target: Target) -> bool:
        """Whether the server wraps plain text in the model's chat template."""
        return True

    def probe(self, turn: Turn, target: Target) -> Request:
        """Build the request that tests the server before a run.

        `turn` asks for one output token, or for a few if the server rejected that.
        """
        return self.request(turn, target)

    def optional_fields(self) -> Mapping[str, str | None]:
        """The body fields that `request` adds by default, and that some servers reject.

        Map each to an alternative name, or to None if it can be left out. Those that the server rejects in the probe
        are listed in `Target.refused`, for `request` to rename or leave out.
        """
        return {}

    def template_variables(self) -> Mapping[str, Any]:
        """The chat template variables that every request sets, so that evalkit counts tokens as the server does."""
        return {}

    def list_models(self, target: Target) -> Request | None:
        """Build the request that lists the server's models, so that users can leave out `--model`."""
        return None

    def model_names(self, body: bytes) -> list[str]:
        """Parse the model names from the reply to `list_models`."""
        return []

    def context_length(self, body: bytes, model: str) -> int | None:
        """Parse the model's context length, in tokens, from the reply to `list_models`. None if it is not there."""
        return None

    def version_pages(self, target: Target) -> Sequence[Request]:
        """Build the requests that may return the server's version. They are tried in order."""
        return ()

    def server_version(self, body: bytes) -> str | None:
        """Parse the version from the reply to one of `version_pages`. None if it is not there."""
        return None

    def engine(self, request: Request, body: bytes) -> str | None:
        """Name the inference engine, such as `vllm`, from the reply to `list_models` or to one of `version_pages`.

        Return None unless the reply proves it, since evalkit's advice names that engine's flags.
        """
        return None

    def error_message(self, body: bytes) -> str:
        """Extract the message from the body of an HTTP error."""
        return body.decode(errors="replace")

    def server(self, launch: Launch) -> Server | None:
        """Return the command that starts a server for this API, or None if evalkit cannot start one."""
        return None
