"""Questions with answers in free text."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

from evalkit.plugin import Answer, BadRowError, Context, Row, Sample, Score, option

from ..scorers.amounts import SCALES
from ..scorers.decimal_commas import has_decimal_commas
from ..scorers.expressions import EXPRESSION, tidied
from ..scorers.numbers import lone_number, score_number
from ..scorers.words import places, words
from . import columns

_ARTICLES = ("a", "an", "the")
_A_AS_ARTICLE = re.compile(r"\ba (?=\w)|(?:^|(?<=[.!?:] ))A (?!(?:is|and|or)\b)(?=\w)", re.MULTILINE)
_CHANGES_A_NUMBER = re.compile(rf"[\^√π]|\\(?:frac|sqrt|pi)|\d(?:{SCALES})")


def _essence(text: str) -> list[str]:
    """Without an opening article. An answer of punctuation alone is kept as it is."""
    found = words(text) or text.split()
    return found[1:] if len(found) > 1 and found[0] in _ARTICLES else found


def _f1(text: str, reference: str) -> float:
    said, right = (Counter([w for w in _essence(t) if w not in _ARTICLES] or _essence(t)) for t in (text, reference))
    return 2 * (said & right).total() / (said.total() + right.total())


def _contains(text: str, reference: str) -> bool:
    if not words(reference):
        return reference in text
    right = _essence(reference)
    if right == ["a"]:
        text = _A_AS_ARTICLE.sub("", text)
    if not places(right, words(text)):
        return False
    if not re.fullmatch(r"-?[\d.]+", " ".join(right)):
        return True
    # 2^10 and 10 million have the word 10 in them, but are other numbers.
    plain = EXPRESSION.sub(lambda found: " " if _CHANGES_A_NUMBER.search(found[0]) else found[0], tidied(text))
    return bool(places(right, words(plain)))


class QuestionsAndAnswers(columns.FromRows):
    """Your own questions, each with one right answer or a list of them."""

    template = "{context}\n\n{question}"
    version = 2

    match: Literal["exact", "contains", "number", "regex", "f1"] = option(
        "exact", "How a reply is held against the answer. With regex, the answer is the pattern."
    )

    @property
    def metric(self) -> str:
        return "F1" if self.match == "f1" else "accuracy"

    def load(self, context: Context) -> Iterator[Sample]:
        samples = list(columns.read(context, self._sample))
        answers = [right for sample in samples for right in sample.details]
        if self.match == "number" and has_decimal_commas(answers, context.note):
            return (replace(sample, details={"decimal_comma": sample.details}) for sample in samples)
        return iter(samples)

    def score(self, answer: Answer, reference: str, details: Any) -> Score:
        decimal_comma = isinstance(details, dict)
        text, accepted = answer.text, self._checked(details["decimal_comma"] if decimal_comma else details)
        if self.match == "number":
            return score_number(answer, accepted, decimal_comma=decimal_comma)
        if not text:
            return Score(None, 0)
        if self.match == "regex":
            found = next(filter(None, (re.search(pattern, text) for pattern in accepted)), None)
            return Score(found[0] if found else text, found is not None)
        if self.match == "f1":
            return Score(text, max(_f1(text, right) for right in accepted))
        if self.match == "contains":
            return Score(text, any(_contains(text, right) for right in accepted))
        return Score(text, _essence(text) in map(_essence, accepted))

    def _checked(self, accepted: list[str]) -> list[str]:
        for right in accepted:
            if self.match == "number" and lone_number(right) is None:
                raise BadRowError(f"its answer {right[:40]!r} is not one number, which --match number needs")
            if self.match == "regex":
                try:
                    re.compile(right)
                except (re.error, OverflowError, RecursionError) as error:
                    raise BadRowError(f"its answer {right[:40]!r} is not a regular expression ({error})") from None
        return accepted

    def _sample(self, row: Row) -> Sample:
        asked, given = columns.asked(row), self.answer(row)
        if self.answer_key(row).rpartition(".")[2] == "answers":  # in any other column, text in brackets is text
            given = columns.structured(given)
        given = given.get("text") if isinstance(given, dict) else given  # as in SQuAD
        listed = given if isinstance(given, list) else [given]
        listed = [each.get("text", each) if isinstance(each, dict) else each for each in listed]
        if not (accepted := list(dict.fromkeys(columns.text_of(a) for a in listed if not columns.is_blank(a)))):
            if not listed:
                raise BadRowError(
                    "its list of answers is empty, as for SQuAD 2's unanswerable questions; these are not scored, "
                    "so a score without them covers only the questions that have an answer"
                )
            raise BadRowError("it has no answer")
        return Sample(
            asked.question,
            " | ".join(accepted),
            self.subset(row),
            {"context": asked.passage},
            details=self._checked(accepted),
            solution=accepted[0],
            history=asked.history,
        )
