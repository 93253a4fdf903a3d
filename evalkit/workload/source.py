"""Turns a dataset into an endless supply of prompts, each within the lengths asked and with its output cap."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

from ..errors import EvalkitError, explain
from ..files.text import read_text
from ..plugin import Context, Dataset, Turn
from ..settings import Lengths, Settings
from . import output_cap, shaping
from .context import RunContext, Shared
from .lengths import Ruler, text_of
from .shaping import Turns

SYNTHETIC_OUTPUT, FILE_OUTPUT = 64, 2048
_LONGEST_FROM_FILE = 131_072
# Tokenizing all of a huge file would take hours, so lengths are reported for this much of it.
_SURVEY_CHARACTERS = 2_000_000
_GIVE_UP_AFTER = 2_000_000  # rows, with none that fits

Drawn = tuple[Turns, bool]  # as the dataset gave them, and whether they have been sent before


class Prompt(NamedTuple):
    """One conversation, ready to be sent."""

    turns: Turns
    drawn: list[Drawn]  # several, for a batch

    @property
    def reused(self) -> bool:
        return any(reused for _, reused in self.drawn)


class FixedPrompt(Dataset):
    """`--prompt`."""

    text: str

    def load(self, context: Context) -> Iterable[str]:
        return [self.text]


def prompt_text(prompt: str, encoding: str | None, flag: str = "--prompt") -> str:
    if not prompt.startswith("@"):
        return prompt
    if not (text := read_text(Path(prompt[1:]).expanduser(), encoding).removesuffix("\n")).strip():
        raise EvalkitError(f"{flag} {prompt}: the file is empty.")
    return text


class Source:
    """One invocation's prompts. `note` must give each message only once."""

    kind = "dataset"

    def __init__(
        self,
        dataset: Dataset,
        settings: Settings,
        ruler: Ruler,
        seeds: tuple[int, int],
        note: Callable[[str], None],
        default_output: int | None = None,
    ) -> None:
        self.dataset, self.settings, self.ruler, self.note = dataset, settings, ruler, note
        self.shape_seed, self.text_seed = seeds
        self.default_output = default_output or (SYNTHETIC_OUTPUT if dataset.synthetic else FILE_OUTPUT)
        self.context_length: int | None = None  # the server's, if it lists one
        self.cap_lowered = False
        self.shared = Shared(settings.workload_name, settings, ruler, note)
        self.tools = shaping.read_tools(settings.tools, settings.encoding) if settings.tools else []
        self._cycles: dict[tuple[int | None, int | None], _Cycle] = {}
        self._first: dict[Lengths, Prompt] = {}

    @cached_property
    def times(self) -> Sequence[float] | None:
        """A trace's arrivals."""
        with self._blamed():
            return self.dataset.times(self._context(Lengths(), 0))

    @property
    def _afresh(self) -> bool:
        return self.dataset.synthetic or self.times is not None

    def first(self, lengths: Lengths) -> Prompt:
        """Finds bad input before any load is sent."""
        if lengths not in self._first:
            self._first[lengths] = next(self.prompts(lengths, 0))
            self.put_back(lengths, [self._first[lengths]])
            self._check_flags(lengths, self._first[lengths])
        return self._first[lengths]

    def _check_flags(self, lengths: Lengths, first: Prompt) -> None:
        settings, used, name = self.settings, self.shared.used, self.shared.name
        if (settings.dataset_path or settings.prompt_column) and "file" not in used:
            flag = "--dataset-path" if settings.dataset_path else "--prompt-column"
            raise EvalkitError(f"{name} reads no file. Leave out {flag}.")
        if self._afresh and (lengths.min_input or lengths.max_input) and "lengths" not in used:
            raise EvalkitError(f"--dataset {name} has its own lengths. Leave out the flags for the prompt's length.")
        if settings.multi_turn and not self.dataset.synthetic:
            known = [first.turns, *(() if self._afresh else (turns for turns, _ in self._cycle(lengths).ahead))]
            if all(len(turns) == 1 for turns in known) and settings.max_turns != 1:
                self.note("--multi-turn: the first prompts have one turn each. Give lists of messages with replies.")

    def outputs(self, lengths: Lengths) -> tuple[int, int]:
        return lengths.min_output or self.default_output, lengths.max_output or self.default_output

    def prompts(self, lengths: Lengths, run_index: int) -> Iterator[Prompt]:
        settings, (low, high), mix = self.settings, self.outputs(lengths), self.settings.model_weights
        caps, models = Random(f"{self.shape_seed} output"), Random(f"{self.shape_seed} model")
        supply = self._supply(lengths, run_index)

        def ready(turn: Turn, model: str | None) -> Turn:
            changes: dict[str, Any] = {
                "max_tokens": turn.max_tokens or (caps.randint(low, high) if low < high else low),
                "think_time": settings.think_time if turn.think_time is None else turn.think_time,
                "model": model or turn.model,
            }
            if self.tools and not turn.tools:  # servers write them into the prompt in ways of their own
                changes |= {"tools": self.tools, "tokens": None}
            if settings.tokenize_prompt:
                changes["prompt"] = self._as_ids(turn)
            return replace(turn, **changes)

        while drawn := list(islice(supply, settings.batch_size or 1)):
            turns = shaping.batched([turns for turns, _ in drawn]) if settings.batch_size else drawn[0][0]
            if len(turns) > 1 and not self.ruler.chat:
                raise EvalkitError("A conversation needs chat, not completions or token ids. End --url in /v1.")
            model = models.choices(list(mix), list(mix.values()))[0] if mix else None
            prepared = tuple(ready(turn, model) for turn in turns)
            if self.context_length and lengths.max_output is None and not any(turn.max_tokens for turn in turns):
                prepared = self._within_context(prepared, self.context_length)
            yield Prompt(prepared, drawn)

    def _within_context(self, turns: Turns, context: int) -> Turns:
        cap = output_cap.fitted(self.default_output, turns, self.ruler, context)
        if cap == self.default_output:
            return turns
        self.cap_lowered = True
        self.note(
            f"The server's context is {context:,} tokens, so the default output cap of {self.default_output:,} is "
            "lowered to what each prompt leaves."
        )
        return tuple(replace(turn, max_tokens=cap) for turn in turns)

    def _supply(self, lengths: Lengths, run_index: int) -> Iterator[Drawn]:
        return self._fresh(lengths, run_index) if self._afresh else self._cycle(lengths)

    def _as_ids(self, turn: Turn) -> list[int]:
        if self.ruler.tokenizer is None:
            raise EvalkitError("--tokenize-prompt needs a tokenizer. Give --tokenizer-path.")
        if turn.media or not (turn.messages or turn.token_ids):
            raise EvalkitError("--tokenize-prompt cannot send images, audio or batches. Leave it out.")
        return self.ruler.encode(turn)

    def put_back(self, lengths: Lengths, unsent: list[Prompt]) -> None:
        """Keep prompts that were built but not sent for the next run."""
        if not self._afresh:
            self._cycle(lengths).ahead.extendleft(reversed([item for prompt in unsent for item in prompt.drawn]))

    def _context(self, lengths: Lengths, run_index: int) -> RunContext:
        seeds = self.shape_seed, f"{self.text_seed} {run_index}"
        return RunContext(self.shared, lengths, self.outputs(lengths), seeds)

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except EvalkitError:
            raise
        except Exception as error:
            raise EvalkitError(f"The {self.kind} {self.shared.name} failed: {explain(error)}") from error

    def load(self, lengths: Lengths, run_index: int) -> Iterator[Turns]:
        given = kept = 0
        with self._blamed():
            for item in self.dataset.load(self._context(lengths, run_index)):
                given += 1
                if turns := shaping.shaped(shaping.turns_of(item), self.settings, self.ruler.tokenizer):
                    kept += 1
                    yield turns
                elif self._afresh:
                    raise EvalkitError(
                        "--min-turns and --drop-short-prompts cannot filter this dataset. Leave them out."
                    )
        if not kept:
            cure = " that --min-turns or --drop-short-prompts lets through" * bool(given)
            raise EvalkitError(f"The dataset {self.shared.name} gave no prompts{cure}.")

    def _fresh(self, lengths: Lengths, run_index: int) -> Iterator[Drawn]:
        again = run_index > 0 and not self.dataset.synthetic
        yield from ((turns, again) for turns in self.load(lengths, run_index))
        while True:
            yield from ((turns, True) for turns in self.load(lengths, run_index))

    def _cycle(self, lengths: Lengths) -> "_Cycle":
        key = (lengths.min_input, lengths.max_input)
        if key not in self._cycles:
            self._cycles[key] = _Cycle(self, lengths)
        return self._cycles[key]


class _Cycle:
    """The conversations whose first turn fits, in order, and again when they run out."""

    def __init__(self, source: Source, lengths: Lengths) -> None:
        self.ahead: deque[Drawn] = deque()
        self._source, self._lengths = source, lengths
        self._low, self._high = lengths.min_input or 0, lengths.max_input
        self._filtered = bool(self._low or self._high)
        self._unit = "tokens" if source.ruler.tokenizer else "characters"
        if self._high is None and source.ruler.tokenizer and not isinstance(source.dataset, FixedPrompt):
            self._high = max(_LONGEST_FROM_FILE, 2 * self._low)
        self._turns = source.load(lengths, 0)
        self._again = False
        self._survey()

    def __iter__(self) -> "_Cycle":
        return self

    def __next__(self) -> Drawn:
        if self.ahead:
            return self.ahead.popleft()
        while True:
            for turns in self._turns:
                if self._fits(self._length(turns[0])):
                    return turns, self._again
            self._turns, self._again = self._source.load(self._lengths, 0), True

    def _length(self, turn: Turn) -> int:
        size = len(text_of(turn))
        if not self._filtered and 4 * size + 1000 < _LONGEST_FROM_FILE:
            return size  # it fits, whatever the tokenizer makes of it
        count = self._source.ruler.count(turn)
        return size if count is None else count

    def _fits(self, length: int) -> bool:
        return self._low <= length and (self._high is None or length <= self._high)

    def _survey(self) -> None:
        if self._filtered and self._unit == "characters":
            self._source.note("No tokenizer was found, so prompt lengths are in characters. Give --tokenizer-path.")
        seen, characters, shortest, longest, extent = 0, 0, 2**63, 0, ""
        for turns in self._turns:
            length = self._length(turns[0])
            seen, shortest, longest = seen + 1, min(shortest, length), max(longest, length)
            characters += sum(len(text_of(turn)) + 100 + 10_000 * bool(turn.media) for turn in turns)
            if self._fits(length):
                self.ahead.append((turns, False))
            if (self.ahead and characters > _SURVEY_CHARACTERS) or seen == _GIVE_UP_AFTER:
                extent = "the first "
                break
        bounds = f"{self._low:,} to {self._high:,}" if self._high else f"{self._low:,} or more"
        settings = self._source.settings
        if not self.ahead:
            widen = "Widen --min-prompt-length and --max-prompt-length."
            raise EvalkitError(
                f"No prompt has {bounds} {self._unit}: {extent}{seen:,} were found, of {shortest} to {longest}.\n"
                + (
                    "--input-tokens filters a file; --cut-prompts shortens its prompts."
                    if settings.input_tokens
                    else widen
                )
            )
        if settings.dataset_path and not (extent or settings.number or settings.duration or settings.search):
            self._source.note(
                f"The data has {len(self.ahead):,} prompts. To send each once, give --number {len(self.ahead)}."
            )
        if dropped := seen - len(self.ahead):
            self._source.note(
                f"Dropped {dropped:,} of {extent}{seen:,} prompts, which are not of {bounds} {self._unit}."
            )
