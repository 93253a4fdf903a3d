"""What a worker saw of one request, before any metric is derived. Times are seconds into the run."""

from typing import Any, Literal

import msgspec

from ..plugin import Logprob

TOGETHER = 0.00025  # seconds; quicker than any model's step, and enough for the packets of one write
ErrorKind = Literal["connect", "timeout", "http", "quota", "server", "truncated", "protocol", "cancelled", "abandoned"]


class Failure(msgspec.Struct, array_like=True, gc=False):
    """Why a request did not succeed."""

    kind: ErrorKind
    message: str


class Choice(msgspec.Struct, array_like=True, gc=False):
    """One of a reply's alternative outputs, of which most replies have one."""

    times: bytes  # of each output event, as float64, from the moment the request was written
    # When the answer began, after any reasoning; measured like `times`, as are the other `_at` fields.
    answer_at: float | None
    finished_at: float | None
    finish_reason: str | None
    text: str
    distinct_texts: int  # how many different pieces of text its events had
    reasoning: str
    tool_calls: list[dict[str, str]]
    token_ids: list[int]
    counts: dict[int, int]  # the running token count by output event, where token ids or running usage give it
    pieces: list[str]  # all that each output event held: reasoning, text and fragments of calls
    calls_at: float | None  # when the first tool call began
    cumulative: bool  # its events repeated the earlier text, which has been taken out
    call_ids: list[str] = []  # the server's id for each of `tool_calls`, or ""
    call_fields: list[dict[str, Any]] = []  # for each of `tool_calls`, what must go back with it
    message_fields: dict[str, Any] = {}  # the same for the whole message


class Record(msgspec.Struct, array_like=True, gc=False, tag=True):
    """One attempt at a request: its timings, its outcome and its reply."""

    job: int
    warmup: bool
    due: float
    ended: float
    slot_wait: float = 0.0
    written: float | None = None
    connect_time: float = 0.0
    lag: float | None = None  # the longest that any of its bytes waited to be read, if known
    linger: float = 0.0  # seconds from the reply's end until its connection was released
    failure: Failure | None = None
    http_status: int | None = None
    streamed: bool = False
    choices: list[Choice] = []
    usage: dict[str, int] = {}
    prompt_token_ids: list[int] = []
    response_id: str | None = None
    extra: dict[str, Any] = {}
    audio_seconds: float | None = None
    turn: int = 0
    attempt: int = 0
    resent: bool = False
    think_time: float | None = None  # before the next turn
    last: bool = True  # no other record of its job follows
    agent: int = 0  # its sub-agent's number, or 0
    completes: bool = False  # it is the last of a conversation that ran to its end
    logprobs: list[Logprob] = []
    prompt_logprobs: list[Logprob] = []
    model: str | None = None  # as the reply names it
    from_cache: bool = False  # a gateway's header says so
    retry_after: float | None = None  # the seconds that a refusal asks to wait
    queue_time: float | None = None  # this and the next are the server's own, and are lengths of time
    prefill_time: float | None = None


def is_json_object(text: str) -> bool:
    """Return whether a text is one valid JSON object, as a tool call's arguments must be."""
    try:
        msgspec.json.decode(text, type=dict)
    except (ValueError, RecursionError):
        return False
    return True
