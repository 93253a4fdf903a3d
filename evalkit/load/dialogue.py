"""What follows a reply: the conversation's next turn, its sub-agents, another attempt, or nothing."""

import pickle
import random
import time
from collections.abc import Mapping
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ..errors import EvalkitError, explain
from ..plugin import Api, Request, Target, Turn
from .conversation import Fork, NextTurn, Script
from .messages import Job
from .record import Choice, Record

_FIRST_WAIT, _LONGEST_BACKOFF = 0.5, 30.0
_LONGEST_RETRY_AFTER = 600.0  # a request with a longer Retry-After is not retried, and is left for --resume


class Overrides(NamedTuple):
    """How the requests of one traffic class differ from the run's."""

    api_options: Mapping[str, Any] | None
    headers: Mapping[str, str]
    force_length: bool


def request_for(api: Api, turn: Turn, target: Target, overrides: Overrides | None = None) -> Request:
    if overrides:
        own_api = api if overrides.api_options is None else api.build(overrides.api_options)
        request = request_for(own_api, turn, replace(target, force_length=overrides.force_length))
        return replace(request, headers={**request.headers, **overrides.headers})
    if turn.draw and target.seed is not None:  # with one seed, every repeat would get the same reply
        target = replace(target, seed=target.seed + turn.draw)
    try:
        request = api.request(turn, replace(target, model=turn.model) if turn.model else target)
    except EvalkitError:
        raise
    except Exception as error:
        raise EvalkitError(f"The API plugin {type(api).__name__} failed: {explain(error)}") from error
    return replace(request, headers={**turn.headers, **request.headers}) if turn.headers else request


def retry_wait(record: Record, retry_after: str | None) -> float | None:
    """The seconds to wait before retrying a failed request, or None if it should not be retried."""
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


@dataclass
class _Conversation:
    """State shared by a conversation and its sub-agents."""

    target: Target
    overrides: Overrides | None
    turns: int = 1  # how many have started, or are about to
    agents: int = 1
    broken: bool = False  # a request has failed, so parents do not continue


class Dialogue:
    """One job in a worker, or one of its sub-agents. The job holds its slot from its first request to its last."""

    def __init__(self, job: Job, warmup: bool) -> None:
        self.job, self.request, self.warmup, self.abandon_after = job, job.request, warmup, job.abandon_after
        self.turn = self.attempt = self.agent = 0
        self.sent: bytes | None = None  # for `Started.sent`
        self._script: Script | None = None
        self._parent: Dialogue | None = None
        self._running_children = 0
        if job.script and warmup == job.warmup:  # a job that the ramp-up turned into a warm-up ends at its first reply
            self._script, target, overrides = pickle.loads(job.script)
            self._conversation = _Conversation(target, overrides)

    def advance(
        self, api: Api, record: Record, retries: int, retry_after: str | None
    ) -> list[tuple["Dialogue", float]]:
        """Return the dialogues that send next, each with its delay in seconds. It also sets `record.last`."""
        if record.failure:
            self.attempt += 1
            if self.attempt <= retries and (wait := retry_wait(record, retry_after)) is not None:
                record.last = False
                return [(self, wait)]
        if self._script is None:
            record.completes = not (record.failure or self.job.script)
            return []
        self._conversation.broken |= record.failure is not None
        following = [] if record.failure else self._next_requests(api, record.choices[0] if record.choices else None)
        if not following and self._parent:
            self._parent._running_children -= 1
            if self._parent._running_children:
                record.last = False
                return []
            following = [] if self._conversation.broken else self._parent._next_requests(api, None)
        record.last = not following
        record.completes = record.last and not self._conversation.broken
        record.think_time = min((wait for _, wait in following), default=None)
        return following

    def _next_requests(self, api: Api, reply: Choice | None) -> list[tuple["Dialogue", float]]:
        assert self._script
        following = self._script.next_turn(reply)
        if not isinstance(following, Fork):
            return [self._prepare(api, following)] if following else []
        self._running_children = len(following.sub_agents)
        openings = [(self._child(script), script.planned[0]) for script in following.sub_agents]
        return [child._prepare(api, NextTurn(opening, opening)) for child, opening in openings]

    def _child(self, script: Script) -> "Dialogue":
        child = copy(self)
        child._script, child._parent, child.agent = script, self, self._conversation.agents
        self._conversation.agents += 1
        return child

    def _prepare(self, api: Api, following: NextTurn) -> tuple["Dialogue", float]:
        conversation = self._conversation
        self.turn, self.attempt, self.abandon_after = conversation.turns, 0, following.new.abandon_after
        conversation.turns += 1
        self.request = request_for(api, following.whole, conversation.target, conversation.overrides)
        self.sent = pickle.dumps((following, replace(self.request, body=b"")))
        return self, following.new.think_time or 0.0
