"""What a request asks, in no API's format."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Image:
    data: bytes
    media_type: str = "image/png"
    tokens: int | None = None  # an estimate, used only if the server reports no usage


@dataclass(frozen=True)
class Audio:
    data: bytes
    format: str = "wav"  # as a file's extension
    seconds: float | None = None


# A mapping is a part in the API's own format, and is sent as it is.
Part = str | Image | Audio | Mapping[str, Any]


@dataclass(frozen=True)
class Message:
    role: str
    content: str | Sequence[Part] | None
    fields: Mapping[str, Any] = field(default_factory=dict)  # such as `name` or `tool_calls`

    @property
    def parts(self) -> Sequence[Part]:
        return [self.content] if isinstance(self.content, str) else self.content or []

    @property
    def text(self) -> str:
        return "\n".join(part for part in self.parts if isinstance(part, str))


@dataclass(frozen=True)
class Batch:
    """Texts to embed, or to rank against `query`."""

    texts: Sequence[str]
    query: str | None = None


@dataclass(frozen=True)
class Turn:
    """What one request asks. `prompt` is plain text, messages, token ids or a batch."""

    prompt: str | Sequence[Message] | Sequence[int] | Batch
    max_tokens: int | None = None  # the output cap; left out, it is the run's
    tokens: int | None = None  # the length that the server should count, images aside
    shared_tokens: int = 0  # how many of them opened an earlier prompt too, so that a cache may hold them
    fields: Mapping[str, Any] = field(default_factory=dict)  # request fields that beat the flags
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    model: str | None = None  # left out, it is the run's
    tools: Sequence[Mapping[str, Any]] = ()
    allowed_token_ids: Sequence[int] = ()
    think_time: float | None = None  # seconds after the reply before it; left out, it is the run's
    id: str | None = None  # stored with the request
    label: str | None = None  # metrics are also given for each label

    @property
    def token_ids(self) -> list[int]:
        """The prompt, if it is token ids."""
        return [] if isinstance(self.prompt, str | Batch) else [i for i in self.prompt if isinstance(i, int)]

    @property
    def messages(self) -> list[Message]:
        """The prompt as messages: plain text is one message from the user."""
        if isinstance(self.prompt, str):
            return [Message("user", self.prompt)]
        return [] if isinstance(self.prompt, Batch) else [item for item in self.prompt if isinstance(item, Message)]

    @property
    def text(self) -> str | None:
        """The prompt, if it is no more than one text from the user."""
        if isinstance(self.prompt, str):
            return self.prompt
        messages = self.messages
        return messages[0].text if messages and messages == [Message("user", messages[0].text)] else None

    @property
    def media(self) -> list[Part]:
        """The parts that are not text."""
        if isinstance(self.prompt, str):
            return []
        return [part for message in self.messages for part in message.parts if not isinstance(part, str)]


@dataclass(frozen=True)
class Conversation:
    """Each turn holds only its new messages. evalkit puts the earlier ones, and the real replies, before them."""

    turns: Sequence[str | Turn]
