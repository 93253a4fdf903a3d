"""The contents of a request, independent of any API's format."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Image:
    """An image, as a part of a message. `data` is the file's bytes."""

    data: bytes
    media_type: str = "image/png"
    tokens: int | None = None  # an estimate, used only if the server reports no usage


@dataclass(frozen=True)
class Audio:
    """A sound, as a part of a message. `data` is the file's bytes."""

    data: bytes
    format: str = "wav"  # a file extension, without the dot
    seconds: float | None = None


@dataclass(frozen=True)
class ToolCall:
    """A tool call, as a part of an assistant's message."""

    id: str
    name: str
    arguments: str = "{}"  # as JSON
    fields: Mapping[str, Any] = field(default_factory=dict, hash=False)  # other keys of the call, such as a signature


@dataclass(frozen=True)
class ToolResult:
    """A tool's result, as a part of the message that follows the call."""

    call_id: str
    text: str


# A mapping is a part in the API's own format, and is sent as it is.
Part = str | Image | Audio | ToolCall | ToolResult | Mapping[str, Any]


@dataclass(frozen=True)
class Message:
    """A chat message. `content` is text, or parts such as text, images and tool calls."""

    role: str
    content: str | Sequence[Part] | None
    fields: Mapping[str, Any] = field(default_factory=dict)  # other keys of the message, such as `name` or `tool_calls`

    @property
    def parts(self) -> Sequence[Part]:
        """The content as a sequence of parts."""
        return [self.content] if isinstance(self.content, str) else self.content or []

    @property
    def text(self) -> str:
        """The parts that are text, each on a new line."""
        return "\n".join(part for part in self.parts if isinstance(part, str))

    @property
    def tool_calls(self) -> list[ToolCall]:
        """The message's tool calls, from its parts and its fields. A legacy `function_call` has an empty id."""
        calls = [part for part in self.parts if isinstance(part, ToolCall)]
        for call in filter(None, self.fields.get("tool_calls") or [self.fields.get("function_call")]):
            function = call.get("function", call)
            if not isinstance(arguments := function.get("arguments"), str):
                arguments = json.dumps(arguments or {}, ensure_ascii=False)
            calls.append(ToolCall(str(call.get("id") or ""), str(function.get("name", "")), arguments))
        return calls

    @property
    def tool_results(self) -> list[ToolResult]:
        """The message's `ToolResult` parts. A message with the role `tool` or `function` is itself one result."""
        results = [part for part in self.parts if isinstance(part, ToolResult)]
        if not results and self.role in ("tool", "function"):
            return [ToolResult(str(self.fields.get("tool_call_id") or ""), self.text)]
        return results


def _in_chat_form(message: Message) -> list[Message]:
    """Convert tool parts to OpenAI's chat format: calls go in `tool_calls`, and each result is a `tool` message."""
    others = [part for part in message.parts if not isinstance(part, ToolCall | ToolResult)]
    if len(others) == len(message.parts):
        return [message]
    written = [Message("tool", result.text, {"tool_call_id": result.call_id}) for result in message.tool_results]
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        | dict(call.fields)
        for call in message.tool_calls
    ]
    if calls:
        written.append(Message(message.role, others or None, {**message.fields, "tool_calls": calls}))
    elif others:
        written.append(Message("user", others, message.fields))
    return written


@dataclass(frozen=True)
class ToolLoop:
    """Simulates tools. When a reply calls a tool and no result was recorded for it, `result` is sent back."""

    rounds: int  # the maximum number of consecutive rounds of tool calls
    result: str
    delay: float = 0.0  # the seconds that the tool takes
    abandon_after: Sequence[float | None] = ()  # like `Turn.abandon_after`, with one value for each round


@dataclass(frozen=True)
class Batch:
    """Texts to embed, or to rank against `query`."""

    texts: Sequence[str]
    query: str | None = None


@dataclass(frozen=True)
class Turn:
    """One request. `prompt` is plain text, messages, token ids or a batch.

    Where `max_tokens`, `model`, `think_time` or `tool_loop` is None, the run's setting applies.
    """

    prompt: str | Sequence[Message] | Sequence[int] | Batch
    max_tokens: int | None = None  # the output cap
    tokens: int | None = None  # the expected prompt length in tokens, not counting images
    shared_tokens: int = 0  # the length of the prefix that it shares with an earlier prompt, which may be cached
    fields: Mapping[str, Any] = field(default_factory=dict)  # request body fields, which override the flags
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    model: str | None = None
    tools: Sequence[Mapping[str, Any]] = ()
    allowed_token_ids: Sequence[int] = ()
    think_time: float | None = None  # the seconds to wait after the previous reply before sending this turn
    id: str | None = None  # stored with the request
    label: str | None = None  # metrics are also reported for each label
    traffic_class: str | None = None  # metrics are also reported for each class, which may have its own SLOs
    abandon_after: float | None = None  # the client disconnects after this many seconds, which ends the conversation
    tool_loop: ToolLoop | None = None
    # The name of the sub-agent that sends this turn. Each sub-agent has its own history. Sub-agents whose turns are
    # consecutive run concurrently, and the main conversation waits for them all.
    sub_agent: str | None = None
    # If set, no history is sent. The prompt is this many characters from the start of the same agent's previous prompt,
    # followed by this turn's text.
    kept_characters: int | None = None
    top_logprobs: int | None = None  # ask for log probabilities, with this many alternatives
    score_prompt: bool = False  # ask for the log probabilities of the prompt's own tokens, without a generation prompt
    draw: int = 0  # the sample's index when one prompt is sent several times; it is added to the run's seed

    @property
    def token_ids(self) -> list[int]:
        """The prompt if it is token ids, or else an empty list."""
        return [] if isinstance(self.prompt, str | Batch) else [i for i in self.prompt if isinstance(i, int)]

    @property
    def messages(self) -> list[Message]:
        """The prompt as messages, with tool parts in OpenAI's chat format. Plain text becomes one user message."""
        if isinstance(self.prompt, str):
            return [Message("user", self.prompt)]
        if isinstance(self.prompt, Batch):
            return []
        return [message for item in self.prompt if isinstance(item, Message) for message in _in_chat_form(item)]

    @property
    def text(self) -> str | None:
        """The prompt's text if it is plain text or a single user message of text, or else None."""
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
    """A multi-turn conversation. Each turn holds only its new messages; evalkit adds the history and the replies.

    A turn that starts with an assistant's tool calls is a recorded tool round. If the real reply has tool calls too,
    they replace the recorded ones, and get the recorded results.
    """

    turns: Sequence[str | Turn]
