"""Scorer plugins, with the answers that they are given and the scores that they make."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from .base import Plugin


@dataclass(frozen=True)
class Answer:
    """A reply's first choice, without its reasoning."""

    text: str
    tool_calls: Sequence[Mapping[str, str]] = ()  # each a `name`, and `arguments` as the server wrote them
    cut_off: bool = False  # by the output cap


@dataclass(frozen=True)
class Score:
    prediction: str | None  # None if the reply holds no answer
    value: float  # 1 is right, and none is higher
    weight: float = 1.0  # in the run's mean
    explanation: str | None = None  # why it is not right, for `show --wrong`


# Several scores go by their names, and the first is the headline. Every sample must have the same names.
Scores = Score | Mapping[str, Score]


class Scorer(Plugin):
    """One way to score a reply. A task's file names it, and sets its options."""

    metric: ClassVar[str] = "accuracy"  # what the mean score is called
    version: ClassVar[int] = 1  # stored with each score; raise it when scoring changes
    needs_reference: ClassVar[bool] = True  # a row without an answer is then refused

    def prepare(self, references: list[str], fields: Mapping[str, Any]) -> Any:
        """The JSON that `score` gets as `details`, from a row's right answers and its fields.

        It is called before anything is sent, and may raise `BadRowError`.
        """
        return references

    def score(self, answer: Answer, reference: str, details: Any) -> Scores:
        raise NotImplementedError
