"""What the routes and an engine exchange."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Protocol

import msgspec
from msgspec import Meta


class RequestError(ValueError):
    """A request that cannot be served, with the HTTP status that says so."""

    def __init__(self, message: str, status: int = 400, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code


class StartError(RuntimeError):
    """The model cannot be loaded as asked."""


TokenId = Annotated[int, Meta(ge=0)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]


class Sampling(msgspec.Struct, frozen=True, kw_only=True):
    max_tokens: Annotated[int, Meta(ge=1)] | None = None  # None is all that the context has room for
    min_tokens: Annotated[int, Meta(ge=0)] = 0
    n: Annotated[int, Meta(ge=1, le=128)] = 1
    temperature: Annotated[float, Meta(ge=0, le=100)] = 1.0
    top_p: Annotated[float, Meta(ge=0, le=1)] = 1.0
    top_k: Annotated[int, Meta(ge=-1)] = 0
    seed: int | None = None
    frequency_penalty: _Penalty = 0.0
    presence_penalty: _Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1.0
    stop: Annotated[list[Annotated[str, Meta(min_length=1, max_length=1000)]], Meta(max_length=64)] = []
    stop_token_ids: list[TokenId] = []
    ignore_eos: bool = False
    allowed_token_ids: Annotated[list[TokenId], Meta(min_length=1)] | None = None
    top_logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None  # None asks for no log probabilities

    @classmethod
    def of(cls, fields: dict[str, Any]) -> "Sampling":
        given = {name: value for name, value in fields.items() if value is not None}
        if isinstance(given.get("stop"), str):
            given["stop"] = [given["stop"]] if given["stop"] else []
        sampling: Sampling = checked(given, cls)
        return sampling

    def fitted(self, prompt: Sequence[int], vocabulary: int, context: int) -> "Sampling":
        """Check against a model, and settle `max_tokens`."""
        named = {"prompt": prompt, "allowed_token_ids": self.allowed_token_ids, "stop_token_ids": self.stop_token_ids}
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
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        place = str(error).rpartition("`$.")[2].rstrip("`") if "`$." in str(error) else None
        raise RequestError(str(error).replace("`$.", "`"), param=place) from None


@dataclass
class Prompt:
    ids: list[int]
    thinking: bool = False  # the template has opened a <think> block
    embeddings: Any = None  # in place of the ids', where images are among them
    inputs: dict[str, Any] = field(default_factory=dict)  # more arguments for `generate()`


@dataclass(frozen=True)
class Logprob:
    token_id: int
    logprob: float
    top: list[tuple[int, float]]
    characters: int = 0  # that the token added to the text


@dataclass(frozen=True)
class Output:
    """One token of one choice. Its text may be empty, and come with a later token."""

    index: int
    token_id: int
    text: str
    logprob: Logprob | None = None
    finish_reason: str | None = None


@dataclass
class Result:
    """One choice, whole. The ids are those that the model read and wrote, never a re-encoding."""

    prompt_token_ids: list[int]
    token_ids: list[int] = field(default_factory=list)
    text: str = ""
    finish_reason: str | None = None
    logprobs: list[Logprob] = field(default_factory=list)

    def add(self, output: Output) -> None:
        self.token_ids.append(output.token_id)
        self.text += output.text
        self.finish_reason = output.finish_reason
        if output.logprob:
            self.logprobs.append(output.logprob)


@dataclass(frozen=True)
class Load:
    running: int
    waiting: int
    cache_usage: float
    peak_gpu_memory: int | None = None


Deliver = Callable[[Output | RequestError], None]


class Backend(Protocol):
    """A model, real or simulated."""

    max_model_len: int
    vocabulary_size: int
    tool_format: str
    transcribes: bool

    def encode(self, text: str, special_tokens: bool = True) -> list[int]: ...

    def decode(self, ids: Sequence[int]) -> str: ...

    def chat_prompt(
        self, messages: list[dict[str, Any]], tools: list[Any], opening: str, variables: dict[str, Any]
    ) -> Prompt:
        """`opening` is put in the assistant's mouth. An image part holds its bytes under `data`."""

    def submit(self, prompt: Prompt, sampling: Sampling, deliver: Deliver) -> Callable[[], None]:
        """Start `sampling.n` choices, and return what cancels them. `deliver` may be called from any thread."""

    def load(self) -> Load: ...
