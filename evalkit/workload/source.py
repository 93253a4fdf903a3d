"""Turns a dataset into an endless supply of turns, each within the lengths asked and with its output cap."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import NamedTuple, TypeVar

from ..errors import EvalkitError
from ..plugin import Context, Dataset, HubFile, Row, Tokenizer, Turn
from ..settings import Lengths, Settings
from . import hubs
from .files import FileReader
from .lengths import Ruler, TextMaker, text_of
from .text_file import read_text

T = TypeVar("T")
SYNTHETIC_INPUT, SYNTHETIC_OUTPUT, FILE_OUTPUT = 128, 64, 2048
_LONGEST_FROM_FILE = 131_072
# Tokenizing all of a huge file would take hours, so lengths are reported for this much of it.
_SURVEY_CHARACTERS = 2_000_000
_GIVE_UP_AFTER = 2_000_000  # rows, with none that fits


class Prompt(NamedTuple):
    turn: Turn
    reused: bool  # it has been sent before
    original: Turn  # as the dataset gave it, before the run's cap and tokenizing


class FixedPrompt(Dataset):
    """`--prompt`."""

    text: str

    def load(self, context: Context) -> Iterable[str]:
        return [self.text]


def prompt_text(prompt: str, encoding: str | None) -> str:
    if not prompt.startswith("@"):
        return prompt
    if not (text := read_text(Path(prompt[1:]).expanduser(), encoding).removesuffix("\n")).strip():
        raise EvalkitError(f"--prompt {prompt}: the file is empty.")
    return text


class _Context:
    """The `Context` that datasets are handed."""

    def __init__(self, source: "Source", lengths: Lengths, text_seed: str) -> None:
        self.tokenizer: Tokenizer | None = source.ruler.tokenizer
        self.shape_random = Random(f"{source.shape_seed} input")
        self.text_random = Random(text_seed)
        self._source, self._lengths = source, lengths
        self._maker = TextMaker(source.ruler, self.text_random)

    def length_range(self) -> tuple[int, int]:
        low, high, ruler = self._lengths.min_input, self._lengths.max_input, self._source.ruler
        high = high or low or SYNTHETIC_INPUT
        least = (ruler.overhead or 0) + 1 if ruler.tokenizer else 1
        low = high if low is None else low or least
        if min(low, high) < least:
            raise EvalkitError(
                f"A prompt of {min(low, high)} tokens is too short: the chat template and special tokens take "
                f"{least - 1}. The least possible length is {least}."
            )
        return low, high

    def words(self, count: int) -> str:
        return self._maker.words(count)

    def prompt_of_length(self, tokens: int, prefix: str = "") -> str:
        if self.tokenizer is None:
            self.note(
                "No tokenizer was found, so each word counts as a token. For exact lengths, give --tokenizer-path."
            )
        return self._maker.prompt(tokens, prefix)

    def dataset_path(self, otherwise: HubFile | None = None) -> Path:
        settings = self._source.settings
        if settings.dataset_path:
            path = Path(settings.dataset_path).expanduser()
            return path / otherwise.file if otherwise and path.is_dir() else path
        if otherwise is None:
            raise EvalkitError(f"--dataset {settings.dataset} reads a file: name it with --dataset-path.")
        if otherwise not in self._source.downloads:
            self._source.downloads[otherwise] = hubs.dataset_file(otherwise, settings.data_source)
        return self._source.downloads[otherwise]

    def read(self, path: Path, parse: Callable[[Row], T], column: str = "prompt") -> Iterator[T]:
        return self._source.reader.read(path, parse, column)

    def note(self, message: str) -> None:
        self._source.note(message)


class Source:
    """One invocation's prompts."""

    def __init__(
        self,
        dataset: Dataset,
        settings: Settings,
        ruler: Ruler,
        seeds: tuple[int, int],
        note: Callable[[str], None],
        default_output: int | None = None,
    ) -> None:
        self.dataset, self.settings, self.ruler = dataset, settings, ruler
        self.shape_seed, self.text_seed = seeds
        self.default_output = default_output or (SYNTHETIC_OUTPUT if dataset.synthetic else FILE_OUTPUT)
        self.reader = FileReader(settings.prompt_column, settings.encoding, settings.skip_bad_rows, self.note)
        self.downloads: dict[HubFile, Path] = {}
        self._note = note
        self._noted: set[str] = set()
        self._cycles: dict[tuple[int | None, int | None], _Cycle] = {}

    def note(self, message: str) -> None:
        if message not in self._noted:
            self._noted.add(message)
            self._note(message)

    def check(self, lengths: Lengths) -> Turn:
        """Find bad input before any load is sent. Returns the first turn."""
        prompt = next(self.prompts(lengths, 0))
        self.put_back(lengths, [prompt])
        return prompt.turn

    def prompts(self, lengths: Lengths, run_index: int) -> Iterator[Prompt]:
        low, high = lengths.min_output or self.default_output, lengths.max_output or self.default_output
        random = Random(f"{self.shape_seed} output")
        supply = self._synthetic(lengths, run_index) if self.dataset.synthetic else self._cycle(lengths)
        for turn, reused in supply:
            cap = turn.max_tokens or (random.randint(low, high) if low < high else low)
            prompt = self._as_ids(turn) if self.settings.tokenize_prompt else turn.prompt
            yield Prompt(replace(turn, prompt=prompt, max_tokens=cap), reused, turn)

    def _as_ids(self, turn: Turn) -> list[int]:
        if self.ruler.tokenizer is None:
            raise EvalkitError("--tokenize-prompt needs a tokenizer. Give --tokenizer-path.")
        if any(not isinstance(part, str) for message in turn.messages for part in message.parts):
            raise EvalkitError("--tokenize-prompt cannot send images or audio. Leave it out.")
        return self.ruler.encode(turn)

    def put_back(self, lengths: Lengths, unsent: list[Prompt]) -> None:
        """Keep prompts that were built but not sent for the next run."""
        if not self.dataset.synthetic:
            self._cycle(lengths).ahead.extendleft((p.original, p.reused) for p in reversed(unsent))

    def load(self, lengths: Lengths, run_index: int) -> Iterator[Turn]:
        context, empty = _Context(self, lengths, f"{self.text_seed} {run_index}"), True
        try:
            for item in self.dataset.load(context):
                if not isinstance(item, str | Turn):
                    raise TypeError(f"it yielded a {type(item).__name__}, not a str or a Turn")
                empty = False
                yield Turn(item) if isinstance(item, str) else item
        except EvalkitError:
            raise
        except Exception as error:
            raise EvalkitError(
                f"The dataset {self.settings.dataset} failed: {type(error).__name__}: {error}"
            ) from error
        if empty:
            raise EvalkitError(f"The dataset {self.settings.dataset} gave no prompts.")

    def _synthetic(self, lengths: Lengths, run_index: int) -> Iterator[tuple[Turn, bool]]:
        yield from ((turn, False) for turn in self.load(lengths, run_index))
        while True:
            yield from ((turn, True) for turn in self.load(lengths, run_index))

    def _cycle(self, lengths: Lengths) -> "_Cycle":
        key = (lengths.min_input, lengths.max_input)
        if key not in self._cycles:
            self._cycles[key] = _Cycle(self, lengths)
        return self._cycles[key]


class _Cycle:
    """The prompts that fit, in order, and again when they run out."""

    def __init__(self, source: Source, lengths: Lengths) -> None:
        self.ahead: deque[tuple[Turn, bool]] = deque()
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

    def __next__(self) -> tuple[Turn, bool]:
        if self.ahead:
            return self.ahead.popleft()
        while True:
            for turn in self._turns:
                if self._fits(self._length(turn)):
                    return turn, self._again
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
        for turn in self._turns:
            length = self._length(turn)
            seen, shortest, longest = seen + 1, min(shortest, length), max(longest, length)
            characters += len(text_of(turn)) + 100 + 10_000 * any(m.content != m.text for m in turn.messages)
            if self._fits(length):
                self.ahead.append((turn, False))
            if (self.ahead and characters > _SURVEY_CHARACTERS) or seen == _GIVE_UP_AFTER:
                extent = "the first "
                break
        bounds = f"{self._low:,} to {self._high:,}" if self._high else f"{self._low:,} or more"
        if not self.ahead:
            raise EvalkitError(
                f"No prompt has {bounds} {self._unit}: {extent}{seen:,} were found, of {shortest} to {longest}.\n"
                "Widen --min-prompt-length and --max-prompt-length."
            )
        if dropped := seen - len(self.ahead):
            self._source.note(
                f"Dropped {dropped:,} of {extent}{seen:,} prompts, which are not of {bounds} {self._unit}."
            )
