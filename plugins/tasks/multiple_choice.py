"""Questions with lettered options."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any, Literal

from evalkit.plugin import Answer, BadRowError, Context, EvalkitError, Row, Sample, Score, Scores, option

from ..scorers.choice import SEVERAL, Letter
from ..scorers.letters import letters
from ..user_rows import structured, text_of
from . import columns
from .choices import LETTERED, Choices, as_lines, choices_of, split_off

_ANSWERS = (*columns.ANSWERS, "answerkey", "answer_index", "answer_idx")
_SEPARATOR = re.compile(r"\s*(?:[,;|/&+、，；]\s*(?:and )?|\band\b)\s*")
_ASK_FOR_ALL = "More than one option may be right. Give the letters of all that are, separated by commas."
_MEANINGS = {
    "letter": "a letter",
    "text": "an option's text",
    "index": "a number from 0",
    "position": "a number from 1",
}
_NORMALISED, _PLAIN = "normalised accuracy", "plain accuracy"  # lm-evaluation-harness's acc_norm and acc

_TELLING_ROWS = 8  # fewer may all have the answer A by chance
_ROWS_TO_WARN = 20  # from this many on, one place for every right option is no chance


@dataclass(frozen=True)
class Question:
    """A multiple-choice question, before the format of the file's answers is settled."""

    asked: columns.Asked
    choices: Choices
    subset: str | None
    # Which options are right, for each format that its answer could be in, likeliest first.
    readings: dict[str, tuple[int, ...]]
    values: Mapping[str, str] = field(default_factory=dict)  # for the template's other placeholders
    solution: str | None = None
    must_shuffle: bool = False

    @property
    def right(self) -> tuple[int, ...]:
        return next(iter(self.readings.values()))


def _readings(answer: Any, options: list[str], names: list[str]) -> dict[str, tuple[int, ...]]:
    """Return the options that an answer names in each format: one, or else several, as in "AC", "A, C" or a list."""
    if not isinstance(answer, list) and (one := _readings_of_one(answer, options, names)):
        return {name: (place,) for name, place in one.items()}
    if not isinstance(parts := structured(answer), list):
        text = text_of(answer)
        # A word in lower case, such as "bad", is no list of letters.
        parts = re.findall("[A-Z]", text) if re.fullmatch("[A-Z ]+", text) else _SEPARATOR.split(text)
    each = [_readings_of_one(part, options, names) for part in parts]
    formats = [name for name in _MEANINGS if each and all(name in readings for readings in each)]
    formats.sort(key=lambda name: list(each[0]).index(name))
    places = {name: tuple(sorted({readings[name] for readings in each})) for name in formats}
    return {name: right for name, right in places.items() if len(right) == len(parts)}


def _readings_of_one(answer: Any, options: list[str], names: list[str]) -> dict[str, int]:
    text, readings = text_of(answer), {}
    lettered = LETTERED.fullmatch(text)
    if (letter := (lettered[1] if lettered and lettered[2] in options else text).strip("().").upper()) in names:
        readings["letter"] = names.index(letter)
    alike = [at for at, option in enumerate(options) if option == text]
    alike = alike or [at for at, option in enumerate(options) if option.casefold() == text.casefold()]
    if alike and isinstance(answer, str):
        readings["text"] = alike[0]
    if re.fullmatch(r"\d{1,4}(\.0)?", text, re.ASCII):
        places = {"index": int(float(text)), "position": int(float(text)) - 1}
        readings |= {name: place for name, place in places.items() if 0 <= place < len(options)}
    return readings | ({"text": alike[0]} if alike else {})


def _score_likeliest(answer: Answer, reference: str) -> dict[str, Score]:
    """Return whether the right option is the likeliest for each of its characters, and whether it is so as a whole."""
    if not answer.likelihoods:
        return dict.fromkeys([_NORMALISED, _PLAIN], Score(None, 0))

    def likeliest(values: list[float], what: str) -> Score:
        by_letter = dict(zip(letters(len(values)), values, strict=True))
        chosen = max(by_letter, key=by_letter.__getitem__)
        listed = ", ".join(f"{letter} {value:.3f}" for letter, value in by_letter.items())
        return Score(chosen, chosen == reference, explanation=f"{what}: {listed}")

    means = [each.logprob / max(1, len(each.text.removeprefix(" "))) for each in answer.likelihoods]
    return {
        _NORMALISED: likeliest(means, "log probability per character"),
        _PLAIN: likeliest([each.logprob for each in answer.likelihoods], "log probability"),
    }


class MultipleChoice(columns.FromRows):
    """Your own questions, each with any number of options: the chosen letter, or the set of them."""

    template = "{context}\n\n{question}\n\n{choices}\n\nAnswer with the letter of the right option."
    likelihood_template = "{context}\n\nQuestion: {question}\nAnswer:"
    version = 4

    likelihood: bool | None = option(
        None,
        "Have the server score each option, and take the likeliest. Default: only in hellaswag and arc.",
        roles=("workload",),
    )
    choices_column: str | None = option(
        None,
        "The column with the options. Default: choices, a name like it, or columns A, B and so on.",
        metavar="NAME",
    )
    answer_format: Literal["letter", "text", "index", "position"] | None = option(
        None, "How the file gives the right option; index counts from 0, and position from 1. Default: what fits."
    )

    @property
    def scores_prompts(self) -> bool:
        return bool(self.likelihood)

    def load(self, context: Context) -> Iterator[Sample]:
        return self.as_samples(self.settled(list(columns.read(context, self.question)), context), context)

    def score(self, answer: Answer, reference: str, details: Any) -> Scores:
        return _score_likeliest(answer, reference) if self.likelihood else Letter().score(answer, reference, details)

    def question(self, row: Row) -> Question:
        asked = self.asked(row)
        has_answer = self.answer_column or any(name in columns.fields(row) for name in _ANSWERS)
        choices = choices_of(row, self.choices_column, self.answer_key(row, _ANSWERS) if has_answer else None)
        if choices is None:
            if (parts := split_off(asked.question)) is None:
                missing = row.missing("choices", "--choices-column")
                raise BadRowError(f"{missing}; for questions without options, use --task qa")
            asked, choices = asked._replace(question=parts[0]), parts[1]
        if choices.marked and not self.answer_column:
            return Question(asked, choices, self.subset(row), {"letter": choices.marked})
        answer = self.answer(row, _ANSWERS)
        readings = _readings(answer, choices.texts, choices.names)
        if self.answer_format:
            readings = {name: place for name, place in readings.items() if name == self.answer_format}
        if not readings:
            shown = (str(answer) if isinstance(answer, list) else text_of(answer))[:40]
            raise BadRowError(f"its answer {shown!r} names none of its {len(choices.texts)} options")
        return Question(asked, choices, self.subset(row), readings)

    def settled(self, questions: Sequence[Question], context: Context) -> list[Question]:
        """Return the questions, each with its answer read in the format that fits the whole file."""
        formats, settled = self._formats(questions, context) if questions else [], []
        for question in questions:
            if (name := next((name for name in formats if name in question.readings), None)) is None:
                raise EvalkitError(
                    f"The answer to {question.asked.question[:60]!r} counts from 1, and others count from 0. "
                    "Fix it, or give --answer-format."
                )
            settled.append(replace(question, readings={name: question.readings[name]}))
        return settled

    def as_samples(self, questions: Sequence[Question], context: Context) -> Iterator[Sample]:
        if len(questions) >= _ROWS_TO_WARN and len({question.right for question in questions}) == 1:
            context.note(
                "The right option has the same place in every row, so a model that favours it scores too high."
            )
        if relettered := [question for question in questions if question.choices.are_relettered]:
            names = relettered[0].choices.names
            context.note(
                f"In {len(relettered):,} of {len(questions):,} rows the options get new letters: those of "
                f"{relettered[0].asked.question[:60]!r} are {', '.join(names)} in the file, and are asked as "
                f"{', '.join(letters(len(names)))}. The answer follows, but a letter inside an option's text does not."
            )
        # Every question is then asked alike, or the wording would give away how many options are right.
        has_several = any(len(question.right) > 1 for question in questions)
        if has_several and self.likelihood:
            raise EvalkitError("Some rows have several right options, and only one is likeliest. Give --no-likelihood.")
        for question in questions:
            options = question.choices.texts
            labels, values = letters(len(options)), {**question.values, "choices": as_lines(options)}
            right = ", ".join(labels[place] for place in question.right)
            sample = question.asked.sample_in_context(right, question.subset, values, solution=question.solution)
            if has_several:  # no one label is then the answer, so --constrain cannot ask for it
                values = {**sample.values, "labels": ", ".join(labels)}
                yield replace(sample, values=values, details={SEVERAL: options}, instruction=_ASK_FOR_ALL)
            else:
                continuations = [f" {text}" for text in options] if self.likelihood else []
                yield replace(sample, labels=labels, details=options, continuations=continuations)

    def _formats(self, questions: Sequence[Question], context: Context) -> list[str]:
        """Return the answer format that fits every row, or else those that a row may mix."""
        fitting = [name for name in questions[0].readings if all(name in q.readings for q in questions)]
        for rival in fitting[1:]:
            if any(q.readings[rival] != q.readings[fitting[0]] for q in questions):
                context.note(
                    f"Each answer is read as {_MEANINGS[fitting[0]]}, but could be {_MEANINGS[rival]}. "
                    f"If it is, give --answer-format {rival}."
                )
        return fitting[:1] or ["letter", "text", "index"]


def shuffled_if_needed(questions: Sequence[Question], context: Context) -> list[Question]:
    """Shuffle the options if the right one is always first. The order follows from the seed and the question alone."""
    always_first = len(questions) >= _TELLING_ROWS and all(question.right == (0,) for question in questions)
    if always_first and not all(question.must_shuffle for question in questions):
        context.note("The right option is the first in every row, so the options are shuffled, by --seed.")
    seed = context.shape_random.getrandbits(64)
    return [_shuffled(question, seed) if always_first or question.must_shuffle else question for question in questions]


def _shuffled(question: Question, seed: int) -> Question:
    texts = question.choices.texts
    order = Random(f"{seed} {question.asked.question} {sorted(texts)}").sample(range(len(texts)), len(texts))
    choices = Choices([texts[place] for place in order], letters(len(texts)), ())
    right = tuple(sorted(map(order.index, question.right)))
    # A worked solution names the letters that the options had before.
    return replace(question, choices=choices, readings={"letter": right}, solution=None)
