"""Scores the option that a reply chose."""

from typing import Any

from evalkit.plugin import Answer, Score, Scorer

from .letters import chosen


class Letter(Scorer):
    """The chosen option is the right one. A task's file that names it has its rows read as multiple choice."""

    version = 2

    def score(self, answer: Answer, reference: str, details: Any) -> Score:
        """`details` are the options' texts, in the order that they were asked."""
        letter = chosen(answer.text, details, cut_off=answer.cut_off)
        return Score(letter, letter == reference)
