"""Completes the row of a request that another tool timed, with the columns that follow from what its file tells."""

import hashlib
import struct
from collections.abc import Sequence

from ...errors import BadRowError
from ...redact import Redactor, without_keys
from ...store.rows import RequestRow

DURATIONS = (
    *("ttft", "latency", "time_to_answer", "tpot", "mean_itl", "max_itl", "queue_time", "prefill_time"),
    *("send_delay", "slot_wait", "connect_time", "client_lag", "linger", "think_time", "abandon_after"),
)
TIMES = ("due_time", "start_time", "end_time")
_COUNTS = (
    "prompt_tokens",
    "completion_tokens",
    "cached_tokens",
    "reasoning_tokens",
    "output_events",
    "turn",
    "http_status",
)
_TOO_LARGE = 1e9  # for a count or a duration; a Unix time is larger
_LIMITS = dict.fromkeys((*DURATIONS, *_COUNTS), _TOO_LARGE) | dict.fromkeys(TIMES, 4e9)
ROUNDING = 0.001  # seconds; logs keep whole milliseconds
_MOST_ERROR_CHARACTERS = 2000


def completed(row: RequestRow, gaps: Sequence[float] | None = None) -> RequestRow:
    """Check a row's facts, and fill in the columns that follow from them. `gaps` is None if the file has none."""
    for name, limit in _LIMITS.items():
        if (value := getattr(row, name)) is not None and not 0 <= value < limit:
            raise BadRowError(f"its {name!r} is {value:g}, which is {'negative' if value < 0 else 'out of range'}")
    streaming = sum(gaps or ())
    if gaps and not (0 <= min(gaps) <= streaming < _TOO_LARGE):
        raise BadRowError("one of its gaps is negative, or is no number")
    if row.latency is None and row.status == "ok":
        row.latency = _latency(row, None if gaps is None else streaming)
    if row.ttft is not None and row.latency is not None and row.ttft > row.latency + ROUNDING:
        raise BadRowError(
            f"its 'ttft', {row.ttft:g} s, is longer than its 'latency', {row.latency:g} s; both must count from the "
            "request's start, in the same unit, which for a table is that of --time-unit"
        )
    _add_place(row, (row.ttft or 0) + streaming if row.latency is None else row.latency)
    if row.status != "ok":
        row.latency = row.tpot = None
    if row.status == "failed" and (row.http_status or 0) >= 300:
        row.error_kind = row.error_kind or "http"
    if gaps is not None:
        row.inter_token_latencies = struct.pack(f"<{len(gaps)}f", *gaps)
    if row.buffered is None:  # evalkit's own rows have that column, and leave null what is not the server's pace
        _add_pace(row, gaps, streaming)
    if row.completion_tokens is not None:
        row.token_source = row.token_source or "imported"
    if row.prompt_tokens is not None:
        row.prompt_token_source = row.prompt_token_source or "imported"
    return row


def _latency(row: RequestRow, streaming: float | None) -> float:
    if row.start_time is not None and row.end_time is not None:
        if row.end_time < row.start_time:
            raise BadRowError("its 'end_time' is before its 'start_time'")
        return row.end_time - row.start_time
    if row.ttft is None or streaming is None:
        raise BadRowError("it has no 'latency', and no 'status' or 'error' that says it failed")
    return row.ttft + streaming


def _add_place(row: RequestRow, seconds: float) -> None:
    """Add when a request was due and when it ended, given that it lasted at least this long."""
    if row.start_time is None and row.end_time is not None and row.latency is not None:
        row.start_time = row.end_time - row.latency
    if row.start_time is None:
        return
    if row.end_time is None or row.end_time < row.start_time + seconds - ROUNDING:  # as when in whole seconds
        row.end_time = row.start_time + seconds
    if row.due_time is None:
        row.due_time = row.start_time - (row.send_delay or 0)
    elif row.send_delay is None:
        row.send_delay = max(0.0, row.start_time - row.due_time)


def _add_pace(row: RequestRow, gaps: Sequence[float] | None, streaming: float) -> None:
    if gaps:
        row.mean_itl, row.max_itl = streaming / len(gaps), max(gaps)
    if row.ttft is None:
        return
    if gaps is not None and row.output_events is None:
        row.output_events = len(gaps) + 1
    later_tokens = (row.completion_tokens or 0) - 1
    # A reply that came in one event shows no pace.
    if row.tpot is None and row.latency and row.latency > row.ttft and later_tokens > 0 and row.output_events != 1:
        row.tpot = (row.latency - row.ttft) / later_tokens


def error_text(message: str, redactor: Redactor) -> str:
    """Return an error as it is stored. The keys that were sent are not known, so they are also found by their shape."""
    return without_keys(redactor.error(message.strip()))[:_MOST_ERROR_CHARACTERS]


def conversation_number(name: object) -> int:
    """Return a number for a conversation that a file names with text. It is small enough to be exact as a float."""
    return int.from_bytes(hashlib.blake2b(str(name).encode(errors="replace"), digest_size=6).digest())
