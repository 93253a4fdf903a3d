"""What the routes and an engine exchange."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, Literal, Protocol

import msgspec
from msgspec import Meta

if TYPE_CHECKING:
    from .engine.grammars import Grammar
    from .engine.speech import Speech


class RequestError(ValueError):
    """A request that cannot be served, with the HTTP status that says so."""

    def __init__(self, message: str, status: int = 400, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code


class StartError(RuntimeError):
    """The model cannot be loaded as asked."""


def lacks(library: str | None, extra: str) -> str:
    """Return that a library is missing, with the extra that has it."""
    return (
        f'{library} is not installed. If evalkit came from a git URL, install "evalkit-perf[{extra}] @ git+URL" in the '
        f'same way. In a clone, run: pip install ".[{extra}]"'
    )


def first_line(error: Exception) -> str:
    """Return the start of an error's message, short enough for a log line."""
    return str(error).partition("\n")[0][:300] or type(error).__name__


TokenId = Annotated[int, Meta(ge=0)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]


class Sampling(msgspec.Struct, frozen=True, kw_only=True):
    """A request's settings for choosing tokens and for stopping."""

    max_tokens: Annotated[int, Meta(ge=1)] | None = None  # None is all that the context has room for
    min_tokens: Annotated[int, Meta(ge=0)] = 0
    n: Annotated[int, Meta(ge=1, le=128)] = 1
    temperature: Annotated[float, Meta(ge=0, le=100)] = 1.0
    top_p: Annotated[float, Meta(ge=0, le=1)] = 1.0
    top_k: Annotated[int, Meta(ge=-1)] = 0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    logit_bias: dict[TokenId, Annotated[float, Meta(ge=-100, le=100)]] = {}
    seed: int | None = None
    frequency_penalty: _Penalty = 0.0
    presence_penalty: _Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1.0
    stop: Annotated[list[Annotated[str, Meta(min_length=1, max_length=1000)]], Meta(max_length=64)] = []
    stop_token_ids: list[TokenId] = []
    ignore_eos: bool = False
    allowed_token_ids: Annotated[list[TokenId], Meta(min_length=1)] | None = None
    top_logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None  # None asks for no log probabilities
    prompt_logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None  # likewise, for the prompt's own tokens
    cache_salt: str = ""  # only requests with the same salt share a prefix

    @classmethod
    def of(cls, fields: dict[str, Any]) -> "Sampling":
        given = {name: value for name, value in fields.items() if value is not None}
        if isinstance(given.get("stop"), str):
            given["stop"] = [given["stop"]] if given["stop"] else []
        if isinstance(given.get("logit_bias"), dict):  # JSON's keys are text
            given["logit_bias"] = {
                int(token) if isinstance(token, str) and re.fullmatch("[0-9]{1,18}", token) else token: bias
                for token, bias in given["logit_bias"].items()
            }
        sampling: Sampling = checked(given, cls)
        return sampling

    def fitted(self, prompt: Sequence[int], vocabulary: int, context: int) -> "Sampling":
        """Return a copy with `max_tokens` set, after checking the request against the model's limits."""
        named = {
            "prompt": prompt,
            "allowed_token_ids": self.allowed_token_ids,
            "stop_token_ids": self.stop_token_ids,
            "logit_bias": list(self.logit_bias),
        }
        for name, ids in named.items():
            if ids and not 0 <= min(ids) <= max(ids) < vocabulary:
                raise RequestError(f"{name} has a token id outside the vocabulary of {vocabulary}.", param=name)
        if not prompt:
            raise RequestError("The prompt is empty.", param="prompt")
        if len(prompt) + (self.max_tokens or 1) > context:
            raise RequestError(
                f"The prompt's {len(prompt)} tokens and {self.max_tokens or 1} of output exceed the context of "
                f"{context}. Shorten them, or raise the server's --max-model-len.",
                code="context_length_exceeded",
            )
        cap = self.max_tokens or context - len(prompt)
        if self.min_tokens > cap:
            raise RequestError(f"min_tokens is above the cap of {cap}.", param="min_tokens")
        return msgspec.structs.replace(self, max_tokens=cap)


def checked(value: Any, kind: Any) -> Any:
    """Convert a part of a request to a type, or raise the RequestError that names the wrong field."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        place = str(error).rpartition("`$.")[2].rstrip("`") if "`$." in str(error) else None
        raise RequestError(str(error).replace("`$.", "`"), param=place) from None


class Function(msgspec.Struct):
    """A function that a reply may call, or with `arguments` an earlier call of it."""

    name: Annotated[str, Meta(min_length=1)]
    arguments: str | dict[str, Any] = "{}"
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _NamedSchema(msgspec.Struct):
    schema: dict[str, Any]


class _Format(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None
    schema: dict[str, Any] | None = None  # where llama.cpp takes it


class _WithFormat(msgspec.Struct):
    response_format: _Format | None = None


@dataclass(frozen=True)
class ReplyFormat:
    """What a reply must look like."""

    schema: dict[str, Any] | None = None  # of its answer; None is any text
    functions: Sequence[Function] = ()  # that it may call
    tool_choice: Literal["auto", "required", "named"] = "auto"
    parallel_calls: bool = True

    @classmethod
    def of(cls, fields: dict[str, Any]) -> "ReplyFormat":
        """Return the format that a request's `response_format` asks for."""
        given = checked(fields, _WithFormat).response_format or _Format("text")
        schema = given.json_schema.schema if given.json_schema else given.schema
        if given.type == "json_object" and schema is None:
            return cls({"type": "object"})
        if (given.type == "text") != (schema is None):
            example = '{"type": "json_schema", "json_schema": {"name": "answer", "schema": {...}}}'
            raise RequestError(f"To give a schema, write response_format as {example}.", param="response_format")
        return cls(schema)

    @property
    def is_free(self) -> bool:
        strict = any(function.strict for function in self.functions)
        return self.schema is None and self.tool_choice == "auto" and not strict


@dataclass
class Prompt:
    """A model's input: its token ids, and what goes with them."""

    ids: list[int]
    thinking: bool = False  # the template has opened a <think> block
    embeddings: Any = None  # in place of the ids', where images are among them
    inputs: dict[str, Any] = field(default_factory=dict)  # more arguments for `generate()`
    images: dict[int, bytes] = field(default_factory=dict)  # for each position that an image fills, its digest
    text: str | None = None  # as it was given, for `echo`
    grammar: "Grammar | None" = None  # at the start of the reply


@dataclass(frozen=True)
class Logprob:
    """A token's log probability, with the likeliest tokens at its position."""

    token_id: int
    logprob: float
    top: list[tuple[int, float]]
    characters: int = 0  # that the token added to the text
    rank: int = 1  # 1 is the likeliest token


@dataclass(frozen=True)
class Prefill:
    """What reading the prompt showed. It comes with a choice's first token."""

    cached_tokens: int
    logprobs: Sequence[Logprob] = ()  # of the tokens after the first, if `prompt_logprobs` asked for them


@dataclass
class Times:
    """When a choice passed each stage, on the monotonic clock. It comes with the choice's last token."""

    queued: float
    scheduled: float = 0.0  # first admitted to a step
    first_token: float = 0.0
    last_token: float = 0.0


class Output(msgspec.Struct):
    """One token of one choice. Its text may be empty, and come with a later token."""

    index: int
    token_id: int
    text: str
    logprob: Logprob | None = None
    finish_reason: str | None = None
    prefill: Prefill | None = None
    times: Times | None = None


@dataclass
class Result:
    """One choice, whole. The ids are those that the model read and wrote, never a re-encoding."""

    prompt_token_ids: list[int]
    token_ids: list[int] = field(default_factory=list)
    text: str = ""
    finish_reason: str | None = None
    logprobs: list[Logprob] = field(default_factory=list)
    prompt_logprobs: list[Logprob] = field(default_factory=list)  # the first token has none
    cached_tokens: int = field(default=0, compare=False)

    def add(self, output: Output) -> None:
        if output.prefill:
            self.cached_tokens, self.prompt_logprobs = output.prefill.cached_tokens, list(output.prefill.logprobs)
        self.token_ids.append(output.token_id)
        self.text += output.text
        self.finish_reason = output.finish_reason
        if output.logprob:
            self.logprobs.append(output.logprob)


@dataclass(frozen=True)
class Load:
    """How busy a backend is now."""

    running: int
    waiting: int
    cache_usage: float
    peak_gpu_memory: int | None = None
    preemptions: int = 0  # since the start


Deliver = Callable[[Output | RequestError], None]


class Backend(Protocol):
    """A model, real or simulated."""

    max_model_len: int
    vocabulary_size: int
    tool_format: str

    @property
    def speech(self) -> "Speech | None":
        """What makes prompts from audio, if the model transcribes."""

    def encode(self, text: str, special_tokens: bool = True) -> list[int]: ...

    def decode(self, ids: Sequence[int]) -> str: ...

    def chat_prompt(
        self, messages: list[dict[str, Any]], tools: list[Any], opening: str, variables: dict[str, Any]
    ) -> Prompt:
        """Return a chat's prompt. `opening` prefills the reply, and an image part holds its bytes under `data`."""

    def grammar(self, reply_format: ReplyFormat, thinking: bool) -> "Grammar | None":
        """Compile a format, which may take a second. With `thinking` the reply begins inside a <think> block."""

    def submit(self, prompt: Prompt, sampling: Sampling, deliver: Deliver) -> Callable[[], None]:
        """Start `sampling.n` choices, and return what cancels them. `deliver` may be called from any thread."""

    def reset_prefix_cache(self) -> None: ...

    def load(self) -> Load: ...
