"""Tracker plugins, which send results to a service such as wandb."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from .base import Plugin


class Tracker(Plugin):
    """Receives one invocation's redacted settings and numbers.

    All but `environment` runs in a process of its own, which is not given the secret options.
    """

    variable_prefixes: ClassVar[tuple[str, ...]] = ()  # of the environment's variables that it may see

    def environment(self) -> dict[str, str]:
        """More variables for that process, such as its key."""
        return {}

    def start(self, name: str, config: Mapping[str, Any], folder: Path) -> None:
        """Called before the load, which an exception prevents. Files belong under `folder`."""

    def live(self, values: Mapping[str, float]) -> None:
        """Called once a second at most during a run."""

    def summary(self, values: Mapping[str, float], load: str) -> None:
        """One run's metrics, under the JSON's names. `load` is the key to plot them against."""

    def finish(self, table: Sequence[Sequence[Any]], figures: Mapping[str, Path]) -> str | None:
        """The percentiles, with their header first, and PNG files. May return where the results went."""
