"""Grade-school maths."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from evalkit.plugin import Answer, BadRowError, Context, Files, Row, Sample, Score

from ..scorers.cells import text_of
from ..scorers.decimal_commas import DECIMAL_COMMA, notations, with_decimal_points
from ..scorers.numbers import lone_number, score_number, written
from . import columns


def _files(context: Context) -> Files:
    return context.files("openai/gsm8k", "AI-ModelScope/gsm8k")


class Gsm8k(columns.FromRows):
    """GSM8K's word problems, or your own: the final number."""

    template = "{question}\n\nSolve this step by step. End with a line that has #### and then the final number."
    version = 4
    has_data = True

    def load(self, context: Context) -> Iterator[Sample]:
        patterns = ("main/test*", "test*", "*/test", "*/test-*")
        return _samples(list(columns.split(context, _files(context), self._problem, *patterns)), context)

    def examples(self, context: Context) -> Iterator[Sample]:
        patterns = ("main/train*", "train", "*/train", "*/train-*")
        return _samples(list(columns.other_split(context, _files(context), self._problem, *patterns)), context)

    def score(self, answer: Answer, reference: str, details: Any) -> Score:
        notation = list(details or ())
        return score_number(answer, [reference.replace(".", ",") if DECIMAL_COMMA in notation else reference], notation)

    def _problem(self, row: Row) -> Sample:
        """Return a sample whose reference is still as the file has it."""
        asked = columns.asked(row)
        working, marker, last = text_of(self.answer(row)).rpartition("####")
        if lone_number(last) is None:
            raise BadRowError("its answer is not a number, and does not end in #### and a number")
        if self.answer_key(row) == "answer_number" and (working := columns.cell(row, "answer") or ""):
            marker = "\n####"
        solution = re.sub(r"<<[^<>]*>>", "", working) + marker
        return Sample(asked.whole, last, self.subset(row), solution=solution, history=asked.history)


def _samples(problems: list[Sample], context: Context) -> Iterator[Sample]:
    # GSM8K's own answers, which follow ####, group thousands with commas, and need no note of that.
    note = context.note if not all(problem.solution for problem in problems) else lambda _: None
    answers = [[problem.reference.strip()] for problem in problems]
    for problem, notation in zip(problems, notations(problems, answers, note), strict=True):
        number = lone_number(with_decimal_points(problem.reference) if DECIMAL_COMMA in notation else problem.reference)
        assert number is not None
        solution = f"{problem.solution or '####'} {written(number)}"
        yield replace(
            problem, reference=written(number), solution=solution, details=dict.fromkeys(notation, True) or None
        )
