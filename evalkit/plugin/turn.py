"""What a request asks, in no API's format."""

import json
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


@dataclass(frozen=True)
class ToolCall:
    """A part of an assistant's message."""

    id: str
    name: str
    arguments: str = "{}"  # as JSON


@dataclass(frozen=True)
class ToolResult:
    """A part of the message that follows the call."""

    call_id: str
    text: str


# A mapping is a part in the API's own format, and is sent as it is.
Part = str | Image | Audio | ToolCall | ToolResult | Mapping[str, Any]


def _arguments_as_text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments or {}, ensure_ascii=False)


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

    @property
    def tool_calls(self) -> list[ToolCall]:
        """Whether they are parts or fields. A call of an older log has no id."""
        calls = [part for part in self.parts if isinstance(part, ToolCall)]
        for call in filter(None, self.fields.get("tool_calls") or [self.fields.get("function_call")]):
            function = call.get("function", call)
            arguments = _arguments_as_text(function.get("arguments"))
            calls.append(ToolCall(str(call.get("id") or ""), str(function.get("name", "")), arguments))
        return calls

    @property
    def tool_results(self) -> list[ToolResult]:
        """Whether they are parts, or the whole of a tool's message."""
        results = [part for part in self.parts if isinstance(part, ToolResult)]
        if not results and self.role in ("tool", "function"):
            return [ToolResult(str(self.fields.get("tool_call_id") or ""), self.text)]
        return results


def _in_chat_form(message: Message) -> list[Message]:
    """Calls as a field, and each result as a message of its own, which is what chat templates read."""
    others = [part for part in message.parts if not isinstance(part, ToolCall | ToolResult)]
    if len(others) == len(message.parts):
        return [message]
    written = [Message("tool", result.text, {"tool_call_id": result.call_id}) for result in message.tool_results]
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in message.tool_calls
    ]
    if calls:
        written.append(Message(message.role, others or None, {**message.fields, "tool_calls": calls}))
    elif others:
        written.append(Message("user", others, message.fields))
    return written


@dataclass(frozen=True)
class ToolLoop:
    """What happens when a reply calls a tool, and the conversation has no result of its own for the call."""

    rounds: int  # the most in a row
    result: str
    delay: float = 0.0
    abandon_after: Sequence[float | None] = ()  # as `Turn.abandon_after`, for each round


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
    traffic_class: str | None = None  # likewise, and a class may have SLOs of its own
    abandon_after: float | None = None  # seconds after which its user leaves, and the conversation ends
    tool_loop: ToolLoop | None = None  # left out, it is the run's
    # A sub-agent has a history of its own. Those whose turns stand together run at once, and the others wait for them.
    sub_agent: str | None = None
    # Instead of the history and the real reply, so many characters of the same agent's last prompt come first.
    kept_characters: int | None = None
    top_logprobs: int | None = None  # ask for log probabilities, with this many alternatives
    score_prompt: bool = False  # ask for them of the prompt's own tokens, whose last message is left open
    draw: int = 0  # which of several replies to one prompt this asks for; it is added to the run's seed

    @property
    def token_ids(self) -> list[int]:
        """The prompt, if it is token ids."""
        return [] if isinstance(self.prompt, str | Batch) else [i for i in self.prompt if isinstance(i, int)]

    @property
    def messages(self) -> list[Message]:
        """The prompt as messages: plain text is one from the user, and tool parts are in chat's form."""
        if isinstance(self.prompt, str):
            return [Message("user", self.prompt)]
        if isinstance(self.prompt, Batch):
            return []
        return [message for item in self.prompt if isinstance(item, Message) for message in _in_chat_form(item)]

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
    """Each turn holds only its new messages. evalkit puts the earlier ones, and the real replies, before them.

    A turn that opens with an assistant's tool calls is a recorded round. Its results go to the calls of the real
    reply, if that has any.
    """

    turns: Sequence[str | Turn]
