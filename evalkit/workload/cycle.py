"""Yields a file's prompts in order, filtered by length, and starts again when they run out."""

from collections import deque
from collections.abc import Callable, Iterator

from ..config.workload import Lengths
from ..errors import EvalkitError
from ..plugin import Turn
from .inputs import Inputs
from .shaping import Turns
from .token_counter import text_of

_LONGEST_FROM_FILE = 131_072
# Tokenizing all of a huge file would take hours, so only this much is checked before the run.
_SURVEY_CHARACTERS = 2_000_000
_GIVE_UP_AFTER = 2_000_000  # rows, with none that fits
# A conversation as the dataset gave it. If it has been sent before, it comes with a name for this lap through the data.
Drawn = tuple[Turns, object]


class Cycle:
    """An endless iterator of conversations, which are filtered by the length of their first turn."""

    def __init__(
        self,
        load: Callable[[], Iterator[Turns]],
        inputs: Inputs,
        lengths: Lengths,
        *,
        limited: bool,
        by_exact_length: bool,
    ) -> None:
        """`limited` applies a default maximum length. `by_exact_length` means that --input-tokens was given."""
        self.ahead: deque[Drawn] = deque()
        self._load, self._inputs, self._by_exact_length = load, inputs, by_exact_length
        self.size: int | None = None  # the number of usable prompts, if the whole file was checked
        self._low, self._high = lengths.min_input or 0, lengths.max_input
        self._filtered = bool(self._low or self._high)
        self._unit = "tokens" if inputs.counter.tokenizer else "characters"
        if self._high is None and inputs.counter.tokenizer and limited:
            self._high = max(_LONGEST_FROM_FILE, 2 * self._low)
        self._turns = load()
        self._lap = 0
        self._survey()

    def __iter__(self) -> "Cycle":
        return self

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
            if self._by_exact_length:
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
