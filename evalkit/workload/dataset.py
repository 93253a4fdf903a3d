"""A dataset as workloads: an endless supply of prompts, each within the lengths asked and with its output cap."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from random import Random
from typing import Any

from ..config.workload import DatasetSettings, Lengths
from ..errors import EvalkitError
from ..files.fingerprints import fingerprint, folder_fingerprint
from ..load.conversation import FixedTurns
from ..load.feeder import Prompt
from ..plugin import Context, Dataset, Turn
from ..redact import Redactor
from . import shaping
from .context import SYNTHETIC_INPUT, RunContext
from .cycle import Cycle, Drawn
from .inputs import Inputs, prompt_text
from .protocol import WorkloadFacts
from .shaping import Turns

_SYNTHETIC_TURNS = 4


class FixedPrompt(Dataset):
    """The dataset of `--prompt`."""

    text: str

    def load(self, context: Context) -> Iterable[str]:
        return [self.text]


def dataset_of(settings: DatasetSettings, plugin: Dataset | None) -> Dataset:
    return plugin or FixedPrompt(text=prompt_text(settings.prompt or "", settings.encoding))


class DatasetSource:
    """One invocation's dataset. A file goes on from step to step where the last one stopped."""

    def __init__(self, dataset: Dataset, settings: DatasetSettings, inputs: Inputs, redactor: Redactor) -> None:
        self.dataset, self.settings, self.inputs, self.redactor = dataset, settings, inputs, redactor
        self._cycles: dict[tuple[int | None, int | None], Cycle] = {}

    @cached_property
    def times(self) -> Sequence[float] | None:
        """A trace's arrivals."""
        with self.inputs.blamed():
            return self.dataset.times(self._context(Lengths(), 0))

    @property
    def afresh(self) -> bool:
        """Whether each run loads it anew."""
        return self.dataset.synthetic or self.times is not None

    def supply(self, lengths: Lengths, run_index: int) -> Iterator[Drawn]:
        return self._fresh(lengths, run_index) if self.afresh else self.cycle(lengths)

    def cycle(self, lengths: Lengths) -> Cycle:
        key, settings = (lengths.min_input, lengths.max_input), self.settings
        if key not in self._cycles:
            load, exact = partial(self._load, lengths, 0), bool(settings.input_tokens)
            self._cycles[key] = Cycle(load, self.inputs, lengths, limited=not settings.prompt, by_exact_length=exact)
        return self._cycles[key]

    def _fresh(self, lengths: Lengths, run_index: int) -> Iterator[Drawn]:
        again = run_index > 0 and not self.dataset.synthetic
        yield from ((turns, again) for turns in self._load(lengths, run_index))
        while True:
            yield from ((turns, True) for turns in self._load(lengths, run_index))

    def _context(self, lengths: Lengths, run_index: int) -> RunContext:
        settings, turns = self.settings, (1, 1)
        if settings.multi_turn:
            most = settings.max_turns or settings.min_turns or _SYNTHETIC_TURNS
            turns = settings.min_turns or (1 if settings.max_turns else most), most
        return RunContext(self.inputs, lengths, run_index, turns)

    def _load(self, lengths: Lengths, run_index: int) -> Iterator[Turns]:
        given = kept = 0
        with self.inputs.blamed():
            for item in self.dataset.load(self._context(lengths, run_index)):
                given += 1
                if turns := shaping.shaped(shaping.turns_of(item), self.settings, self.inputs.counter.tokenizer):
                    kept += 1
                    yield turns
                elif self.afresh:
                    raise EvalkitError(
                        "--min-turns and --drop-short-prompts cannot filter this dataset. Leave them out."
                    )
        if not kept:
            cure = " that --min-turns or --drop-short-prompts lets through" if given else ""
            raise EvalkitError(f"The dataset {self.inputs.name} gave no prompts{cure}.")


class DatasetWorkload:
    """A dataset at one step's lengths."""

    def __init__(self, source: DatasetSource, lengths: Lengths) -> None:
        self.source, self.lengths = source, lengths
        self._settings, self._inputs = source.settings, source.inputs
        self.counter, self.has_conversations = source.inputs.counter, source.settings.multi_turn
        self.usual_events = source.inputs.usual_events(lengths, fixed=source.dataset.synthetic)
        self._first: Prompt | None = None

    def first(self) -> Prompt:
        if self._first is None:
            self._first = next(self.prompts(0))
            self.put_back([self._first])
            self._check_flags(self._first)
        return self._first

    def _check_flags(self, first: Prompt) -> None:
        source, settings, inputs, lengths = self.source, self._settings, self._inputs, self.lengths
        inputs.require_file_used()
        if source.afresh and (lengths.min_input or lengths.max_input) and "lengths" not in inputs.used:
            raise EvalkitError(
                f"--dataset {inputs.name} has its own lengths. Leave out the flags for the prompt's length."
            )
        if settings.multi_turn and not source.dataset.synthetic:
            known = [first.turns, *(() if source.afresh else (turns for turns, _ in source.cycle(lengths).ahead))]
            if all(len(turns) == 1 for turns in known) and settings.max_turns != 1:
                inputs.note("--multi-turn: the first prompts have one turn each. Give lists of messages with replies.")

    def prompts(self, run_index: int) -> Iterator[Prompt]:
        settings, mix = self._settings, self._settings.model_weights
        models, finish = Random(f"{self._inputs.shape_seed} model"), self._inputs.finisher(self.lengths)
        supply = self.source.supply(self.lengths, run_index)
        while drawn := list(islice(supply, settings.batch_size or 1)):
            turns = shaping.batched([turns for turns, _ in drawn]) if settings.batch_size else drawn[0][0]
            if len(turns) > 1:
                if not self.counter.chat:
                    raise EvalkitError("A conversation needs chat, not completions or token ids. End --url in /v1.")
                turns = tuple(replace(t, think_time=settings.think_time) if t.think_time is None else t for t in turns)
            if mix:
                (model,) = models.choices(list(mix), list(mix.values()))
                turns = tuple(replace(turn, model=model) for turn in turns)
            if settings.tokenize_prompt:
                turns = tuple(replace(turn, prompt=self._as_ids(turn)) for turn in turns)
            yield Prompt(FixedTurns(finish(turns)), any(reused for _, reused in drawn), drawn)

    def _as_ids(self, turn: Turn) -> list[int]:
        if self.counter.tokenizer is None:
            raise EvalkitError("--tokenize-prompt needs a tokenizer. Give --tokenizer-path.")
        if turn.media or not (turn.messages or turn.token_ids):
            raise EvalkitError("--tokenize-prompt cannot send images, audio or batches. Leave it out.")
        return self.counter.encode(turn)

    def put_back(self, unsent: Sequence[Prompt]) -> None:
        if not self.source.afresh:
            drawn = [item for prompt in unsent for item in prompt.origin]
            self.source.cycle(self.lengths).ahead.extendleft(reversed(drawn))

    def facts(self) -> WorkloadFacts:
        lengths, used, synthetic = self.lengths, self._inputs.used, self.source.dataset.synthetic
        turns_as_given, _ = self.first().origin[0]
        own_caps = turns_as_given[0].max_tokens is not None and "outputs" not in used
        facts = self._inputs.facts(lengths, fixed=synthetic, own_caps=own_caps)
        sizes = {lengths.min_input, lengths.max_input} - {None} or {SYNTHETIC_INPUT}
        if len(sizes) == 1 and synthetic and "lengths" in used:
            facts = facts._replace(input_tokens=sizes.pop())
        if self._settings.input_tokens:
            facts = facts._replace(options={"input_tokens": lengths.min_input, **facts.options})
        return facts

    def identity(self, *, format_1: bool) -> dict[str, Any]:
        """Format 1 took a folder by its name."""
        settings, source = self._settings, self.source
        what = self._inputs.identity(self.lengths)
        what["dataset"] = [settings.dataset, source.redactor.fields(source.dataset.changed()), settings.prompt_column]
        what["token_ids"] = settings.tokenize_prompt
        if settings.dataset_path:
            path = Path(settings.dataset_path).expanduser()
            what["file"] = folder_fingerprint(path) if path.is_dir() and not format_1 else fingerprint(path)
        if added := self._inputs.reader.added_to_prompts:  # which 0.1.0 left out, so its runs asked something else
            what["added"] = sorted(added)
        return what
