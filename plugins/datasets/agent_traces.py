"""Reads recorded conversations of agents, with their pauses and sub-agents, and replays them with random text."""

import math
import os
import pickle
import tempfile
import weakref
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple

from evalkit.plugin import BadRowError, Context, Conversation, TraceSize, Turn, option, seconds

from .length_traces import ScaledTrace, Scales, SentBlocks, block_sizes
from .timestamps import duration_text
from .trace_log import cell, token_count

_LONG_IDLE = 300  # seconds of pauses in one conversation, beyond which a run may seem to hang


class RecordedRequest(NamedTuple):
    """One request of a recorded conversation, with its lengths in tokens."""

    place: str  # in the file, such as `requests[16].requests[2]`
    sub_agent: str | None
    pause: float  # after the last reply that it waits for
    input: int
    output: int
    block_ids: Sequence[Any]


class Recording(NamedTuple):
    """One recorded conversation, with its sub-agents' requests among the main agent's."""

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


def _span(sub_agent: dict[str, Any], place: str, forked: float) -> tuple[float, float]:
    """Return a sub-agent's start and duration. The format has `t` as its start, but public traces have its end."""
    at, duration = _seconds(sub_agent, "t", place), (_seconds(sub_agent, "duration_ms", place) or 0.0) / 1e3
    if at is None:
        return forked, duration
    return min(at, at - duration, key=lambda start: abs(start - forked)), duration


class _Reader:
    """Flattens a conversation in the layout of kv-cache-tester into its requests, each with its pause."""

    def __init__(self, block_size: int) -> None:
        self.requests: list[RecordedRequest] = []
        self._block_size, self._names = block_size, set[str]()

    def agent(self, owner: dict[str, Any], place: str, name: str | None, first_pause: float) -> float:
        """Add an agent's requests, and return when its last reply ended, in its own time."""
        ended, began, forked = 0.0, False, None
        timed, last_at = True, 0.0  # whether the last request has its `api_time`, and when it was sent
        for entry_place, entry in _entries(owner, place):
            at = _seconds(entry, "t", entry_place)
            if entry.get("type") == "subagent" or "requests" in entry:
                forked = ended if forked is None else forked
                start, duration = _span(entry, entry_place, forked)
                sub_agent = self._name(entry) if self.requests else None  # one that opens the file is its main agent
                length = self.agent(entry, f"{entry_place}.", sub_agent, max(0.0, start - forked))
                ended, began = max(ended, start + max(length, duration)), True
                continue
            since = 0.0 if at is None else max(0.0, at - ended)
            thought = _seconds(entry, "think_time", entry_place)
            # A recorded pause after sub-agents takes in their own time, which is waited for anyway.
            pause = since if thought is None or forked is not None else max(0.0, thought)
            if not timed and at is not None and at > last_at:  # after such a request, public traces add pauses up
                pause = min(pause, at - last_at)
            timed, last_at = entry.get("api_time") is not None, at or 0.0
            if self._add(entry, entry_place, name, pause if began else first_pause):
                began, forked = True, None
            ended = (ended + pause if at is None else at) + (_seconds(entry, "api_time", entry_place) or 0.0)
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
    """Read a row as a recorded conversation."""
    cell(row, "requests")
    block_size = token_count(cell(row, "block_size"), "block_size")
    if not block_size:
        raise BadRowError("its 'block_size' is 0")
    reader = _Reader(block_size)
    reader.agent(row, "", None, 0.0)
    if not reader.requests:
        raise BadRowError("it has no request with any tokens")
    return Recording(str(row.get("id") or ""), block_size, reader.requests)


class _Recordings:
    """A trace's checked recordings. They wait in a temporary file, since together they may fill gigabytes."""

    def __init__(self, scales: Scales, context: Context) -> None:
        self.longest, self.pauses, self._ends = 0, list[list[float]](), [0]
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        for recording in context.table(context.dataset_path(), recording_of, ["requests"]):
            self._ends.append(self._ends[-1] + self._file.write(pickle.dumps(recording)))
            for request in recording.requests:
                tokens = scales.prompt(request.input, context.template_tokens) + scales.reply(request.output)
                self.longest = max(self.longest, tokens)
            self.pauses.append([request.pause for request in recording.requests if request.sub_agent is None])
        self._file.flush()

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> Recording:
        start, end = self._ends[index : index + 2]
        recording: Recording = pickle.loads(os.pread(self._file.fileno(), end - start, start))
        return recording


class _Replay:
    """One replay's text. It is new to every cache, and within it equal ids give equal blocks."""

    def __init__(self, context: Context, block_size: float) -> None:
        self._context, self._block_size = context, block_size
        self._space = " " if " " in context.words(2) else ""  # a vocabulary of bytes has letters, not words
        self._blocks: dict[str, list[str]] = {}
        self._last: dict[str | None, list[str]] = {}  # the pieces of each agent's last prompt
        self._sent = SentBlocks()

    def turn(self, request: RecordedRequest, tokens: int) -> Turn:
        """Return a turn with only what differs from the agent's last prompt, since a long one repeats gigabytes."""
        template, space = self._context.template_tokens, self._space
        sizes = list(block_sizes(len(request.block_ids), self._block_size, template, tokens))
        pieces = [self._block(str(block), size) for block, size in zip(request.block_ids, sizes, strict=True) if size]
        if rest := tokens - template - sum(sizes):
            pieces.append(self._context.words(rest))
        last, self._last[request.sub_agent] = self._last.get(request.sub_agent), pieces
        shared = self._sent.shared(request.block_ids, sizes)
        turn = Turn(space.join(pieces), tokens=tokens, shared_tokens=shared and shared + template)
        if last is None:
            return turn
        same = next((at for at, (old, new) in enumerate(zip(last, pieces, strict=False)) if old != new), None)
        kept = len(space.join(pieces[: min(len(last), len(pieces)) if same is None else same]))
        return replace(turn, prompt=space.join(pieces)[kept:], kept_characters=kept)

    def _block(self, block: str, size: int) -> str:
        """Return a block's text. Scaled blocks differ in size by their place, so each is made at the greatest."""
        if block not in self._blocks:
            text = self._context.words(math.ceil(self._block_size))
            self._blocks[block] = text.split() if self._space else list(text)
        return self._space.join(self._blocks[block][:size])


class AgentTrace(ScaledTrace):
    """Conversations of agents in --dataset-path, a file or a folder: lengths, block ids, pauses and sub-agents."""

    defaults = {"multi_turn": True}
    holds_output_lengths = True

    max_idle: float | None = option(
        None, "Cut longer pauses to this, before --speed applies.", metavar="SECONDS", parse=seconds, minimum=0
    )

    @classmethod
    def recognises(cls, fields: Collection[str]) -> bool:
        return "requests" in fields and "block_size" in fields

    def size(self, context: Context) -> TraceSize:
        recordings = self._recordings(context)
        idle = max(sum(map(self._pause, pauses)) for pauses in recordings.pauses) / max(self.speed)
        if idle > _LONG_IDLE:
            context.note(
                f"A conversation pauses for {duration_text(idle)} in all. --max-idle and --speed shorten that."
            )
        return TraceSize(len(recordings), recordings.longest)

    def load(self, context: Context) -> Iterator[Conversation]:
        recordings = self._recordings(context)
        if context.tokenizer is None:
            context.note(
                "No tokenizer was found, so each word counts as a token. For exact lengths, give --tokenizer-path."
            )
        for index in count():
            yield self._conversation(recordings[index % len(recordings)], context)

    def _recordings(self, context: Context) -> _Recordings:
        return self.read_once(partial(_Recordings, self.scales), context)

    def _pause(self, recorded: float) -> float:
        return recorded if self.max_idle is None else min(recorded, self.max_idle)

    def _conversation(self, recording: Recording, context: Context) -> Conversation:
        replay, turns = _Replay(context, recording.block_size * self.scales.input), []
        for request in recording.requests:
            turn = replay.turn(request, self.scales.prompt(request.input, context.template_tokens))
            turns.append(
                replace(
                    turn,
                    max_tokens=self.scales.reply(request.output),
                    think_time=self._pause(request.pause),
                    sub_agent=request.sub_agent,
                    id=f"{recording.id} {request.place}".strip(),
                    label="sub-agent" if request.sub_agent else "main agent",
                )
            )
        return Conversation(turns)
