"""Tasks that a file declares: a user's own, and the built-in ones that need no code."""

import json
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from evalkit.plugin import Answer, BadRowError, Context, EvalkitError, Files, Row, Sample, Score, Scores, Task

from ..scorers.cells import is_blank, text_of
from ..scorers.decimal_commas import notations
from ..scorers.numbers import as_details
from . import columns
from .choices import with_wrong_answers
from .declaration import JUDGE, LETTER, Declaration
from .multiple_choice import MultipleChoice, Question, shuffled_if_needed

T = TypeVar("T")
_TEST_SPLIT = ("test*", "*/test*")
_ANSWERS = (*columns.ANSWERS, "correct answer", "solution")


class _Declared(columns.FromRows):
    declaration: ClassVar[Declaration]

    def subset(self, row: Row, but: str = "") -> str | None:
        """Return a row's subset, by the declared column unless this copy of a public set lacks it."""
        declared = columns.cell(row, self.declaration.subset_column)
        return declared if declared and not self.subset_column else super().subset(row, but)

    def _asked_rows(self, context: Context, parse: Callable[[Row], T]) -> list[T]:
        declared = self.declaration
        try:
            if declared.hub or declared.files:
                return list(columns.split(context, self._files(context), parse, *(declared.files or _TEST_SPLIT)))
            return list(columns.read(context, parse))
        except EvalkitError as error:
            # A template without {question} sets --prompt-column, so the reader would blame that flag for a typo in it.
            name = declared.flags.get("prompt_column")
            if isinstance(error.__cause__, BadRowError) and name in declared.columns:
                raise EvalkitError(
                    f"{error}\nThat flag defaults to {{{name}}} in the task's prompt_template."
                ) from None
            raise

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
            key = columns.key_of(name)
            if key not in fields:
                raise BadRowError(f"{row.missing(key)}, and the task's prompt_template has {{{name}}}")
            if key in map(columns.key_of, answer_names):
                raise BadRowError(f"the task's prompt_template has {{{name}}}, which would show the model the answer")
            value = fields[key]
            if isinstance(value, list | dict):
                values[name] = json.dumps(value, ensure_ascii=False)
            else:
                values[name] = "" if is_blank(value) else text_of(value)
        for name, value in values.items():
            if value != str(row.prompt()).strip():
                fields[columns.key_of(name)] = None
        for name in fields:
            if any(fnmatchcase(name, columns.key_of(pattern)) for pattern in self.declaration.unused_columns):
                fields.get(name)  # the reader names only the fields that nothing has read
        return values

    def _note_missing_subsets(self, samples: Sequence[Sample], context: Context) -> None:
        if (column := self.declaration.subset_column) and not any(sample.subset for sample in samples):
            context.note(f"No row has a column {column}, so there are no scores by subset.")


class _Answering(_Declared):
    """Its replies are free text, for any scorers but `letter`."""

    @property
    def metric(self) -> str:
        return next((scorer.metric for scorer in self.declaration.local_scorers.values()), "accuracy")

    def load(self, context: Context) -> Iterator[Sample]:
        samples = self._asked_rows(context, self._sample)
        self._note_missing_subsets(samples, context)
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
        asked, references = columns.asked(row), self._references(row)
        return Sample(
            asked.question,
            " | ".join(references),
            self.subset(row),
            {**values, "context": asked.passage},
            details={name: scorer.prepare(references, columns.fields(row)) for name, scorer in scorers.items()},
            solution=columns.cell(row, self.declaration.solution_column) or next(iter(references), None),
            history=asked.history,
        )

    def _references(self, row: Row) -> list[str]:
        if any(scorer.needs_reference for scorer in self.declaration.local_scorers.values()):
            return self.accepted_answers(row, _ANSWERS)
        fields = columns.fields(row)
        has_column = self.answer_column or any(name in fields for name in _ANSWERS)
        if self.needs_judge and has_column and not is_blank(fields[self.answer_key(row, _ANSWERS)]):
            return self.accepted_answers(row, _ANSWERS)
        return []


class _Choosing(_Declared, MultipleChoice):
    def load(self, context: Context) -> Iterator[Sample]:
        samples = self._lettered(self._asked_rows(context, self._declared_question), context)
        self._note_missing_subsets(samples, context)
        return iter(samples)

    def examples(self, context: Context) -> Iterator[Sample]:
        return iter(self._lettered(self._example_rows(context, self._declared_question), context))

    def _lettered(self, questions: Sequence[Question], context: Context) -> list[Sample]:
        settled = self.settled(questions, context)
        if self.declaration.shuffle or self.declaration.wrong_columns:
            settled = shuffled_if_needed(settled, context)
        return list(self.as_samples(settled, context))

    def _declared_question(self, row: Row) -> Question:
        values, wrong = self._template_values(row), self.declaration.wrong_columns
        if any(columns.key_of(name) in columns.fields(row) for name in wrong):
            choices = with_wrong_answers(row, self.answer(row, _ANSWERS), wrong)
            question = Question(columns.asked(row), choices, self.subset(row), {"letter": (0,)}, must_shuffle=True)
        else:
            question = self.question(row)
        return replace(question, values=values, solution=columns.cell(row, self.declaration.solution_column))


class TaskFile(Task):
    """Your own task, without Python: give its TOML or YAML file, as in --task my_task.toml."""

    @classmethod
    def declare(cls, keys: Mapping[str, Any], folder: Path) -> type[Task]:
        """Return the task that a file's keys describe. Its paths start from `folder`."""
        declaration = Declaration.of(keys, folder)
        base = _Choosing if LETTER in declaration.named_scorers else _Answering
        attributes = {
            "__doc__": declaration.description or cls.__doc__,
            "__module__": __name__,
            "declaration": declaration,
            "defaults": declaration.flags,
            "template": declaration.whole_template(base.template),
            "version": MultipleChoice.version if base is _Choosing else declaration.scoring_version,
            "needs_judge": JUDGE in declaration.named_scorers,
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
CEval = _built_in("ceval")
FreeForm = _built_in("free_form")
Gpqa = _built_in("gpqa")
IfEval = _built_in("ifeval")
Math500 = _built_in("math500")
Mmlu = _built_in("mmlu")
MmluPro = _built_in("mmlu_pro")
