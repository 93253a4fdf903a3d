"""What follows a reply: the conversation's next turn, another attempt, or nothing."""

import pickle
import random
import time
from contextlib import suppress
from dataclasses import replace

from ..errors import EvalkitError, explain
from ..plugin import Api, Request, Target, Turn
from .conversation import Script
from .messages import Job
from .record import Record

_FIRST_WAIT, _LONGEST_BACKOFF = 0.5, 30.0
_LONGEST_RETRY_AFTER = 600.0  # a server that asks for more is left for a resumed run


def request_for(api: Api, turn: Turn, target: Target) -> Request:
    try:
        request = api.request(turn, replace(target, model=turn.model) if turn.model else target)
    except EvalkitError:
        raise
    except Exception as error:
        raise EvalkitError(f"The API plugin {type(api).__name__} failed: {explain(error)}") from error
    return replace(request, headers={**turn.headers, **request.headers}) if turn.headers else request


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

    __slots__ = ("_script", "_target", "attempt", "job", "request", "sent", "turn", "warmup")

    def __init__(self, job: Job, warmup: bool) -> None:
        self.job, self.request, self.warmup = job, job.request, warmup
        self.turn = self.attempt = 0
        self.sent: bytes | None = None  # for `Started.sent`
        self._script: Script | None = None
        if job.script and warmup == job.warmup:  # one that a ramp made a warm-up ends at its first reply
            self._script, self._target = pickle.loads(job.script)

    def advance(self, api: Api, record: Record, retries: int, retry_after: str | None) -> float | None:
        """Make `request` the next one, and return the seconds to wait before it. None if there is none."""
        if record.failure:
            self.attempt += 1
            return _retry_wait(record, retry_after) if self.attempt <= retries else None
        following = self._script and self._script.next_turn(record.choices[0] if record.choices else None)
        if not following:
            return None
        self.turn, self.attempt = self.turn + 1, 0
        self.request = request_for(api, following.whole, self._target)
        self.sent = pickle.dumps((following, replace(self.request, body=b"")))
        record.think_time = following.new.think_time or 0.0
        return record.think_time
