"""Grade-school maths."""

import re
from collections.abc import Iterator
from typing import Any

from evalkit.plugin import Answer, BadRowError, Context, Files, Row, Sample, Score

from . import columns
from .numbers import lone_number, score_number, written


def _files(context: Context) -> Files:
    return context.files("openai/gsm8k", "AI-ModelScope/gsm8k")


class Gsm8k(columns.FromRows):
    """GSM8K's word problems, or your own: the final number."""

    template = "{question}\n\nSolve this step by step. End with a line that has #### and then the final number."

    def load(self, context: Context) -> Iterator[Sample]:
        return columns.split(context, _files(context), self._sample, "main/test*", "test*", "*/test")

    def examples(self, context: Context) -> Iterator[Sample]:
        return columns.other_split(context, _files(context), self._sample, "main/train*", "train", "*/train")

    def score(self, answer: Answer, reference: str, details: Any) -> Score:
        return score_number(answer, [reference])

    def _sample(self, row: Row) -> Sample:
        working, _, last = columns.text_of(self.answer(row)).rpartition("####")
        if (number := lone_number(last)) is None:
            raise BadRowError("its answer is not a number, and does not end in #### and a number")
        solution = re.sub(r"<<[^<>]*>>", "", working) + f"#### {written(number)}"
        return Sample(columns.question(row), written(number), self.subset(row), solution=solution)
