"""A task's samples as prompts: which are asked, under what ids, and in what words."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice, takewhile
from typing import Any

from ...config.workload import Lengths, TaskSettings
from ...errors import EvalkitError, suggest
from ...files.images import MARK, Numbered, Read
from ...plugin import Message, Sample, Task, Turn, Window
from ...plugin.turn import Part
from ...store.rows import question_of
from ...workload.inputs import Inputs, RunContext, prompt_text
from ...workload.token_counter import TokenCounter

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
    media, tools = [*sample.media, *sample.images], list(sample.tools)
    texts = [list(text.ids) if isinstance(text, Window) else text for text in sample.continuations]
    return _hash(sample.question, sample.values, sample.subset, media, tools, *_history(sample), *texts)


def _identified(samples: Sequence[Sample]) -> dict[str, Sample]:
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


def _as_line(text: str) -> str:
    return text.removesuffix("\n") + "\n"


def _interleaved(text: str, reads: Sequence[Read]) -> list[Part]:
    """Return a prompt with each image at its first mark. Those without one come first, as most models were taught.

    No bare `<image>` stays, since some tokenizers have it as a special token. Among several images, one is labelled
    if it is marked or its number is not its place, so that the text can refer to it.
    """
    places = list(range(1, len(reads) + 1))
    given = [read.number for read in reads if isinstance(read, Numbered) and read.number >= 0]
    numbers = given if len(set(given)) == len(reads) else places
    unplaced = {number: read() for number, read in zip(numbers, reads, strict=True)}
    parts: list[Part] = []
    marked = {int(number) for number in MARK.findall(text) if number}
    for_bare_marks, end = iter(sorted(numbers, key=marked.__contains__)), 0
    for mark in MARK.finditer(text):
        if (number := int(mark[1]) if mark[1] else next(for_bare_marks, -1)) in numbers:
            label = f"<image {number}>" if mark[1] and (len(reads) > 1 or number not in unplaced) else ""
            before = parts.pop() if parts and isinstance(parts[-1], str) else ""
            parts.append(f"{before}{text[end : mark.start()]}{label}")
            parts += [unplaced.pop(number)] if number in unplaced else []
            end = mark.end()
    before = parts.pop() if parts and isinstance(parts[-1], str) else ""
    first: list[Part] = []
    for number, image in unplaced.items():
        first += [f"<image {number}>", image] if len(reads) > 1 and numbers != places else [image]
    return [part for part in (*first, *parts, f"{before}{text[end:]}") if not isinstance(part, str) or part.strip()]


class SampleSet:
    """A task's samples, loaded once for an invocation."""

    def __init__(
        self,
        task: Task,
        settings: TaskSettings,
        counter: TokenCounter,
        note: Callable[[str], None],
        context_length: int | None = None,
    ) -> None:
        self.task, self._settings = task, settings
        name, seed = settings.task_name, settings.seed or 0
        self.inputs = Inputs("task", name, settings, counter, note, seed, seed, context_length=context_length)
        if task.scores_prompts and (settings.constrain or settings.samples > 1):
            flag = "--constrain" if settings.constrain else "--samples"
            raise EvalkitError(f"The server only scores the texts of {name}, and writes nothing. Leave out {flag}.")
        self.asked_in: set[int] = set()  # the indices of this task's runs within the command
        self._masks: dict[tuple[str, ...], list[int]] = {}
        with self.inputs.blamed():
            self.every = _identified(self._loaded(task.load))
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
                if self.task.scores_prompts and not sample.continuations:
                    raise ValueError("a task that scores prompts must give each Sample its continuations")
                json.dumps([sample.details, dict(sample.values), dict(sample.fields)])
        return samples

    def _shuffled(self, ids: Iterable[str], purpose: str) -> list[str]:
        """Return ids in an order that is the same on every machine, so a larger `--limit` includes a smaller one."""
        return sorted(ids, key=lambda key: _hash(self.inputs.shape_seed, purpose, key))

    @cached_property
    def turns(self) -> dict[str, Turn]:
        """Each sample's turn, without loading its images or audio. `with_media` adds those."""
        make = self._context if self.task.scores_prompts else self._turn
        first, turns = {key: make(key, sample) for key, sample in self._chosen.items()}, {}
        for key in self.samples:
            prompt, _, number = key.partition("#")
            turns[key] = replace(first[prompt], id=key, draw=int(number) - 1) if number else first[key]
        return turns

    def with_media(self, key: str) -> Turn:
        """Return a sample's turn with its images and audio, which are loaded now."""
        turn, media, images = self.turns[key], self.samples[key].media, self.samples[key].images
        if not (media or images):
            return turn
        *earlier, last = turn.messages
        with self.inputs.blamed():
            parts = [part() if callable(part) else part for part in media]
            question = last.parts[: len(last.parts) - sum(isinstance(part, str) for part in media)]
            if images:
                question = _interleaved("".join(map(str, question)), images)
        return replace(turn, prompt=[*earlier, replace(last, content=[*question, *parts])])

    def continuations(self, key: str) -> Sequence[str | Window]:
        """Return what the server scores after a sample's prompt. It is empty if the server is to reply."""
        return self._continuations(self.samples[key]) if self.task.scores_prompts else ()

    def _continuations(self, sample: Sample) -> Sequence[str | Window]:
        shows_labels = "{choices}" in self._template or "{labels}" in self._template
        return [f" {label}" for label in sample.labels] if shows_labels and sample.labels else sample.continuations

    def _context(self, key: str, sample: Sample) -> Turn:
        """Return the plain text that a sample's continuations follow, as a base model's published scores have it."""
        if sample.media or sample.images:
            raise EvalkitError(f"{sample.question[:60]!r} has an image, and only text is scored. Give --no-likelihood.")
        if isinstance(sample.continuations[0], Window):
            if self._settings.few_shot or self._settings.prompt_template:
                self.inputs.note(f"{self.inputs.name} scores its text as it is, with no examples and no template.")
            return Turn("", 1, id=key)
        texts = [message.text for message in sample.history]
        for example in self._examples_for(sample):
            right = dict(zip(example.labels, self._continuations(example), strict=False)).get(example.reference)
            texts.append(f"{self._question(example)}{right or ' ' + (example.solution or example.reference)}")
        return Turn("\n\n".join([*texts, self._question(sample)]), 1, id=key)

    def _turn(self, key: str, sample: Sample) -> Turn:
        if self.task.needs_tools and not (sample.tools or self.inputs.tools):
            raise EvalkitError(f"{sample.question[:60]!r} has no tools to call. Give them in its row, or with --tools.")
        if sample.images and not self.inputs.counter.chat:
            raise EvalkitError(
                f"{sample.question[:60]!r} has an image, which only a chat API can send. End --url in /v1."
            )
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
            earlier = (_as_line(m.text) if m.role == "user" else f"{m.text}\n\n" for m in (*instructions, *prompt))
            text, prompt = "".join(earlier) + _as_line(text), []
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
            top_logprobs=self.task.top_logprobs,
        )

    def _question(self, sample: Sample) -> str:
        text = _filled(self._template, sample)
        is_added = sample.instruction and self._settings.prompt_template is None
        return f"{text}\n\n{sample.instruction}" if is_added else text

    @cached_property
    def _template(self) -> str:
        usual = self.task.likelihood_template if self.task.scores_prompts else self.task.template
        if (given := self._settings.prompt_template) is None:
            return usual
        template = prompt_text(given, self._settings.encoding, "--prompt-template")
        offered = {name for sample in self.samples.values() for name, value in _placeholders(sample).items() if value}
        unused = sorted(offered - {match[1] for match in _PLACEHOLDER.finditer(template)})
        if "question" in unused:
            listed = ", ".join(f"{{{name}}}" for name in sorted(offered))
            raise EvalkitError(f"--prompt-template needs {{question}} in it. This task has: {listed}.")
        for name in unused:
            if f"{{{name}}}" in usual:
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
        if sample.media or sample.images or sample.tools or self.inputs.tools:
            raise EvalkitError("--few-shot gives examples as text, and cannot show audio, images or tool calls.")
        alike, every = self._examples.get(sample.subset, []), self._examples[None]
        candidates = chain(alike, (other for other in every if other.subset != sample.subset and alike is not every))
        others = (e for e in candidates if (e.question, e.values) != (sample.question, sample.values) and not e.images)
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
