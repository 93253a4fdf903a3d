"""Scorer plugins, with the answers that they are given and the scores that they make."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from .base import Plugin


@dataclass(frozen=True)
class Answer:
    """A reply's first choice, without its reasoning."""

    text: str
    tool_calls: Sequence[Mapping[str, str]] = ()  # each has a `name`, and `arguments` as the server wrote them
    cut_off: bool = False  # whether the reply stopped at `max_tokens`


@dataclass(frozen=True)
class Score:
    """The score of one answer."""

    prediction: str | None  # the answer extracted from the reply, or None if it has none
    value: float  # 1 is correct, and is the maximum
    weight: float = 1.0  # its weight in the run's mean
    explanation: str | None = None  # why the answer is wrong, for `show --wrong`


# One score, or several by name, of which the first is the main one. Every sample must have the same names.
Scores = Score | Mapping[str, Score]


class Scorer(Plugin):
    """A way to score replies. A task's TOML or YAML file selects it by name, and sets its options."""

    metric: ClassVar[str] = "accuracy"  # what the mean score is called
    version: ClassVar[int] = 1  # stored with each score; raise it when scoring changes
    needs_reference: ClassVar[bool] = True  # whether a row without a reference answer is an error

    def prepare(self, references: list[str], fields: Mapping[str, Any]) -> Any:
        """Turn a row's reference answers and fields into the JSON value that `score` gets as `details`.

        It is called before any request is sent, and may raise `BadRowError`.
        """
        return references

    def score(self, answer: Answer, reference: str, details: Any) -> Scores:
        """Score an answer. `details` is what `prepare` returned for its row."""
        raise NotImplementedError
