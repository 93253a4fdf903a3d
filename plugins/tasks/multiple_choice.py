"""Questions with lettered options."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from evalkit.plugin import Answer, BadRowError, Context, EvalkitError, Files, Row, Sample, Score, option

from . import columns
from .letters import chosen, letters

_COLUMN = re.compile(r"(?:option|choice|answer)[ _-]?([a-z]|\d{1,3})|([a-z])")
_LETTERED = re.compile(r"\(?([A-Za-z])[.):]\s+(.+)", re.DOTALL)
_MEANINGS = {
    "letter": "a letter",
    "text": "an option's text",
    "index": "a number from 0",
    "position": "a number from 1",
}


@dataclass(frozen=True)
class _Question:
    text: str
    passage: str
    options: list[str]
    subset: str | None
    readings: dict[str, int]  # which option is right, for each format that its answer could be in, likeliest first


def _options(fields: dict[str, Any]) -> tuple[list[str], list[str]]:
    """Their texts, and the names that the file has for them."""
    given = next((columns.structured(fields[key]) for key in ("choices", "options") if fields.get(key)), None)
    if isinstance(given, dict) and isinstance(given.get("text"), list):
        given = dict(zip(given.get("label") or letters(len(given["text"])), given["text"], strict=False))
    if isinstance(given, list) and given and all(isinstance(item, dict) and "text" in item for item in given):
        given = {item.get("label", name): item["text"] for name, item in zip(letters(len(given)), given, strict=True)}
    if given is None:
        found = {m[1] or m[2]: value for key, value in fields.items() if (m := _COLUMN.fullmatch(key))}
        order = sorted(found, key=lambda name: name.zfill(3))
        given = [found[name] for name in order]
        if order and order[0].isalpha() and order != [name.lower() for name in letters(len(order))]:
            raise BadRowError(f"its options' columns ({', '.join(order)}) leave out a letter")
    if not isinstance(given, list | dict):
        raise BadRowError('its options are not a list; write them as ["one", "two"], or in columns A, B and so on')
    pairs = list(given.items() if isinstance(given, dict) else zip(letters(len(given)), given, strict=True))
    while pairs and columns.is_blank(pairs[-1][1]):
        pairs.pop()
    if len(pairs) < 2:
        raise BadRowError('it needs two or more options, in a list named "choices" or in columns A, B and so on')
    if any(value is None for _, value in pairs) or (not fields.get("choices") and any(v == "" for _, v in pairs)):
        raise BadRowError("one of its options is empty")
    texts, names = [columns.text_of(value) for _, value in pairs], [str(name).strip().upper() for name, _ in pairs]
    lettered = [match for text in texts if (match := _LETTERED.fullmatch(text))]
    return [match[2] for match in lettered] if [match[1].upper() for match in lettered] == names else texts, names


def _readings(answer: Any, options: list[str], names: list[str]) -> dict[str, int]:
    text, found = columns.text_of(answer), {}
    lettered = _LETTERED.fullmatch(text)
    if (letter := (lettered[1] if lettered and lettered[2] in options else text).strip("().").upper()) in names:
        found["letter"] = names.index(letter)
    alike = [at for at, o in enumerate(options) if o == text] or [
        at for at, o in enumerate(options) if o.casefold() == text.casefold()
    ]
    if alike and isinstance(answer, str):
        found["text"] = alike[0]
    if re.fullmatch(r"\d{1,4}(\.0)?", text, re.ASCII):
        places = {"index": int(float(text)), "position": int(float(text)) - 1}
        found |= {name: place for name, place in places.items() if 0 <= place < len(options)}
    return found | ({"text": alike[0]} if alike else {})


class MultipleChoice(columns.FromRows):
    """Your own questions, each with any number of options: the chosen letter."""

    template = "{context}\n\n{question}\n\n{choices}\n\nAnswer with the letter of the right option."

    answer_format: Literal["letter", "text", "index", "position"] | None = option(
        None, "How the file gives the right option; index counts from 0, and position from 1. Default: what fits."
    )

    def load(self, context: Context) -> Iterator[Sample]:
        return self._samples(context.read(context.dataset_path(), self._question, columns.QUESTIONS), context)

    def score(self, answer: Answer, reference: str, details: Any) -> Score:
        letter = chosen(answer.text, details, cut_off=answer.cut_off)
        return Score(letter, letter == reference)

    def _question(self, row: Row) -> _Question:
        answer_key = self.answer_key(row, (*columns.ANSWERS, "answerkey", "answer_index"))
        options, names = _options({key: value for key, value in columns.fields(row).items() if key != answer_key})
        readings = _readings(self.answer(row, [answer_key]), options, names)
        if self.answer_format:
            readings = {name: place for name, place in readings.items() if name == self.answer_format}
        if not readings:
            raise BadRowError(f"its answer names none of its {len(options)} options")
        return _Question(columns.question(row), columns.passage(row), options, self.subset(row), readings)

    def _samples(self, rows: Iterable[_Question], context: Context) -> Iterator[Sample]:
        questions = list(rows)
        formats = self._formats(questions, context) if questions else []
        for question in questions:
            if (place := next((question.readings[n] for n in formats if n in question.readings), None)) is None:
                raise EvalkitError(
                    f"The answer to {question.text[:60]!r} counts from 1, and others count from 0. "
                    "Mend it, or give --answer-format."
                )
            labels = letters(len(question.options))
            choices = "\n".join(f"{label}. {text}" for label, text in zip(labels, question.options, strict=True))
            values = {"choices": choices, "context": question.passage}
            yield Sample(question.text, labels[place], question.subset, values, labels, question.options)

    def _formats(self, questions: list[_Question], context: Context) -> list[str]:
        """The one that fits every row, or else those that a row may mix."""
        fitting = [name for name in questions[0].readings if all(name in q.readings for q in questions)]
        for rival in fitting[1:]:
            if any(q.readings[rival] != q.readings[fitting[0]] for q in questions):
                context.note(
                    f"Each answer is read as {_MEANINGS[fitting[0]]}, but could be {_MEANINGS[rival]}. "
                    f"If it is, give --answer-format {rival}."
                )
        return fitting[:1] or ["letter", "text", "index"]


def _files(context: Context) -> Files:
    return context.files("cais/mmlu")


class Mmlu(MultipleChoice):
    """MMLU's 57 subjects, each a subset: the chosen letter."""

    def load(self, context: Context) -> Iterator[Sample]:
        rows = columns.split(context, _files(context), self._question, "all/test*", "test*", "*/test*")
        return self._samples(rows, context)

    def examples(self, context: Context) -> Iterator[Sample]:
        rows = columns.other_split(context, _files(context), self._question, "all/dev*", "dev*", "*/dev*")
        return self._samples(rows, context)
