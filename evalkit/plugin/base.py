"""The base class of every kind of plugin."""

from collections.abc import Mapping
from typing import Any, ClassVar

from .options import Options


class Plugin(Options):
    # Defaults for the run's other options, by name, which apply when this plugin is chosen. An API may also set
    # `file_dataset`: the dataset that reads `--dataset-path` when `--dataset` is not given.
    defaults: ClassVar[Mapping[str, Any]] = {}
