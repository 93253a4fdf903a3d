"""A dataset as a workload: an endless supply of conversations, with the run's output caps and user behaviour."""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import count, islice
from pathlib import Path
from random import Random
from typing import Any, TypeVar

from ..config.workload import DatasetSettings, Lengths
from ..errors import EvalkitError
from ..files.folders import fingerprint, folder_fingerprint
from ..load.conversation import PlannedTurns, is_recorded_round
from ..load.feeder import Prompt
from ..plugin import Batch, ToolLoop, Trace, Turn
from ..plugin.options import flag_of
from . import shaping
from .base import Workload, WorkloadFacts
from .inputs import SYNTHETIC_INPUT, Inputs
from .marks import SHORT_PROMPT, with_isolation_marker
from .random_text import TextMaker
from .shaping import Turns
from .source import DatasetSource
from .token_counter import text_of, tools_of

T = TypeVar("T")
_ROUNDS, _RESULT_TOKENS = 8, 128  # the defaults of --tool-rounds and --tool-result-tokens
_MAX_DRAWS = 1000  # rounds of a tool loop that may be abandoned
_MAX_ROUND = 1000  # items in one shuffled round; a rarer one is owed until a later round


class UserBehaviour:
    """Adds to one run's conversations what its users and their tools do."""

    def __init__(self, settings: DatasetSettings, inputs: Inputs, run_index: int, speed: float) -> None:
        self._settings, self._speed = settings, speed
        self._results = TextMaker(inputs.counter, Random(f"{inputs.text_seed} {run_index} results"))
        self._sessions = (f"{inputs.text_seed:x}-{run_index}-{number}" for number in count())
        self._fraction = fraction = settings.abandon or 0.0
        self._random = Random(f"{inputs.shape_seed} leaving a loop")
        self._abandons = in_proportion({True: fraction, False: 1 - fraction}, Random(f"{inputs.shape_seed} leaving"))

    def apply(self, turns: Turns) -> Turns:
        """Return the conversation with the run's user behaviour added to its turns."""
        settings = self._settings
        if self._speed != 1:
            turns = tuple(map(self._with_quicker_tools, turns))
        if (len(turns) > 1 or settings.multi_turn or settings.tool_options) and any(map(tools_of, turns)):
            turns = self._with_tool_loop(turns)
        if len(turns) > 1:
            turns = tuple(replace(turn, think_time=self._think_time(turn)) for turn in turns)
        if settings.session_header:
            session = {settings.session_header: next(self._sessions)}
            turns = tuple(replace(turn, headers={**turn.headers, **session}) for turn in turns)
        if settings.abandon:
            turns = tuple(map(self._maybe_abandoned, turns))
        return turns

    def _maybe_abandoned(self, turn: Turn) -> Turn:
        after, loop = self._settings.abandon_after, turn.tool_loop
        if loop:  # independent draws, since the number of rounds is not known in advance
            draws = (self._random.random() < self._fraction for _ in range(min(loop.rounds, _MAX_DRAWS)))
            loop = replace(loop, abandon_after=[after if abandons else None for abandons in draws])
            turn = replace(turn, tool_loop=loop)
        return replace(turn, abandon_after=after) if next(self._abandons) else turn

    def _with_quicker_tools(self, turn: Turn) -> Turn:
        loop = turn.tool_loop
        return replace(turn, tool_loop=replace(loop, delay=loop.delay / self._speed)) if loop else turn

    def _think_time(self, turn: Turn) -> float:
        if turn.think_time is not None:
            return turn.think_time / self._speed
        return self._settings.tool_seconds if is_recorded_round(turn) else self._settings.think_time

    def _with_tool_loop(self, turns: Turns) -> Turns:
        settings = self._settings
        rounds = _ROUNDS if settings.tool_rounds is None else settings.tool_rounds
        result = self._results.words(settings.tool_result_tokens or _RESULT_TOKENS)
        loop = ToolLoop(rounds, result, settings.tool_seconds)
        return tuple(turn if turn.tool_loop else replace(turn, tool_loop=loop) for turn in turns)


def in_proportion(weights: Mapping[T, float], random: Random) -> Iterator[T]:
    """Yield the keys endlessly, in shuffled rounds so short that the proportions hold even over a few draws."""
    total = sum(weights.values())
    fractions = {item: weight / total for item, weight in weights.items() if weight > 0}
    size = min(_MAX_ROUND, math.ceil(1 / min(fractions.values()) - 1e-9))
    owed = dict.fromkeys(fractions, 0.0)
    while True:
        items = []
        for _ in range(size):
            for item, fraction in fractions.items():
                owed[item] += fraction
            items.append(max(owed, key=owed.__getitem__))
            owed[items[-1]] -= 1
        random.shuffle(items)
        yield from items


class DatasetWorkload(Workload):
    """A dataset at one step's lengths."""

    def __init__(
        self, source: DatasetSource, lengths: Lengths, speed: float | None = None, lap: int | None = None
    ) -> None:
        """`speed` and `lap` apply only to a trace, which starts again after `lap` items."""
        self.source, self.lengths, self.speed, self._lap = source, lengths, speed, lap
        self._settings, self._inputs = source.settings, source.inputs
        self.counter, self.has_conversations = source.inputs.counter, source.settings.multi_turn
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
        if settings.isolation and (not source.dataset.synthetic or settings.tokenize_prompt):
            raise EvalkitError("--isolation needs synthetic prompts, as text. `evalkit check` also tests isolation.")
        unused = [name for name in settings.tool_options if name not in inputs.used]
        known = [first.turns, *(() if source.afresh else (turns for turns, _ in source.cycle(lengths).ahead))]
        if unused and not any(tools_of(turn) or is_recorded_round(turn) for turns in known for turn in turns):
            raise EvalkitError(f"{flag_of(unused[0])} needs tools for the model to call. Give --tools FILE.")
        given = first.origin[0][0]
        is_trace = isinstance(source.dataset, Trace)
        if is_trace and source.dataset.synthetic and lengths.max_output and given[0].max_tokens:
            inputs.note("The trace has its own output lengths, so the output cap has no effect.")
        if is_trace and settings.think_time and given[-1].think_time is not None:
            inputs.note("The trace has its own pauses, so --think-time has no effect.")
        single_turn = all(len(turns) == 1 and not tools_of(turns[0]) for turns in known)
        if settings.multi_turn and single_turn and not source.dataset.synthetic and settings.max_turns != 1:
            inputs.note("--multi-turn: the first prompts have one turn each. Give lists of messages with replies.")

    def prompts(self, run_index: int) -> Iterator[Prompt]:
        source, settings, mix = self.source, self._settings, self._settings.model_weights
        models, finish = Random(f"{self._inputs.shape_seed} model"), self._inputs.finisher(self.lengths)
        supply = source.supply(self.lengths, run_index, self._lap)
        markers = source.markers if settings.isolation else None
        users = UserBehaviour(settings, self._inputs, run_index, self.speed or 1.0)
        marks, is_greeting = source.cache_marks, source.is_greeting
        while drawn := list(islice(supply, settings.batch_size or 1)):
            turns = shaping.batched([turns for turns, _ in drawn]) if settings.batch_size else drawn[0][0]
            needs_chat = len(turns) > 1 and (settings.tokenize_prompt or shaping.feeds_replies_back(turns))
            if needs_chat and not self.counter.chat:
                raise EvalkitError("A conversation needs chat, not completions or token ids. End --url in /v1.")
            marks.see(turns)
            given, lap = turns, next(filter(None, (lap for _, lap in drawn)), None)
            if source.was_sent_before and len(text_of(turns[0])) > SHORT_PROMPT:
                lap = lap or "first"
            if lap and not is_greeting:
                turns = marks.renewed(turns, lap)
            is_reused = bool(lap) and turns == given
            # A file's prompts may be few, so the warm-up sends marked copies, and uses none up.
            is_scarce = not (source.afresh or is_greeting or turns[0].media or isinstance(turns[0].prompt, Batch))
            if source.twin and not source.dataset.synthetic:
                turns = source.twin.marked(turns)
            if markers:
                turns = with_isolation_marker(turns, markers, self.counter)
            if mix:
                (model,) = models.choices(list(mix), list(mix.values()))
                turns = tuple(replace(turn, model=model) for turn in turns)
            if settings.tokenize_prompt:
                turns = tuple(replace(turn, prompt=self._as_ids(turn)) for turn in turns)
            script = PlannedTurns(users.apply(finish(turns)))
            renewed = marks.renewed if is_scarce else None
            yield Prompt(script, is_reused, drawn, markers=markers, renewed=renewed, is_repeat=bool(lap))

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
        has_other_caps = turns_as_given[0].max_tokens is not None and "outputs" not in used
        facts = self._inputs.facts(lengths, fixed=synthetic, has_other_caps=has_other_caps)
        sizes = {lengths.min_input, lengths.max_input} - {None} or {SYNTHETIC_INPUT}
        if len(sizes) == 1 and synthetic and "lengths" in used:
            facts = facts._replace(input_tokens=sizes.pop())
        if self._settings.input_tokens:  # it tells a sweep's runs apart, also where it only picks a file's prompts
            options = {"input_tokens": lengths.min_input, **facts.options}
            facts = facts._replace(input_tokens=lengths.min_input, options=options)
        if self.speed is not None:
            facts = facts._replace(options={"speed": self.speed, **facts.options})
        classes = {name: {"slo": list(slos)} for name, slos in self.source.dataset.class_slos().items()}
        return facts._replace(classes=classes, sources=self.sources)

    @cached_property
    def sources(self) -> list[str]:
        """The hash of what its text comes from, or none if that text is new in each command."""
        if self.source.dataset.synthetic or self.source.is_greeting or self.source.twin:
            return []
        identity = self.identity()
        origin = json.dumps([identity["dataset"], identity["file"]], sort_keys=True)
        return [hashlib.sha256(origin.encode()).hexdigest()[:16]]

    def identity(self) -> dict[str, Any]:
        settings, source = self._settings, self.source
        identity = self._inputs.identity(self.lengths)
        options = source.redactor.fields(source.dataset.changed())
        if self.speed is not None:
            options.pop("speed", None)
            if self.speed != 1 and not source.times:  # where it sets the rate, it is part of the load
                options["speed"] = self.speed
        identity["dataset"] = [settings.dataset, options, settings.prompt_column]
        if any(turn.tool_loop or is_recorded_round(turn) for turn in self.first().turns):
            identity["tool_loops"] = True
        identity["token_ids"] = settings.tokenize_prompt
        if settings.dataset_path:
            path = Path(settings.dataset_path).expanduser()
            identity["file"] = folder_fingerprint(path) if path.is_dir() else fingerprint(path)
        if added := self._inputs.reader.added_to_prompts:
            identity["added"] = sorted(added)
        return identity
