"""A dataset plugin as a supply of conversations, shared by all the steps of a command."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import count, islice
from random import Random

from ..config.workload import DatasetSettings, Lengths
from ..errors import EvalkitError
from ..plugin import Context, Dataset, Trace, TraceSize
from ..plugin.markers import Markers
from ..redact import Redactor
from . import shaping
from .cache_marks import SHORT_PROMPT, CacheMarks
from .context import RunContext
from .cycle import Cycle, Drawn
from .inputs import Inputs, prompt_text
from .shaping import Turns
from .twins import Twin

_SYNTHETIC_TURNS = 4


class FixedPrompt(Dataset):
    """The dataset of `--prompt`."""

    text: str

    def load(self, context: Context) -> Iterable[str]:
        return [self.text]


def dataset_of(settings: DatasetSettings, plugin: Dataset | None) -> Dataset:
    return plugin or FixedPrompt(text=prompt_text(settings.prompt or "", settings.encoding))


class DatasetSource:
    """A command's dataset. With a file, each step continues where the previous one stopped."""

    def __init__(self, dataset: Dataset, settings: DatasetSettings, inputs: Inputs, redactor: Redactor) -> None:
        self.dataset, self.settings, self.inputs, self.redactor = dataset, settings, inputs, redactor
        self.markers = Markers(Random(f"{inputs.text_seed} markers"))
        self.cache_marks = CacheMarks(inputs.text_seed)
        self.was_sent_before = False  # by an earlier command, to the same server
        self.twin: Twin | None = None
        self._cycles: dict[tuple[int | None, int | None], Cycle] = {}

    @cached_property
    def times(self) -> Sequence[float] | None:
        """A trace's arrivals."""
        with self.inputs.blamed():
            return self.dataset.times(self._context(Lengths(), 0))

    @cached_property
    def size(self) -> TraceSize | None:
        with self.inputs.blamed():
            return self.dataset.size(self._context(Lengths(), 0)) if isinstance(self.dataset, Trace) else None

    @property
    def is_greeting(self) -> bool:
        """Whether it is one short prompt, which is sent again as it is."""
        return isinstance(self.dataset, FixedPrompt) and len(self.dataset.text) <= SHORT_PROMPT

    @property
    def speeds(self) -> Sequence[float | None]:
        return self.dataset.speed if isinstance(self.dataset, Trace) else [None]

    @property
    def afresh(self) -> bool:
        """Whether each run loads the dataset again from the start."""
        return self.dataset.synthetic or self.times is not None

    def supply(self, lengths: Lengths, run_index: int, lap: int | None) -> Iterator[Drawn]:
        """Endless conversations for one run. If `lap` is given, a trace starts again after that many."""
        return self._in_laps(lengths, run_index, lap) if lap or self.afresh else self.cycle(lengths)

    def cycle(self, lengths: Lengths) -> Cycle:
        key, settings = (lengths.min_input, lengths.max_input), self.settings
        if key not in self._cycles:
            load, exact = partial(self._load, lengths, 0), bool(settings.input_tokens)
            self._cycles[key] = Cycle(load, self.inputs, lengths, limited=not settings.prompt, by_exact_length=exact)
        return self._cycles[key]

    def _in_laps(self, lengths: Lengths, run_index: int, size: int | None) -> Iterator[Drawn]:
        """A synthetic dataset draws new text for each lap. Any other repeats itself."""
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
