"""Tracker plugins, which send results to a service such as wandb."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from .options import Plugin


class Tracker(Plugin):
    """Receives a command's redacted settings and metrics. It is chosen with `--visualizer`.

    Every method except `environment` runs in a separate process, which does not get the secret options.
    """

    # Environment variables with these prefixes are passed to that process.
    variable_prefixes: ClassVar[tuple[str, ...]] = ()

    def environment(self) -> dict[str, str]:
        """Return extra environment variables for the tracker's process, such as its API key."""
        return {}

    def start(self, name: str, config: Mapping[str, Any], folder: Path) -> None:
        """Called before any load is sent. An exception prevents the run. Write any files under `folder`."""

    def live(self, values: Mapping[str, float]) -> None:
        """Called with live metrics during a run, at most once a second."""

    def summary(self, values: Mapping[str, float], load: str) -> None:
        """Called with each run's metrics, named as in the JSON. `load` is the key of `values` to use as the x-axis."""

    def finish(self, table: Sequence[Sequence[Any]], figures: Mapping[str, Path]) -> str | None:
        """Called at the end with the table of percentiles, header first, and the charts as PNG files.

        It may return the URL or path of the results.
        """
