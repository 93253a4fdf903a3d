"""A model of an inference engine: one loop of steps, in which every request delays every other.

It has no clock. Each step says how long it takes, so the caller may wait for that long or only add it up.
"""

import tomllib
from collections import defaultdict, deque
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta

from .generation import StartError
from .prefixes import USUAL_CACHE_TOKENS, BlockKeys, SimulatedPrefixCache

_Milliseconds = Annotated[float, Meta(ge=0, le=10**8)]
_Count = Annotated[int, Meta(ge=1, le=10**12)]
_MAX_FILE_BYTES = 2**20


class Profile(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """An engine's costs and limits."""

    step_ms: Annotated[float, Meta(gt=0, le=10**8)]
    ms_per_sequence: _Milliseconds = 0.0
    ms_per_context_token: _Milliseconds = 0.0
    ms_per_prefill_token: _Milliseconds = 0.0
    prefill_chunk: _Count = 2048  # the tokens of one step, those of decoding included
    max_sequences: _Count = 256
    kv_tokens: _Count | None = None  # None is no limit
    prefix_cache: bool = False
    tokens_per_chunk: _Count = 1  # of a stream, after its first token

    @classmethod
    def read(cls, path: Path) -> "Profile":
        """Return the profile in a JSON, TOML or YAML file."""
        from ruamel.yaml import YAML
        from ruamel.yaml.error import YAMLError

        parsers = {".toml": tomllib.loads} | dict.fromkeys([".yaml", ".yml"], YAML(typ="safe", pure=True).load)
        try:
            with path.open("rb") as file:
                data = file.read(_MAX_FILE_BYTES + 1)
            if len(data) > _MAX_FILE_BYTES:
                raise ValueError("it is over the limit of 1 MiB")
            values = parsers.get(path.suffix.lower(), msgspec.json.decode)(data.decode("utf-8-sig"))
            return msgspec.convert(values, cls, strict=False)
        except (OSError, ValueError, RecursionError, YAMLError) as error:
            raise StartError(
                f"Cannot read the profile {path}: {error}. Give a JSON, TOML or YAML file in UTF-8, with step_ms and "
                f"any of {', '.join(cls.__struct_fields__[1:])}."
            ) from None

    def step_seconds(self, sequences: int, context_tokens: int, prefill_tokens: int) -> float:
        """Return the length of a step that runs these sequences, holds this context and reads these prompt tokens."""
        return (
            self.step_ms
            + self.ms_per_sequence * sequences
            + self.ms_per_context_token * context_tokens
            + self.ms_per_prefill_token * prefill_tokens
        ) / 1e3


@dataclass(eq=False)
class Sequence:
    """One reply, from its arrival to its last token."""

    prompt_tokens: int
    output_tokens: int
    keys: BlockKeys | None = None  # of its prompt and then its reply, for the prefix cache
    cached_tokens: int | None = field(default=None, init=False)  # of its prompt; None until it is admitted
    made: int = field(default=0, init=False)  # output tokens from before it was last admitted
    unread: int = field(default=0, init=False)  # tokens that are still to be prefilled
    first_step: int = field(default=0, init=False)  # the step that ended its latest prefill

    @property
    def last_step(self) -> int:
        return self.first_step + self.output_tokens - self.made - 1


class Step(NamedTuple):
    """What one step did. Each sequence gets a token from every step between its start and its finish or preemption."""

    seconds: float
    started: list[Sequence]  # their prefill ended, which gives a token too
    finished: list[Sequence]
    preempted: list[Sequence]  # before this step, so it gave them no token
    admitted: list[Sequence]


class Scheduler:
    """Admits, runs and preempts sequences as vLLM does. A step costs the same to compute for any size of batch."""

    def __init__(self, profile: Profile) -> None:
        self.profile = profile
        self.waiting: deque[Sequence] = deque()
        self.running: dict[Sequence, None] = {}  # in order of admission
        self.held_tokens = self.preemptions = self.steps = 0
        self.cache = SimulatedPrefixCache((profile.kv_tokens or USUAL_CACHE_TOKENS) if profile.prefix_cache else 0)
        self._prefilling: deque[Sequence] = deque()
        self._finishing: defaultdict[int, list[Sequence]] = defaultdict(list)  # by their last step

    @property
    def is_idle(self) -> bool:
        return not (self.running or self.waiting)

    def add(self, sequence: Sequence) -> None:
        """Queue a sequence. Its prompt and output together must fit in the KV cache."""
        if not self._fits(sequence.prompt_tokens + sequence.output_tokens):
            raise ValueError("The sequence is longer than the KV cache.")
        self.waiting.append(sequence)

    def cancel(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self._release(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def step(self) -> Step:
        preempted = self._make_room()
        decoding = len(self.running) - len(self._prefilling)
        self.held_tokens += decoding
        before = len(self.running)
        started, prefill_tokens = self._prefill(self.profile.prefill_chunk - decoding, may_admit=not preempted)
        admitted = list(islice(reversed(self.running), len(self.running) - before))
        seconds = self.profile.step_seconds(len(self.running), self.held_tokens, prefill_tokens)
        self.steps += 1
        finished = list(self._finishing.get(self.steps - 1, ()))
        for sequence in finished:
            self._release(sequence)
        self._finishing.pop(self.steps - 1, None)
        return Step(seconds, started, finished, preempted, admitted)

    def _fits(self, tokens: int) -> bool:
        return self.profile.kv_tokens is None or tokens <= self.profile.kv_tokens

    def _make_room(self) -> list[Sequence]:
        """Preempt the newest sequences until each of the others has room for one more token."""
        preempted = []
        while not self._fits(self.held_tokens + len(self.running) - len(self._prefilling)):
            preempted.append(newest := next(reversed(self.running)))
            self._release(newest)
            self.waiting.appendleft(newest)
        self.preemptions += len(preempted)
        return preempted

    def _prefill(self, budget: int, may_admit: bool) -> tuple[list[Sequence], int]:
        """Spend the budget on prompts. Return the sequences whose prompts ended, and the tokens that were read."""
        started, spent = [], 0
        while spent < budget and (self._prefilling or (may_admit and self._admit())):
            sequence = self._prefilling[0]
            chunk = min(sequence.unread, budget - spent)
            sequence.unread -= chunk
            spent += chunk
            if not sequence.unread:
                started.append(self._prefilling.popleft())
                sequence.first_step = self.steps
                self._finishing[sequence.last_step].append(sequence)
                self._remember(sequence)
        return started, spent

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) >= self.profile.max_sequences:
            return False
        sequence = self.waiting[0]
        tokens = sequence.prompt_tokens + sequence.made
        if not self._fits(self.held_tokens + tokens):
            return False
        cached = self.cache.cached_tokens(sequence.keys, tokens)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = cached
        sequence.unread = tokens - cached
        self.held_tokens += tokens
        self.running[self.waiting.popleft()] = None
        self._prefilling.append(sequence)
        return True

    def _release(self, sequence: Sequence) -> None:
        del self.running[sequence]
        if sequence.unread:
            self._prefilling.remove(sequence)
            self.held_tokens -= sequence.prompt_tokens + sequence.made
            return
        self._finishing[sequence.last_step].remove(sequence)
        sequence.made += self.steps - sequence.first_step
        self.held_tokens -= sequence.prompt_tokens + sequence.made - 1  # its last token was never read
        if sequence.made == sequence.output_tokens:  # a preempted one is computed again, as its room was needed
            self._remember(sequence)

    def _remember(self, sequence: Sequence) -> None:
        self.cache.add(sequence.keys, sequence.prompt_tokens + max(0, sequence.made - 1))
