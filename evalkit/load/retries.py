"""Decides when a failed request is sent again, and when a refusal means that the account has nothing left."""

import random
import re
import time
from collections.abc import Callable
from contextlib import suppress

from .record import Record

USUAL_RETRIES = 3
_FIRST_WAIT, _LONGEST_BACKOFF = 0.5, 30.0
REFUSED_AS_SENT = (400, 413, 422)  # statuses that blame the request, as for its length, so a retry would not help
_RATE_LIMIT_WAITS = (1.0, 8.0, 60.0)  # most limits are counted by the minute, so the last outlasts a whole one
_LONGEST_RETRY_AFTER = 600.0  # seconds; a refusal that asks for a longer wait counts as a spent quota
_LONG_WAIT = 30.0  # seconds in which a limit's window may have passed
# "Quota" and "billing" alone say nothing, since Gemini and OpenAI use both for a minute's limit too.
_NO_CREDIT = re.compile(
    r"insufficient[ _](quota|balance|credit)|(credit|budget)\b.{0,30}(too low|used up|exhausted|exceeded)|arrearage"
    r"|(out of|no|any) credits|(spend\w*|usage|key|billing[ _]hard)[ _](limit|cap)",
    re.IGNORECASE,
)
_LONG_WINDOW = re.compile(r"per[ _]?(day|week|month)|daily|weekly|monthly", re.IGNORECASE)
# Alibaba's "allocated quota" is one of tokens a minute.
_SHORT_WINDOW = re.compile(r"per[ _]?(min|sec)|\b[RT]PM\b|allocated quota", re.IGNORECASE)
_RATE_LIMIT = re.compile(r"rate[ _]?limit|too many requests|quota", re.IGNORECASE)


def seconds_asked(retry_after: str) -> float | None:
    """Return the wait that a `Retry-After` header asks for. None if it cannot be read."""
    from email.utils import parsedate_to_datetime

    text = retry_after.strip()
    with suppress(ValueError, TypeError, OverflowError):
        return max(0.0, float(text) if text[:1].isdigit() else parsedate_to_datetime(text).timestamp() - time.time())
    return None


def is_quota_spent(status: int, complaint: str, retry_after: float | None) -> bool:
    """Return whether a refusal is of a kind that no short wait cures."""
    if retry_after is not None and status == 429:
        return retry_after > _LONGEST_RETRY_AFTER
    if status == 402:
        return True
    complaint = complaint[:2000]
    is_spent = _NO_CREDIT.search(complaint) or (status == 429 and _LONG_WINDOW.search(complaint))
    return status in (400, 403, 429) and bool(is_spent) and not _SHORT_WINDOW.search(complaint)


def is_rate_limit(status: int | None, complaint: str) -> bool:
    """Return whether a failure is a rate limit's. Some APIs report one inside a stream."""
    return status == 429 or (status == 200 and bool(_RATE_LIMIT.search(complaint[:2000])))


class Retries:
    """The retries that one request has left."""

    def __init__(self, most: int) -> None:
        self._most, self._used = most, 0
        self._last_wait, self._answered = 0.0, 0

    def wait(self, record: Record, answered: int = 0) -> float | None:
        """Return the seconds to wait before the next attempt, or None if there is none.

        `answered` counts the requests that have succeeded so far.
        """
        assert record.failure
        kind, status = record.failure.kind, record.http_status or 0
        if kind == "quota" or not (kind in ("connect", "truncated", "server") or status == 429 or status >= 500):
            return None
        is_limited = is_rate_limit(status, record.failure.message)
        # The limit's window did pass, and other requests took its room first. That does not use up a retry.
        lost_a_race = is_limited and self._last_wait >= _LONG_WAIT and answered > self._answered
        self._used += not lost_a_race
        if self._used > self._most or (record.retry_after or 0) > _LONGEST_RETRY_AFTER:
            return None
        if is_limited:
            backoff = _RATE_LIMIT_WAITS[min(self._used, len(_RATE_LIMIT_WAITS)) - 1] * random.uniform(1, 1.05)
        else:
            backoff = min(_FIRST_WAIT * 2.0 ** min(self._used - 1, 10), _LONGEST_BACKOFF) * random.uniform(1, 1.25)
        asked = record.retry_after
        if asked is not None and asked >= 1 and is_limited and self._used > 1:  # its last word on the wait was wrong
            asked = max(asked, backoff)
        self._last_wait, self._answered = backoff if asked is None else asked, answered
        return self._last_wait


def past_rate_limit(send: Callable[[], Record], on_wait: Callable[[], None] = lambda: None) -> Record:
    """Send a single request, and send it again for as long as a minute's rate limit could be refusing it."""
    retries = Retries(USUAL_RETRIES)
    while (failure := (record := send()).failure) and is_rate_limit(record.http_status, failure.message):
        if (wait := retries.wait(record)) is None:
            break
        on_wait()
        time.sleep(wait)
    return record
