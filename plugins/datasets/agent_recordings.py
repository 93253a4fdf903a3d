"""Reads a recorded conversation of an agent: its requests' lengths and block ids, its pauses and its sub-agents."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from evalkit.plugin import BadRowError

from .trace_columns import cell, token_count


class RecordedRequest(NamedTuple):
    place: str  # in the file, such as `requests[16].requests[2]`
    sub_agent: str | None
    pause: float  # after the last reply that it waits for
    input: int
    output: int
    block_ids: Sequence[Any]


class Recording(NamedTuple):
    id: str
    block_size: int
    requests: list[RecordedRequest]


def _seconds(entry: dict[str, Any], name: str, place: str) -> float | None:
    value = entry.get(name)
    if value is not None and not (type(value) in (int, float) and abs(value) < 1e10):
        raise BadRowError(f"{place}.{name} is not a number of seconds")
    return value


def _entries(owner: dict[str, Any], place: str) -> Iterator[tuple[str, dict[str, Any]]]:
    entries = owner.get("requests")
    if not (isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)):
        raise BadRowError(f"{place}requests is not a list of objects")
    return ((f"{place}requests[{index}]", entry) for index, entry in enumerate(entries))


def _is_sub_agent(entry: dict[str, Any]) -> bool:
    return entry.get("type") == "subagent" or "requests" in entry


def _span(sub_agent: dict[str, Any], place: str, forked: float) -> tuple[float, float]:
    """When it began, and how long it took. The format has `t` as its start, but public traces have its end there."""
    at, duration = _seconds(sub_agent, "t", place), (_seconds(sub_agent, "duration_ms", place) or 0.0) / 1e3
    if at is None:
        return forked, duration
    return min(at, at - duration, key=lambda start: abs(start - forked)), duration


class _Reader:
    def __init__(self, block_size: int) -> None:
        self.requests: list[RecordedRequest] = []
        self._block_size, self._names = block_size, set[str]()

    def agent(self, owner: dict[str, Any], place: str, name: str | None, first_pause: float) -> float:
        """Adds an agent's requests. Returns when its last reply ended, in its own time."""
        ended, began, forked = 0.0, False, None
        timed, last_at = True, 0.0  # whether the last request has its `api_time`, and when it was sent
        for own_place, entry in _entries(owner, place):
            at = _seconds(entry, "t", own_place)
            if _is_sub_agent(entry):
                forked = ended if forked is None else forked
                start, duration = _span(entry, own_place, forked)
                own_name = self._name(entry) if self.requests else None  # one that opens the file is its main agent
                length = self.agent(entry, f"{own_place}.", own_name, max(0.0, start - forked))
                ended, began = max(ended, start + max(length, duration)), True
                continue
            since = 0.0 if at is None else max(0.0, at - ended)
            thought = _seconds(entry, "think_time", own_place)
            # A recorded pause after sub-agents takes in their own time, which is waited for anyway.
            pause = since if thought is None or forked is not None else max(0.0, thought)
            if not timed and at is not None and at > last_at:  # after such a request, public traces add pauses up
                pause = min(pause, at - last_at)
            timed, last_at = entry.get("api_time") is not None, at or 0.0
            if self._add(entry, own_place, name, pause if began else first_pause):
                began, forked = True, None
            ended = (ended + pause if at is None else at) + (_seconds(entry, "api_time", own_place) or 0.0)
        return ended

    def _name(self, entry: dict[str, Any]) -> str:
        name = str(entry.get("agent_id") or "agent")
        if name in self._names:
            name = f"{name}-{len(self._names) + 1}"
        self._names.add(name)
        return name

    def _add(self, entry: dict[str, Any], place: str, name: str | None, pause: float) -> bool:
        try:
            given, made = token_count(cell(entry, "in"), "in"), token_count(cell(entry, "out"), "out")
        except BadRowError as error:
            raise BadRowError(f"in {place}, {error}") from None
        ids = entry.get("hash_ids") or []
        if not isinstance(ids, list):
            raise BadRowError(f"{place}.hash_ids is not a list")
        if given and len(ids) > math.ceil(given / self._block_size):
            raise BadRowError(f"{place} has {len(ids)} hash_ids for {given} tokens, so its block_size is too large")
        if given:
            self.requests.append(RecordedRequest(place, name, pause, given, made, ids))
        return given > 0


def recording_of(row: dict[str, Any]) -> Recording:
    cell(row, "requests")
    block_size = token_count(cell(row, "block_size"), "block_size")
    if not block_size:
        raise BadRowError("its 'block_size' is 0")
    reader = _Reader(block_size)
    reader.agent(row, "", None, 0.0)
    if not reader.requests:
        raise BadRowError("it has no request with any tokens")
    return Recording(str(row.get("id") or ""), block_size, reader.requests)
