"""A task's samples as prompts: which are asked, under what ids, and in what words."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice, takewhile
from typing import Any

from ...config.workload import Lengths, TaskSettings
from ...errors import EvalkitError, suggest
from ...load.conversation import PlannedTurns
from ...load.feeder import Prompt
from ...load.room import MOST_TOKENS
from ...plugin import Message, Sample, Task, Turn
from ...store.rows import question_of
from ...workload.base import Workload, WorkloadFacts
from ...workload.inputs import Inputs, RunContext, prompt_text
from ...workload.token_counter import TokenCounter, fitted_cap

_PLACEHOLDER = re.compile(r"\{(\w+)\}(\s*)")
_INSTRUCTING = ("system", "developer")


def _hash(*values: Any) -> str:
    def plain(part: Any) -> Any:
        if callable(part):
            loaded = part()
            return loaded if isinstance(loaded, str) else plain(loaded)
        return hashlib.sha256(part.data).hexdigest() if hasattr(part, "data") else dict(part)

    return hashlib.sha256(json.dumps(values, sort_keys=True, default=plain).encode()).hexdigest()[:16]


def _history(sample: Sample) -> list[Any]:
    return [[message.role, list(message.parts), message.fields] for message in sample.history]


def _question_id(sample: Sample) -> str:
    if sample.key is not None:
        return _hash(sample.key)
    media, tools = list(sample.media), list(sample.tools)
    return _hash(sample.question, sample.values, sample.subset, media, tools, *_history(sample))


def identified(samples: Sequence[Sample]) -> dict[str, Sample]:
    """Return samples by their ids, which depend neither on their order nor on a reference that may be corrected."""
    ids = list(map(_question_id, samples))
    seen: Counter[tuple[str, str | None]] = Counter()
    for index in sorted(range(len(samples)), key=lambda index: samples[index].reference):
        variant = samples[index].variant
        seen[plain := (ids[index], variant)] += 1
        if seen[plain] > 1:
            ids[index] += f"-{seen[plain]}"
        if variant:
            ids[index] += f".{variant}"
    return dict(zip(ids, samples, strict=True))


def _placeholders(sample: Sample) -> dict[str, str]:
    labels = {"labels": ", ".join(sample.labels)} if sample.labels else {}
    return {**labels, **sample.values, "question": sample.question}


def _filled(template: str, sample: Sample) -> str:
    """Fill the template in one pass, so that braces in a question stay. An empty value takes its spacing with it."""
    values = _placeholders(sample)
    return _PLACEHOLDER.sub(lambda m: values[m[1]] and values[m[1]] + m[2] if m[1] in values else m[0], template)


class SampleSet:
    """A task's samples, loaded once for an invocation."""

    def __init__(self, task: Task, settings: TaskSettings, counter: TokenCounter, note: Callable[[str], None]) -> None:
        self.task, self._settings = task, settings
        name, seed = settings.task_name, settings.seed or 0
        self.inputs = Inputs("task", name, settings, counter, note, seed, seed)
        self.asked_in: set[int] = set()  # the indices of this task's runs within the command
        self._masks: dict[tuple[str, ...], list[int]] = {}
        with self.inputs.blamed():
            self.every = identified(self._loaded(task.load))
        if not self.every:
            raise EvalkitError(f"The task {name} gave no samples.")

    @cached_property
    def samples(self) -> dict[str, Sample]:
        """What is asked. Every question has its first reply before any has its second."""
        suffixes = ["", *(f"#{number}" for number in range(2, self._settings.samples + 1))]
        return {key + suffix: sample for suffix in suffixes for key, sample in self._chosen.items()}

    @cached_property
    def _chosen(self) -> dict[str, Sample]:
        """The samples that `--subset` and `--limit` leave, in the data's order."""
        subsets = {sample.subset for sample in self.every.values() if sample.subset}
        variants = {sample.variant for sample in self.every.values() if sample.variant}
        known = sorted(subsets | variants)
        wanted = [name for word in self._settings.subset for name in ([word] if word in known else word.split(","))]
        for name in wanted:
            if name not in known:
                listed = f" Choose from: {', '.join(known[:60])}." if known else " The data has none."
                raise EvalkitError(f"There is no --subset {name}.{suggest(name, known) or listed}")
        chosen = self.every
        if subsets.intersection(wanted):
            chosen = {key: sample for key, sample in chosen.items() if sample.subset in wanted}
        if variants.intersection(wanted):
            chosen = {key: sample for key, sample in chosen.items() if sample.variant in wanted}
        kept = set(self._shuffled(set(map(question_of, chosen)), "limit")[: self._settings.limit])
        return {key: sample for key, sample in chosen.items() if question_of(key) in kept}

    @cached_property
    def fingerprint(self) -> str:
        """A hash of all that is asked, whatever its order."""
        asked = ((key, turn.messages, list(turn.allowed_token_ids)) for key, turn in self.turns.items())
        return _hash(sorted(_hash(key, [message.text for message in said], mask) for key, said, mask in asked))

    def _loaded(self, load: Callable[[Any], Iterable[Sample]]) -> list[Sample]:
        with self.inputs.blamed():
            samples = list(load(RunContext(self.inputs, Lengths(), 0)))
            for sample in samples:
                if not (isinstance(sample, Sample) and type(sample.question) is type(sample.reference) is str):
                    raise TypeError("it must yield a Sample whose question and reference are text")
                if not re.fullmatch(r"[\w -]*", sample.variant or ""):
                    raise ValueError("a variant's name may have only letters, digits, spaces, _ and -")
                json.dumps([sample.details, dict(sample.values), dict(sample.fields)])
        return samples

    def _shuffled(self, ids: Iterable[str], purpose: str) -> list[str]:
        """Return ids in an order that is the same on every machine, so a larger `--limit` includes a smaller one."""
        return sorted(ids, key=lambda key: _hash(self.inputs.shape_seed, purpose, key))

    @cached_property
    def turns(self) -> dict[str, Turn]:
        """Each sample's turn, without loading its images or audio. `with_media` adds those."""
        first, turns = {key: self._turn(key, sample) for key, sample in self._chosen.items()}, {}
        for key in self.samples:
            prompt, _, number = key.partition("#")
            turns[key] = replace(first[prompt], id=key, draw=int(number) - 1) if number else first[key]
        return turns

    def with_media(self, key: str) -> Turn:
        turn, media = self.turns[key], self.samples[key].media
        if not media:
            return turn
        *earlier, last = turn.messages
        with self.inputs.blamed():
            parts = [part() if callable(part) else part for part in media]
        question = last.parts[: len(last.parts) - sum(isinstance(part, str) for part in media)]
        return replace(turn, prompt=[*earlier, replace(last, content=[*question, *parts])])

    def _turn(self, key: str, sample: Sample) -> Turn:
        if self.task.needs_tools and not (sample.tools or self.inputs.tools):
            raise EvalkitError(f"{sample.question[:60]!r} has no tools to call. Give them in its row, or with --tools.")
        text, prompt = self._question(sample), list[Message]()
        for example in self._examples_for(sample):
            solution = example.reference if self._settings.constrain else example.solution or example.reference
            if not solution:
                raise EvalkitError(f"--few-shot needs solved examples, and {self.inputs.name} has none. Leave it out.")
            prompt += [message for message in example.history if message.role not in _INSTRUCTING]
            prompt += [Message("user", self._question(example)), Message("assistant", solution)]
        instructions = list(takewhile(lambda message: message.role in _INSTRUCTING, sample.history))
        prompt += sample.history[len(instructions) :]
        if self.inputs.counter.chat or sample.media:
            prompt[:0] = instructions
            texts = [*filter(None, [text]), *(part for part in sample.media if isinstance(part, str))]
            prompt.append(Message("user", texts if sample.media else text))
        elif any(not isinstance(part, str) for message in sample.history for part in message.parts):
            raise EvalkitError(
                f"The messages before {sample.question[:60]!r} have an image or another part that is not text, "
                "which only a chat API can send. End --url in /v1."
            )
        elif prompt or instructions:
            earlier = (m.text + ("\n" if m.role == "user" else "\n\n") for m in (*instructions, *prompt))
            text, prompt = "".join(earlier) + text + "\n", []
        mask = self._mask(tuple(sample.labels)) if self._settings.constrain else []
        is_as_planned = self._settings.prompt_template is None and not self._settings.few_shot
        return Turn(
            prompt or text,
            1 if mask else None,
            sample.tokens if is_as_planned else None,
            fields=sample.fields,
            tools=sample.tools,
            allowed_token_ids=mask,
            id=key,
        )

    def _question(self, sample: Sample) -> str:
        text = _filled(self._template, sample)
        is_added = sample.instruction and self._settings.prompt_template is None
        return f"{text}\n\n{sample.instruction}" if is_added else text

    @cached_property
    def _template(self) -> str:
        if (given := self._settings.prompt_template) is None:
            return self.task.template
        template = prompt_text(given, self._settings.encoding, "--prompt-template")
        offered = {name for sample in self.samples.values() for name, value in _placeholders(sample).items() if value}
        unused = sorted(offered - {match[1] for match in _PLACEHOLDER.finditer(template)})
        if "question" in unused:
            listed = ", ".join(f"{{{name}}}" for name in sorted(offered))
            raise EvalkitError(f"--prompt-template needs {{question}} in it. This task has: {listed}.")
        for name in unused:
            if f"{{{name}}}" in self.task.template:
                self.inputs.note(f"--prompt-template has no {{{name}}}, so the model is not shown that.")
        return template

    @cached_property
    def _examples(self) -> dict[str | None, list[Sample]]:
        """The examples for `--few-shot` by subset, and all of them under None."""
        if not (examples := self._loaded(self.task.examples)):
            self.inputs.note("The examples of --few-shot are other rows of the same data.")
            examples = [self.every[key] for key in self._shuffled(self.every, "examples")]
        grouped: dict[str | None, list[Sample]] = {None: examples}
        for example in examples:
            if example.subset:
                grouped.setdefault(example.subset, []).append(example)
        return grouped

    def _examples_for(self, sample: Sample) -> list[Sample]:
        if not (count := self._settings.few_shot):
            return []
        if sample.media or sample.tools or self.inputs.tools:
            raise EvalkitError("--few-shot gives examples as text, and cannot show audio, images or tool calls.")
        alike, every = self._examples.get(sample.subset, []), self._examples[None]
        candidates = chain(alike, (other for other in every if other.subset != sample.subset and alike is not every))
        others = (e for e in candidates if (e.question, e.values) != (sample.question, sample.values))
        if len(examples := list(islice(others, count))) < count:
            raise EvalkitError(f"--few-shot {count}: there are only {len(examples)} examples. Lower it.")
        return examples

    def _mask(self, labels: tuple[str, ...]) -> list[int]:
        if labels in self._masks:
            return self._masks[labels]
        if not labels:
            raise EvalkitError(
                f"--constrain needs a task with labels, one of which is each answer, and {self.inputs.name} has none. "
                "Leave out --constrain."
            )
        if (tokenizer := self.inputs.counter.tokenizer) is None:
            raise EvalkitError("--constrain needs the model's tokenizer, for the labels' ids. Give --tokenizer-path.")
        encoded = [tokenizer.encode(label) for label in labels]
        for label, ids in zip(labels, encoded, strict=True):
            if len(ids) != 1 or tokenizer.decode(ids).strip() != label:
                raise EvalkitError(
                    f"--constrain: the label {label!r} is not one token of {tokenizer.name}. "
                    "Use shorter labels, or leave out --constrain."
                )
        return self._masks.setdefault(labels, [ids[0] for ids in encoded])


class EvalWorkload(Workload):
    """An eval's samples as a run's workload. It asks each once, except those that are `done`."""

    def __init__(self, sample_set: SampleSet, lengths: Lengths, done: Collection[str] = ()) -> None:
        self.sample_set, self.lengths, self._inputs = sample_set, lengths, sample_set.inputs
        self.asked = [key for key in sample_set.samples if key not in done]  # by job
        self.counter = self._inputs.counter

    def first(self) -> Prompt:
        prompt = next(self._prompts(asked_before=False))
        self._inputs.require_file_used()
        if prompt.turns[0].allowed_token_ids and self.lengths.max_output not in (None, 1):
            self._inputs.note("--constrain asks for one token, whatever the output cap.")
        return prompt

    def prompts(self, run_index: int) -> Iterator[Prompt]:
        self.sample_set.asked_in.add(run_index)
        return self._prompts(asked_before=run_index > min(self.sample_set.asked_in))

    def _prompts(self, *, asked_before: bool) -> Iterator[Prompt]:
        finish = self._inputs.finisher(self.lengths)
        for turn in map(self.sample_set.with_media, self.asked):
            script, most_tokens = PlannedTurns(finish((turn,))), self._most_tokens(turn)
            yield Prompt(script, reused=asked_before or turn.draw > 0, most_tokens=most_tokens)

    def _most_tokens(self, turn: Turn) -> int | None:
        """Return how far a question's output cap may grow. Only the default one does."""
        if self.lengths.max_output or turn.max_tokens:
            return None
        context = self._inputs.context_length
        return fitted_cap(MOST_TOKENS, [turn], self.counter, context) if context else MOST_TOKENS

    def facts(self) -> WorkloadFacts:
        has_other_caps = next(iter(self.sample_set.turns.values())).max_tokens is not None
        facts = self._inputs.facts(self.lengths, fixed=False, has_other_caps=has_other_caps)
        return facts._replace(samples=len(self.sample_set.samples))

    def identity(self) -> dict[str, Any]:
        return self._inputs.identity(self.lengths) | {"dataset": self.sample_set.fingerprint}
