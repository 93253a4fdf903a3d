"""What every kind of plugin has."""

from collections.abc import Mapping
from typing import Any, ClassVar

from .options import Options


class Plugin(Options):
    # Values for other options of the run, used where the user gives none. An API may also
    # name a `file_dataset`, which reads a `--dataset-path` that comes without `--dataset`.
    defaults: ClassVar[Mapping[str, Any]] = {}
