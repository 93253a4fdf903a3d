"""Planners: generators that yield steps, and are sent the summary of each."""

from collections.abc import Callable
from typing import Any

from ...config.settings import PerfSettings
from ..step import Step
from .base import Note, Planner, each_step
from .search import search
from .sweep import sweep

# Each planner, after the condition on the settings that chooses it.
_PLANNERS: list[tuple[Callable[[PerfSettings], object], Callable[[PerfSettings, list[Step], Note], Planner[Any]]]] = [
    (lambda settings: settings.search, search),
    (lambda settings: settings.sweep, sweep),
]


def choose_planner(settings: PerfSettings, steps: list[Step], note: Note) -> Planner[Any]:
    """The planner that the settings ask for. It may take the listed `steps` as they are, or as a pattern."""
    for wanted, planner in _PLANNERS:
        if wanted(settings):
            return planner(settings, steps, note)
    return each_step(steps, settings.repeat)
