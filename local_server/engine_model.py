"""A model of an inference engine: one loop of steps, in which every request delays every other.

It has no clock. Each step says how long it takes, so the caller may wait for that long or only add it up.
"""

import tomllib
from collections import defaultdict, deque
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta

from .generation import StartError
from .prefixes import BLOCK_SIZE, USUAL_CACHE_TOKENS, BlockKeys, SharedBlocks, SimulatedPrefixCache

_Milliseconds = Annotated[float, Meta(ge=0, le=10**8)]
_Count = Annotated[int, Meta(ge=1, le=10**12)]
_Fraction = Annotated[float, Meta(ge=0, le=1)]
_MAX_FILE_BYTES = 2**20


class Profile(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """An engine's costs and limits."""

    step_ms: Annotated[float, Meta(gt=0, le=10**8)]
    ms_per_sequence: _Milliseconds = 0.0
    ms_for_sequences: dict[_Count, _Milliseconds] = {}  # points of a curve; a CPU may run four faster than three
    ms_per_context_token: _Milliseconds = 0.0
    ms_per_prefill_token: _Milliseconds = 0.0
    ms_for_prefill_tokens: dict[_Count, _Milliseconds] = {}  # likewise; a GPU reads a step's first ones for little
    ms_per_prefill_pair: _Milliseconds = 0.0  # of a prompt token and one before it, which attention compares
    ms_per_prefill_pair_below: dict[_Count, _Milliseconds] = {}  # a prompt with few new tokens may get another kernel
    ms_per_prompt: _Milliseconds = 0.0
    delay_ms: _Milliseconds = 0.0  # before a request reaches the engine, so it holds up no other
    delay_ms_per_token: _Milliseconds = 0.0  # of its prompt
    prefill_chunk: _Count = 2048  # the tokens of one step, those of decoding included
    prefill_first: bool = False  # a step that reads prompts decodes nothing
    plans_ahead: bool = False  # a step is planned while the one before it runs, so a new request misses it
    max_sequences: _Count = 256
    kv_tokens: _Count | None = None  # None is no limit
    reserves_output: _Fraction = 0.0  # of the replies that are still to come, for which admission leaves room
    max_model_len: _Count | None = None
    prefix_cache: bool = False
    cache_block: _Count = BLOCK_SIZE  # only whole blocks of so many tokens are found in the prefix cache
    cached_template_tokens: Annotated[int, Meta(ge=0)] = 0  # open every prompt, and so are never read again
    tokens_per_chunk: _Count = 1  # of a stream, after its first token
    measured: dict[str, Any] | None = None  # how `evalkit profile` came by these; the engine does not read it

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
        except OSError as error:
            cure = "Check the path. `evalkit export NAME --output NAME.json` writes a stored profile to a file."
            raise StartError(f"Cannot read the profile {path}: {error.strerror}. {cure}") from None
        except (ValueError, RecursionError, YAMLError) as error:
            raise StartError(
                f"Cannot read the profile {path}: {error}. Give a JSON, TOML or YAML file in UTF-8, with step_ms and "
                f"any of {', '.join(cls.__struct_fields__[1:-1])}."
            ) from None

    @property
    def longest_request(self) -> int | None:
        """The most tokens that a prompt and its reply may have together."""
        return min(filter(None, [self.max_model_len, self.kv_tokens]), default=None)

    def step_seconds(self, sequences: int, context_tokens: int, prefill_tokens: int) -> float:
        """Return the length of a step that runs these sequences, holds this context and reads these prompt tokens."""
        ms = self.step_ms + self.ms_per_context_token * context_tokens
        ms += _on_a_curve(sequences, self.ms_for_sequences, self.ms_per_sequence)
        ms += _on_a_curve(prefill_tokens, self.ms_for_prefill_tokens, self.ms_per_prefill_token)
        return ms / 1e3

    def attention_seconds(self, tokens: int, after: int, new_tokens: int) -> float:
        """Return what attention adds for tokens that are read after so many, in a prompt with so many new ones."""
        ms = self.ms_per_prefill_pair
        if below := self.ms_per_prefill_pair_below:
            ms = below.get(min((size for size in below if new_tokens < size), default=0), ms)
        return ms * tokens * (after + tokens / 2) / 1e3

    def delay_seconds(self, prompt_tokens: int) -> float:
        """Return how long a request takes to reach the engine."""
        return (self.delay_ms + self.delay_ms_per_token * prompt_tokens) / 1e3

    def slower(self, factor: float) -> "Profile":
        """Return it with every time multiplied by a factor."""
        times = {
            name: {size: factor * each for size, each in ms.items()} if isinstance(ms, dict) else factor * ms
            for name, ms in msgspec.structs.asdict(self).items()
            if "ms" in name.split("_")
        }
        return msgspec.structs.replace(self, **times)


def _on_a_curve(count: int, points: dict[int, float], each_beyond: float) -> float:
    """Return the cost of so many things, on straight lines from nothing through these points."""
    before, ms_before = 0, 0.0
    for at, ms in sorted(points.items()) if points else ():
        if count <= at:
            return ms_before + (ms - ms_before) * (count - before) / (at - before)
        before, ms_before = at, ms
    return ms_before + each_beyond * (count - before)


@dataclass(eq=False)
class Sequence:
    """One reply, from its arrival to its last token."""

    prompt_tokens: int
    output_tokens: int
    keys: BlockKeys | None = None  # of its prompt and then its reply, for the prefix cache
    cached_tokens: int | None = field(default=None, init=False)  # of its prompt; None until it is admitted
    made: int = field(default=0, init=False)  # output tokens from before it was last admitted
    new_tokens: int = field(default=0, init=False)  # that no cache held when it was last admitted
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
    decodes: bool  # if not, only those that it started got a token


class Scheduler:
    """Admits, runs and preempts sequences as vLLM does. A step costs the same to compute for any size of batch."""

    def __init__(self, profile: Profile) -> None:
        self.profile = profile
        self.waiting: deque[Sequence] = deque()
        self.running: dict[Sequence, None] = {}  # in order of admission
        self.held_tokens = self.preemptions = self.steps = 0  # a shared token counts for each sequence that holds it
        self.cache = SimulatedPrefixCache((profile.kv_tokens or USUAL_CACHE_TOKENS) if profile.prefix_cache else 0)
        self._shared = SharedBlocks()
        self._prefilling: deque[Sequence] = deque()
        self._too_late: dict[Sequence, None] = {}  # for the next step, which was planned before they came
        self._final_tokens = 0  # of those that run, with their whole replies
        self._finishing: defaultdict[int, list[Sequence]] = defaultdict(list)  # by their last step

    @property
    def is_idle(self) -> bool:
        return not (self.running or self.waiting)

    @property
    def used_tokens(self) -> int:
        """The room that is taken in the KV cache."""
        return self.held_tokens - self._shared.saved_tokens

    def add(self, sequence: Sequence) -> None:
        """Queue a sequence. Its prompt and output together must fit in the KV cache."""
        if not self._fits(sequence.prompt_tokens + sequence.output_tokens):
            raise ValueError("The sequence is longer than the KV cache.")
        if self.profile.plans_ahead and self.running:
            self._too_late[sequence] = None
        self.waiting.append(sequence)

    def cancel(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self._release(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def step(self) -> Step:
        profile = self.profile
        decodes = not (profile.prefill_first and self._has_a_prompt_to_read())
        preempted = self._make_room() if decodes else []
        decoding = len(self.running) - len(self._prefilling) if decodes else 0
        self.steps -= not decodes  # they count tokens, so such a step shares the number of the one before
        self.held_tokens += decoding
        before = len(self.running)
        started, prefill_tokens, seconds = self._prefill(profile.prefill_chunk - decoding, may_admit=not preempted)
        admitted = list(islice(reversed(self.running), len(self.running) - before))
        batch = (len(self.running), self.held_tokens) if decodes else (len(started) + len(self._prefilling), 0)
        seconds += profile.step_seconds(*batch, prefill_tokens) + profile.ms_per_prompt * len(admitted) / 1e3
        self._too_late.clear()
        self.steps += 1
        finished = list(self._finishing.get(self.steps - 1, ()))
        for sequence in finished:
            self._release(sequence)
        self._finishing.pop(self.steps - 1, None)
        return Step(seconds, started, finished, preempted, admitted, decodes)

    def coast(self, seconds: float) -> list[float]:
        """Run the steps that fit in this time and only give each sequence a token. Return when each one ends.

        It does what `step` would, at a small part of the cost.
        """
        if self.steps in self._finishing or self._too_late or self._has_a_prompt_to_read():
            return []
        profile, batch, ends = self.profile, len(self.running), list[float]()
        most = min(self._finishing, default=self.steps) - self.steps
        if profile.kv_tokens and batch:
            most = min(most, (profile.kv_tokens - self.used_tokens) // batch)
        end, length = 0.0, profile.step_seconds(batch, self.held_tokens, 0)
        growth = profile.ms_per_context_token * batch / 1e3
        for _ in range(most):
            if (end := end + (length := length + growth)) >= seconds:
                break
            ends.append(end)
        self.steps, self.held_tokens = self.steps + len(ends), self.held_tokens + len(ends) * batch
        return ends

    def _has_a_prompt_to_read(self) -> bool:
        return bool(self._prefilling) or self._can_admit()

    def _fits(self, tokens: int) -> bool:
        return self.profile.kv_tokens is None or tokens <= self.profile.kv_tokens

    def _make_room(self) -> list[Sequence]:
        """Preempt the newest sequences until each of the others has room for one more token."""
        preempted = []
        while not self._fits(self.used_tokens + len(self.running) - len(self._prefilling)):
            preempted.append(newest := next(reversed(self.running)))
            self._release(newest)
            self.waiting.appendleft(newest)
        self.preemptions += len(preempted)
        return preempted

    def _prefill(self, budget: int, may_admit: bool) -> tuple[list[Sequence], int, float]:
        """Spend the budget on prompts. Return those that ended, the tokens read, and attention's seconds."""
        started, spent, seconds = [], 0, 0.0
        while spent < budget and (self._prefilling or (may_admit and self._admit())):
            sequence = self._prefilling[0]
            chunk = min(sequence.unread, budget - spent)
            after = sequence.prompt_tokens + sequence.made - sequence.unread
            seconds += self.profile.attention_seconds(chunk, after, sequence.new_tokens)
            sequence.unread -= chunk
            spent += chunk
            if not sequence.unread:
                started.append(self._prefilling.popleft())
                sequence.first_step = self.steps
                self._finishing[sequence.last_step].append(sequence)
                self._remember(sequence)
        return started, spent, seconds

    def _can_admit(self) -> bool:
        if not self.waiting or len(self.running) >= self.profile.max_sequences:
            return False
        if (sequence := self.waiting[0]) in self._too_late and self.running:
            return False
        to_come = self._final_tokens - self.held_tokens + sequence.output_tokens - sequence.made
        tokens = self.used_tokens + sequence.prompt_tokens + sequence.made + int(self.profile.reserves_output * to_come)
        return self._fits(tokens) or self._fits(tokens - self._shared.already_held(self._shareable(sequence)))

    def _shareable(self, sequence: Sequence) -> list[bytes]:
        keys = self.profile.prefix_cache and sequence.keys
        return keys.first((sequence.prompt_tokens - 1) // BLOCK_SIZE) if keys else []

    def _admit(self) -> bool:
        if not self._can_admit():
            return False
        sequence = self.waiting[0]
        tokens = sequence.prompt_tokens + sequence.made
        self._final_tokens += sequence.prompt_tokens + sequence.output_tokens
        cached = self.cache.cached_tokens(sequence.keys, tokens)
        cached -= cached % self.profile.cache_block
        if sequence.cached_tokens is None:
            sequence.cached_tokens = cached
        sequence.new_tokens = sequence.unread = max(1, tokens - max(cached, self.profile.cached_template_tokens))
        self.held_tokens += tokens
        if blocks := self._shareable(sequence):
            self._shared.hold(blocks)
        self.running[self.waiting.popleft()] = None
        self._prefilling.append(sequence)
        return True

    def _release(self, sequence: Sequence) -> None:
        del self.running[sequence]
        if blocks := self._shareable(sequence):
            self._shared.release(blocks)
        self._final_tokens -= sequence.prompt_tokens + sequence.output_tokens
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
