"""Tasks that a file declares, a user's own and the built-in ones that need no code, and the keys of such a file."""

import json
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

from evalkit.plugin import (
    Answer,
    BadRowError,
    Context,
    EvalkitError,
    Files,
    Options,
    Row,
    Sample,
    Score,
    Scorer,
    Scores,
    Task,
    find_scorer,
    option,
    suggest,
)

from ..scorers.decimal_commas import notations
from ..scorers.numbers import as_details
from ..user_rows import is_blank, text_of
from . import columns
from .choices import with_wrong_answers
from .columns import key_of
from .multiple_choice import MultipleChoice, Question, shuffled_if_needed

_JUDGE, _LETTER = "judge", "letter"
_HUB = "hf:"
_ASK_FOR_A_LETTER = MultipleChoice.template.partition("{question}")[2].strip()
_PLACEHOLDER = re.compile(r"(\\[A-Za-z]+)?\{(\w+)\}")  # after a LaTeX command, as in \boxed{x}, it is only text
_BUILT_IN_PLACEHOLDERS = ("question", "context", "choices", "labels")
# Flags whose default a file may set. One that is passed around must not be able to choose a server, or to run code.
_FLAGS = (
    *("prompt_column", "answer_column", "choices_column", "answer_format", "encoding", "skip_bad_rows"),
    *("image_column", "likelihood"),
    *("few_shot", "samples", "max_tokens", "temperature", "top_p", "stop", "judge_rubric"),
)

T = TypeVar("T", Sample, Question)
_TEST_SPLIT = ("test*", "*/test*")
_ANSWERS = (*columns.ANSWERS, "correct answer", "solution")


class Declaration(Options):
    """The contents of a task's file. Its options are the file's keys, and are never flags."""

    description: str = option("")
    dataset_path: str | None = option(None)
    modelscope_id: str | None = option(None)
    files: tuple[str, ...] = option(())
    example_files: tuple[str, ...] = option(())
    prompt_template: str | None = option(None)
    likelihood_template: str | None = option(None)
    subset_column: str | None = option(None)
    solution_column: str | None = option(None)
    wrong_columns: tuple[str, ...] = option(())
    unused_columns: tuple[str, ...] = option(())
    shuffle: bool = option(True)
    scorers: Any = option(None)
    flags: dict[str, Any] = option({})

    @classmethod
    def of(cls, keys: Mapping[str, Any], folder: Path) -> Self:
        task_keys = [name for name in cls.declared() if name != "flags"]
        if unknown := [name for name in keys if name not in (*task_keys, *_FLAGS)]:
            hint = suggest(unknown[0], [*task_keys, *_FLAGS]) or f" It may have: {', '.join([*task_keys, *_FLAGS])}."
            raise EvalkitError(f"There is no key {unknown[0]}.{hint}")
        made = cls.build({**keys, "flags": None})
        made.flags.update({name: keys[name] for name in _FLAGS if name in keys})
        if made.dataset_path and not made.hub:
            made.flags["dataset_path"] = str(folder / Path(made.dataset_path).expanduser())
        if str(made.flags.get("judge_rubric")).startswith("@"):
            raise EvalkitError("Write the judge_rubric in the file itself, without an @.")
        if (made.flags.get("likelihood") or made.likelihood_template) and _LETTER not in made.named_scorers:
            raise EvalkitError('Only options have a likelihood. Write: scorers = ["letter"].')
        made.check_template()
        return made

    @property
    def hub(self) -> str | None:
        path = self.dataset_path or ""
        return path.removeprefix(_HUB) if path.startswith(_HUB) else None

    @cached_property
    def named_scorers(self) -> dict[str, dict[str, Any]]:
        """Each scorer's options, by its name."""
        by_name: dict[str, dict[str, Any]] = {}
        for item in self.scorers if isinstance(self.scorers, list) else [self.scorers]:
            options = dict(item) if isinstance(item, dict) else {"name": item}
            name = options.pop("name", None)
            if not isinstance(name, str) or name in by_name:
                raise EvalkitError('It needs its scorers, each named once, such as: scorers = ["exact", "f1"].')
            by_name[name] = options
        if not by_name:
            raise EvalkitError('Its list of scorers is empty. Name one, such as: scorers = ["exact"].')
        if _LETTER in by_name and by_name.keys() - {_LETTER, _JUDGE}:
            raise EvalkitError("The scorer letter reads the rows as multiple choice, so it goes with no other.")
        return by_name

    @cached_property
    def local_scorers(self) -> dict[str, Scorer]:
        """The scorers other than the judge. They score each reply as it arrives."""
        return {name: find_scorer(name, **options) for name, options in self.named_scorers.items() if name != _JUDGE}

    @property
    def scoring_version(self) -> str:
        """The version that is stored with each score. It changes with the scorers, their options and their versions."""
        described = [
            f"{name}.{scorer.version}" + (json.dumps(scorer.changed(), sort_keys=True) if scorer.changed() else "")
            for name, scorer in self.local_scorers.items()
        ]
        return "+".join(described) or "1"

    @cached_property
    def columns(self) -> list[str]:
        """The template's placeholders that stand for a column."""
        placeholders = _PLACEHOLDER.finditer(f"{self.prompt_template} {self.likelihood_template}")
        return list(dict.fromkeys(m[2] for m in placeholders if not m[1] and m[2] not in _BUILT_IN_PLACEHOLDERS))

    def check_template(self) -> None:
        template = self.prompt_template or self.likelihood_template
        if template is None:
            return
        is_read = self.prompt_template and not self.flags.get("likelihood")  # and not only followed by each option
        if _LETTER in self.named_scorers and is_read and "{choices}" not in template:
            raise EvalkitError("Its prompt_template needs {choices}, or the model is not shown the options.")
        if "{question}" in template:
            return
        if not self.columns:
            raise EvalkitError("Its prompt_template needs {question}, or a column's name in braces.")
        asked = key_of(self.flags.setdefault("prompt_column", self.columns[0]))
        if asked not in map(key_of, self.columns):
            raise EvalkitError(f"Its prompt_template needs {{question}}, or the model is not shown {asked}.")


def _with_context(template: str) -> str:
    """Return a template with a place for a row's passage. Where there is none, that leaves no trace."""
    return template if "{context}" in template else f"{{context}}\n\n{template}"


class _Declared(columns.FromRows):
    declaration: ClassVar[Declaration]

    def subset(self, row: Row, but: str = "") -> str | None:
        """Return a row's subset, by the declared column unless this copy of a public set lacks it."""
        declared = columns.cell(row, self.declaration.subset_column)
        return declared if declared and not self.subset_column else super().subset(row, but)

    def check(self) -> None:
        for scorer in self.declaration.local_scorers.values():
            scorer.check()

    def leaves_out(self, column: str) -> bool:
        return self._is_unused(column) or super().leaves_out(column)

    def _is_unused(self, column: str) -> bool:
        return any(fnmatchcase(column, key_of(pattern)) for pattern in self.declaration.unused_columns)

    def _asked_rows(self, context: Context, parse: Callable[[Row], T]) -> list[T]:
        declared = self.declaration
        try:
            if declared.hub or declared.files:
                rows = list(columns.split(context, self._files(context), parse, *(declared.files or _TEST_SPLIT)))
            else:
                rows = list(columns.read(context, parse))
        except EvalkitError as error:
            # A template without {question} sets --prompt-column, so the reader would blame that flag for a typo in it.
            name = declared.flags.get("prompt_column")
            if isinstance(error.__cause__, BadRowError) and name in declared.columns:
                default = f"That flag defaults to {{{name}}} in the task's prompt_template."
                raise EvalkitError(f"{error}\n{default}") from None
            raise
        if declared.subset_column and not any(row.subset for row in rows):
            context.note(f"No row has a column {declared.subset_column}, so there are no scores by subset.")
        return rows

    def _example_rows(self, context: Context, parse: Callable[[Row], T]) -> list[T]:
        patterns = self.declaration.example_files
        return list(columns.other_split(context, self._files(context), parse, *patterns)) if patterns else []

    def _files(self, context: Context) -> Files:
        return context.files(self.declaration.hub or str(context.dataset_path()), self.declaration.modelscope_id)

    def _template_values(self, row: Row) -> dict[str, str]:
        """Take the template's columns out of the row, so that none is also sent as the question's passage."""
        fields, values = columns.fields(row), {}
        answer_names = [self.answer_column] if self.answer_column else [n for n in _ANSWERS if n in fields][:1]
        for name in self.declaration.columns:
            key = key_of(name)
            if key not in fields:
                raise BadRowError(f"{row.missing(key)}, and the task's prompt_template has {{{name}}}")
            if key in map(key_of, answer_names):
                raise BadRowError(f"the task's prompt_template has {{{name}}}, which would show the model the answer")
            value = fields[key]
            if isinstance(value, list | dict):
                values[name] = json.dumps(value, ensure_ascii=False)
            else:
                values[name] = "" if is_blank(value) else text_of(value)
        for name, value in values.items():
            if value != str(row.prompt()).strip():
                fields[key_of(name)] = None
        for name in filter(self._is_unused, fields):
            fields.get(name)  # the reader names only the fields that nothing has read
        return values


class _Answering(_Declared):
    """A declared task whose replies are free text, for any scorers but `letter`."""

    @property
    def metric(self) -> str:
        return next((scorer.metric for scorer in self.declaration.local_scorers.values()), "accuracy")

    def load(self, context: Context) -> Iterator[Sample]:
        samples = self._asked_rows(context, self._sample)
        for name in self.declaration.local_scorers.keys() & {"number", "math"}:
            # In a formula a comma separates values, so those answers say nothing of the notation.
            answers: list[list[str]] = [sample.details[name] if name == "number" else [] for sample in samples]
            for sample, notation in zip(samples, notations(samples, answers, context.note), strict=True):
                sample.details[name] = as_details(sample.details[name], notation)
        return iter(samples)

    def examples(self, context: Context) -> Iterator[Sample]:
        return iter(self._example_rows(context, self._sample))

    def score(self, answer: Answer, reference: str, details: Any) -> Scores:
        scorers, by_metric = self.declaration.local_scorers, dict[str, Score]()
        for name, scorer in scorers.items():
            if name not in details:
                raise EvalkitError(f"the scorer {name} is new, and must read the rows. Give --dataset-path.")
            scores = scorer.score(answer, reference, details[name])
            if len(scorers) == 1:
                return scores
            if isinstance(scores, Mapping):
                by_metric |= {f"{name}: {metric}": score for metric, score in scores.items()}
            else:
                by_metric[name] = scores
        return by_metric

    def _sample(self, row: Row) -> Sample:
        values, scorers = self._template_values(row), self.declaration.local_scorers
        asked, references = self.asked(row), self._references(row)
        if asked.images and self.needs_judge and not references:
            raise BadRowError("it has an image, which the judge is not shown, so it needs an answer to go by")
        subset = self.subset(row)
        details = {name: scorer.prepare(references, columns.fields(row)) for name, scorer in scorers.items()}
        solution = columns.cell(row, self.declaration.solution_column) or next(iter(references), None)
        return asked.sample_in_context(" | ".join(references), subset, values, details=details, solution=solution)

    def _references(self, row: Row) -> list[str]:
        if any(scorer.needs_reference for scorer in self.declaration.local_scorers.values()):
            return self.accepted_answers(row, _ANSWERS)
        fields = columns.fields(row)
        has_column = self.answer_column or any(name in fields for name in _ANSWERS)
        if self.needs_judge and has_column and not is_blank(fields[self.answer_key(row, _ANSWERS)]):
            return self.accepted_answers(row, _ANSWERS)
        return []


class _Choosing(_Declared, MultipleChoice):
    """A declared task whose scorer is `letter`, and whose rows are therefore read as multiple choice."""

    def load(self, context: Context) -> Iterator[Sample]:
        return self._lettered(self._asked_rows(context, self._declared_question), context)

    def examples(self, context: Context) -> Iterator[Sample]:
        return self._lettered(self._example_rows(context, self._declared_question), context)

    def _lettered(self, questions: Sequence[Question], context: Context) -> Iterator[Sample]:
        settled = self.settled(questions, context)
        if self.declaration.shuffle or self.declaration.wrong_columns:
            settled = shuffled_if_needed(settled, context)
        return self.as_samples(settled, context)

    def _declared_question(self, row: Row) -> Question:
        values, wrong = self._template_values(row), self.declaration.wrong_columns
        if any(key_of(name) in columns.fields(row) for name in wrong):
            choices = with_wrong_answers(row, self.answer(row, _ANSWERS), wrong)
            question = Question(self.asked(row), choices, self.subset(row), {"letter": (0,)}, must_shuffle=True)
        else:
            question = self.question(row)
        return replace(question, values=values, solution=columns.cell(row, self.declaration.solution_column))


class TaskFile(Task):
    """Your own task, without Python: give its TOML or YAML file, as in --task my_task.toml."""

    @classmethod
    def declare(cls, keys: Mapping[str, Any], folder: Path) -> type[Task]:
        """Return the task that a file's keys describe. Its paths start from `folder`."""
        declaration = Declaration.of(keys, folder)
        base = _Choosing if _LETTER in declaration.named_scorers else _Answering
        template = given = declaration.prompt_template
        if not template or (base is _Choosing and "{choices}" not in template):  # a written letter needs the options
            template = f"{given}\n\n{_ASK_FOR_A_LETTER}" if given else base.template
        attributes = {
            "__doc__": declaration.description or cls.__doc__,
            "__module__": __name__,
            "declaration": declaration,
            "defaults": declaration.flags,
            "template": _with_context(template),
            "likelihood_template": _with_context(declaration.likelihood_template or given or base.likelihood_template),
            "is_slow": any(scorer.is_slow for scorer in declaration.local_scorers.values()),
            "version": MultipleChoice.version if base is _Choosing else declaration.scoring_version,
            "needs_judge": _JUDGE in declaration.named_scorers,
            "has_own_score": bool(declaration.local_scorers),
            "has_data": declaration.dataset_path is not None,
        }
        return type("DeclaredTask", (base,), attributes)

    def load(self, context: Context) -> Iterator[Sample]:
        raise EvalkitError("Name the file itself, as in --task my_task.toml.")


def _built_in(name: str) -> type[Task]:
    file = Path(__file__).with_name("files") / f"{name}.toml"
    return TaskFile.declare(tomllib.loads(file.read_text("utf-8")), file.parent)


Aime = _built_in("aime")
Arc = _built_in("arc")
ArcEasy = _built_in("arc_easy")
CEval = _built_in("ceval")
FreeForm = _built_in("free_form")
Gpqa = _built_in("gpqa")
IfEval = _built_in("ifeval")
Math500 = _built_in("math500")
Mmlu = _built_in("mmlu")
MmluPro = _built_in("mmlu_pro")
