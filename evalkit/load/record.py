"""What a worker saw of one request, before any metric is derived. Times are seconds into the run."""

from typing import Any, Literal

import msgspec

from ..plugin import Logprob

ErrorKind = Literal["connect", "timeout", "http", "server", "truncated", "protocol", "cancelled", "abandoned"]


class Failure(msgspec.Struct, array_like=True, gc=False):
    kind: ErrorKind
    message: str


class Choice(msgspec.Struct, array_like=True, gc=False):
    times: bytes  # of each output event, as float64, from the moment the request was written
    answer_at: float | None  # on the same scale, as is `finished_at`
    finished_at: float | None
    finish_reason: str | None
    text: str
    distinct_texts: int  # how many different pieces of text its events had
    reasoning: str
    tool_calls: list[dict[str, str]]
    token_ids: list[int]
    counts: dict[int, int]  # tokens so far, by output event, where ids or running usage tell
    pieces: list[str]  # all that each output event held: reasoning, text and fragments of calls
    calls_at: float | None
    cumulative: bool  # its events repeated the earlier text, which has been taken out
    call_ids: list[str] = []  # the server's own for each of `tool_calls`, or empty


class Record(msgspec.Struct, array_like=True, gc=False, tag=True):
    job: int
    warmup: bool
    due: float
    ended: float
    slot_wait: float = 0.0
    written: float | None = None
    connect_time: float = 0.0
    lag: float | None = None
    linger: float = 0.0  # from its end until its connection was done with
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


def is_json_object(text: str) -> bool:
    try:
        msgspec.json.decode(text, type=dict)
    except (ValueError, RecursionError):
        return False
    return True


def has_valid_arguments(call: dict[str, str]) -> bool:
    return is_json_object(call["arguments"])
