"""What follows a reply: the conversation's next turn, another attempt, or nothing."""

import pickle
import random
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from ..errors import EvalkitError, explain
from ..plugin import Api, Message, Request, Target, Turn
from ..record import Record, has_valid_arguments
from .messages import Job

_FIRST_WAIT, _LONGEST_BACKOFF = 0.5, 30.0
_LONGEST_RETRY_AFTER = 600.0  # a server that asks for more is left for a resumed run
_NO_ANSWER, _TOOL_RESULT = "...", "Done."  # stand-ins in a conversation's history


def request_for(api: Api, turn: Turn, target: Target) -> Request:
    try:
        request = api.request(turn, replace(target, model=turn.model) if turn.model else target)
    except EvalkitError:
        raise
    except Exception as error:
        raise EvalkitError(f"The API plugin {type(api).__name__} failed: {explain(error)}") from error
    return replace(request, headers={**turn.headers, **request.headers}) if turn.headers else request


def continued(sent: Turn, record: Record, following: Turn) -> Turn:
    """`following`, after the conversation so far and the reply in `record`."""
    return replace(following, prompt=[*sent.messages, *_as_history(record), *following.messages], tokens=None)


def _as_history(record: Record) -> list[Message]:
    """Servers refuse an empty turn, and a call without its result."""
    first = record.choices[0] if record.choices else None
    text = first.text if first and first.text.strip() else None
    if not (first and first.tool_calls):
        return [Message("assistant", text or _NO_ANSWER)]
    calls = [
        {
            "id": f"c{record.turn:04}{number:04}",  # Mistral's template takes only nine letters or digits
            "type": "function",
            "function": {"name": call["name"], "arguments": call["arguments"] if has_valid_arguments(call) else "{}"},
        }
        for number, call in enumerate(first.tool_calls)
    ]
    results = [Message("tool", _TOOL_RESULT, {"tool_call_id": call["id"]}) for call in calls]
    return [Message("assistant", text, {"tool_calls": calls}), *results]


def script(turns: Sequence[Turn], target: Target) -> bytes | None:
    """For `Job.script`. It is pickled because parts are of any type, and goes only to our own workers."""
    return pickle.dumps((turns, target)) if len(turns) > 1 else None


def _retry_wait(record: Record, retry_after: str | None) -> float | None:
    from email.utils import parsedate_to_datetime

    assert record.failure
    status = record.http_status or 0
    if not (record.failure.kind in ("connect", "truncated", "server") or status == 429 or status >= 500):
        return None
    asked = None
    with suppress(ValueError, TypeError, OverflowError):
        text = (retry_after or "").strip()
        asked = float(text) if text[:1].isdigit() else parsedate_to_datetime(text).timestamp() - time.time()
    if asked is None:
        return min(_FIRST_WAIT * 2.0 ** min(record.attempt, 10), _LONGEST_BACKOFF) * random.uniform(1, 1.25)
    return max(0.0, asked) if asked <= _LONGEST_RETRY_AFTER else None


class Dialogue:
    """One job in a worker. It holds its slot from its first request to its last."""

    __slots__ = ("_sent", "_target", "_turns", "attempt", "job", "request", "turn", "warmup")

    def __init__(self, job: Job, warmup: bool) -> None:
        self.job, self.request, self.warmup = job, job.request, warmup
        self.turn = self.attempt = 0
        self._turns: Sequence[Turn] = ()
        if job.script and warmup == job.warmup:  # one that a ramp made a warm-up ends at its first reply
            self._turns, self._target = pickle.loads(job.script)
            self._sent = self._turns[0]

    def advance(self, api: Api, record: Record, retries: int, retry_after: str | None) -> float | None:
        """Make `request` the next one, and return the seconds to wait before it. None if there is none."""
        if record.failure:
            self.attempt += 1
            return _retry_wait(record, retry_after) if self.attempt <= retries else None
        self.turn, self.attempt = self.turn + 1, 0
        if self.turn >= len(self._turns):
            return None
        self._sent = continued(self._sent, record, self._turns[self.turn])
        self.request = request_for(api, self._sent, self._target)
        return self._sent.think_time or 0.0
