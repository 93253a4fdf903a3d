"""What a planner is, and the simplest one."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from typing import TypeVar

from ...analysis.run import Run
from ..step import Step

T = TypeVar("T")
# It yields steps, is sent the summary of each, and may return a conclusion.
Planner = Generator[Step, Run, T]
Note = Callable[[str], None]


class CutShort(Exception):
    """Thrown into a planner when its step was interrupted or aborted. It may still return a conclusion."""

    def __init__(self, run: Run | None) -> None:
        self.run = run  # None if the step never began


class CannotJudge(CutShort):
    """Raised within a search that could judge no load. Unlike a step that was cut short, it ends only that search."""


def repeats(step: Step, count: int) -> Planner[list[Run]]:
    """Run a step `count` times, and return its runs."""
    runs = []
    for repeat in range(count):
        runs.append((yield replace(step, repeat=repeat)))
    return runs


def each_step(steps: Sequence[Step], count: int) -> Planner[None]:
    """Run the steps in order, each `count` times."""
    for step in steps:
        yield from repeats(step, count)
