"""Recorded conversations of agents, replayed with random text."""

import math
import os
import pickle
import tempfile
import weakref
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import count

from evalkit.plugin import Context, Conversation, TraceSize, Turn, option, seconds

from .agent_recordings import RecordedRequest, Recording, recording_of
from .length_traces import ScaledTrace
from .prefix_blocks import SentBlocks, block_sizes, scaled
from .timestamps import duration_text

_LONG_IDLE = 300  # seconds


class _Recordings:
    """All are checked first, and then wait in a temporary file, since together they may fill gigabytes."""

    def __init__(self, context: Context) -> None:
        self.longest, self.pauses, self._ends = 0, list[list[float]](), [0]
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        for recording in context.table(context.dataset_path(), recording_of, ["requests"]):
            self._ends.append(self._ends[-1] + self._file.write(pickle.dumps(recording)))
            self.longest = max(self.longest, *(request.input + request.output for request in recording.requests))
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
        """It holds only what differs from the agent's last prompt, since a long conversation repeats gigabytes."""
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
        """Scaled blocks differ in size by their place, so each is made at the greatest."""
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

    def __post_init__(self) -> None:
        self._read: list[_Recordings]
        object.__setattr__(self, "_read", [])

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
        return TraceSize(len(recordings), scaled(recordings.longest, self.length_scale))

    def load(self, context: Context) -> Iterator[Conversation]:
        recordings = self._recordings(context)
        if context.tokenizer is None:
            context.note(
                "No tokenizer was found, so each word counts as a token. For exact lengths, give --tokenizer-path."
            )
        for index in count():
            yield self._conversation(recordings[index % len(recordings)], context)

    def _recordings(self, context: Context) -> _Recordings:
        context.dataset_path()
        if not self._read:
            self._read.append(_Recordings(context))
        return self._read[0]

    def _pause(self, recorded: float) -> float:
        return recorded if self.max_idle is None else min(recorded, self.max_idle)

    def _conversation(self, recording: Recording, context: Context) -> Conversation:
        replay, turns = _Replay(context, recording.block_size * self.length_scale), []
        for request in recording.requests:
            turn = replay.turn(request, max(scaled(request.input, self.length_scale), context.template_tokens + 1))
            turns.append(
                replace(
                    turn,
                    max_tokens=scaled(request.output, self.length_scale),
                    think_time=self._pause(request.pause),
                    sub_agent=request.sub_agent,
                    id=f"{recording.id} {request.place}".strip(),
                    label="sub-agent" if request.sub_agent else "main agent",
                )
            )
        return Conversation(turns)
