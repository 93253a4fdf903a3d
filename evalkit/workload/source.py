"""A dataset plugin as a supply of conversations, shared by all the steps of a command."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import count, islice
from random import Random

from ..config.workload import DatasetSettings, Lengths
from ..errors import EvalkitError
from ..plugin import Context, Dataset, Markers, Trace, TraceSize, Turn
from ..redact import Redactor
from . import shaping
from .inputs import Inputs, RunContext, prompt_text
from .marks import SHORT_PROMPT, CacheMarks, Twin
from .shaping import Turns
from .token_counter import text_of

_LONGEST_FROM_FILE = 131_072  # tokens; the default of --max-prompt-length
_SYNTHETIC_TURNS = 4
# Tokenizing all of a huge file would take hours, so only this much is checked before the run.
_SURVEY_CHARACTERS = 2_000_000
_GIVE_UP_AFTER = 2_000_000  # rows, with none that fits
# A conversation as the dataset gave it. If it has been sent before, it comes with a name for this lap through the data.
Drawn = tuple[Turns, object]


class Cycle(Iterator[Drawn]):
    """Yields a file's conversations in order and without end, filtered by the length of their first turn."""

    def __init__(
        self, load: Callable[[], Iterator[Turns]], settings: DatasetSettings, inputs: Inputs, lengths: Lengths
    ) -> None:
        self.ahead: deque[Drawn] = deque()
        self._load, self._settings, self._inputs = load, settings, inputs
        self.size: int | None = None  # the number of usable prompts, if the whole file was checked
        self._low, self._high = lengths.min_input or 0, lengths.max_input
        self._filtered = bool(self._low or self._high)
        self._unit = "tokens" if inputs.counter.tokenizer else "characters"
        if self._high is None and inputs.counter.tokenizer and not settings.prompt:
            self._high = max(_LONGEST_FROM_FILE, 2 * self._low)
        self._turns = load()
        self._lap = 0
        self._survey()

    def __next__(self) -> Drawn:
        if self.ahead:
            return self.ahead.popleft()
        while True:
            for turns in self._turns:
                if self._fits(self._length(turns[0])):
                    return turns, self._lap and (id(self), self._lap)
            self._turns, self._lap = self._load(), self._lap + 1

    def _length(self, turn: Turn) -> int:
        size = len(text_of(turn))
        if not self._filtered and 4 * size + 1000 < _LONGEST_FROM_FILE:
            return size  # it fits, whatever the tokenizer makes of it
        count = self._inputs.counter.count(turn)
        return size if count is None else count

    def _fits(self, length: int) -> bool:
        return self._low <= length and (self._high is None or length <= self._high)

    def _survey(self) -> None:
        if self._filtered and self._unit == "characters":
            self._inputs.note("No tokenizer was found, so prompt lengths are in characters. Give --tokenizer-path.")
        seen, characters, shortest, longest, extent = 0, 0, 2**63, 0, ""
        for turns in self._turns:
            length = self._length(turns[0])
            seen, shortest, longest = seen + 1, min(shortest, length), max(longest, length)
            characters += sum(len(text_of(turn)) + (10_100 if turn.media else 100) for turn in turns)
            if self._fits(length):
                self.ahead.append((turns, None))
            if (self.ahead and characters > _SURVEY_CHARACTERS) or seen == _GIVE_UP_AFTER:
                extent = "the first "
                break
        bounds = f"{self._low:,} to {self._high:,}" if self._high else f"{self._low:,} or more"
        if not self.ahead:
            if self._settings.input_tokens:
                fix = "--input-tokens filters a file; --cut-prompts shortens its prompts."
            else:
                fix = "Widen --min-prompt-length and --max-prompt-length."
            raise EvalkitError(
                f"No prompt has {bounds} {self._unit}: {extent}{seen:,} were found, of {shortest} to {longest}.\n{fix}"
            )
        self.size = None if extent else len(self.ahead)
        if dropped := seen - len(self.ahead):
            self._inputs.note(
                f"Dropped {dropped:,} of {extent}{seen:,} prompts, which do not have {bounds} {self._unit}."
            )


class FixedPrompt(Dataset):
    """The dataset of `--prompt`."""

    text: str

    def load(self, context: Context) -> Iterable[str]:
        return [self.text]


def dataset_of(settings: DatasetSettings, plugin: Dataset | None) -> Dataset:
    """Return the dataset plugin, or without one the dataset of `--prompt`."""
    return plugin or FixedPrompt(text=prompt_text(settings.prompt or "", settings.encoding))


class DatasetSource:
    """A command's dataset. With a file, each step continues where the previous one stopped."""

    def __init__(self, dataset: Dataset, settings: DatasetSettings, inputs: Inputs, redactor: Redactor) -> None:
        self.dataset, self.settings, self.inputs, self.redactor = dataset, settings, inputs, redactor
        self.speeds: Sequence[float | None] = dataset.speed if isinstance(dataset, Trace) else [None]
        # One short prompt is sent again as it is.
        self.is_greeting = isinstance(dataset, FixedPrompt) and len(dataset.text) <= SHORT_PROMPT
        self.markers = Markers(Random(f"{inputs.text_seed} markers"))
        self.cache_marks = CacheMarks(inputs.text_seed)
        self.was_sent_before = False  # by an earlier command, to the same server
        self.twin: Twin | None = None
        self._cycles: dict[tuple[int | None, int | None], Cycle] = {}

    @cached_property
    def times(self) -> Sequence[float] | None:
        """The arrival times, if the dataset is a trace that has them."""
        with self.inputs.blamed():
            return self.dataset.times(self._context(Lengths(), 0))

    @cached_property
    def size(self) -> TraceSize | None:
        with self.inputs.blamed():
            return self.dataset.size(self._context(Lengths(), 0)) if isinstance(self.dataset, Trace) else None

    @property
    def afresh(self) -> bool:
        """Whether each run loads the dataset again from the start."""
        return self.dataset.synthetic or self.times is not None

    def supply(self, lengths: Lengths, run_index: int, lap: int | None) -> Iterator[Drawn]:
        """Return endless conversations for one run. If `lap` is given, a trace starts again after that many."""
        return self._in_laps(lengths, run_index, lap) if lap or self.afresh else self.cycle(lengths)

    def cycle(self, lengths: Lengths) -> Cycle:
        """Return the cycle that all runs with these prompt lengths share."""
        if (key := (lengths.min_input, lengths.max_input)) not in self._cycles:
            self._cycles[key] = Cycle(partial(self._load, lengths, 0), self.settings, self.inputs, lengths)
        return self._cycles[key]

    def _in_laps(self, lengths: Lengths, run_index: int, size: int | None) -> Iterator[Drawn]:
        """Yield the dataset again and again. A synthetic one draws new text for each lap."""
        for lap in count():
            draw = f"{run_index} lap {lap}" if size or lap else run_index
            again = (run_index, lap) if (run_index or lap) and not self.dataset.synthetic else None
            yield from ((turns, again) for turns in islice(self._load(lengths, draw), size))

    def _context(self, lengths: Lengths, draw: int | str) -> RunContext:
        settings, turns = self.settings, (1, 1)
        if settings.multi_turn:
            most = settings.max_turns or settings.min_turns or _SYNTHETIC_TURNS
            turns = settings.min_turns or (1 if settings.max_turns else most), most
        return RunContext(self.inputs, lengths, draw, turns, settings.tool_seconds)

    def _load(self, lengths: Lengths, draw: int | str) -> Iterator[Turns]:
        given = kept = 0
        with self.inputs.blamed():
            for item in self.dataset.load(self._context(lengths, draw)):
                given += 1
                if turns := shaping.shaped(shaping.turns_of(item), self.settings, self.inputs.counter.tokenizer):
                    kept += 1
                    yield turns
                elif self.afresh:
                    raise EvalkitError(
                        "--min-turns and --drop-short-prompts cannot filter this dataset. Leave them out."
                    )
        if not kept:
            reason = " that --min-turns or --drop-short-prompts lets through" if given else ""
            raise EvalkitError(f"The dataset {self.inputs.name} gave no prompts{reason}.")
