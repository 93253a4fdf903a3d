"""The options that turn a capacity into GPUs and money. They change nothing that is measured."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from ..analysis.sizing import Assumed
from ..errors import EvalkitError
from ..plugin.options import Options, option

_sizing = partial(option, group="sizing", above=0, roles=("resumable", "incidental"))


class SizingSettings(Options):
    gpus: int | None = _sizing(None, "The number of GPUs in one replica. Default: 1.", metavar="N")
    gpu_hour_cost: float | None = _sizing(None, "The price of one GPU for an hour.", metavar="PRICE")
    expected_rate: float | None = _sizing(
        None, "The requests per second to size for; conversations, if the run counts those.", metavar="R"
    )

    @property
    def assumed(self) -> Assumed:
        return Assumed(self.gpus, self.gpu_hour_cost, self.expected_rate)


def assumed_by(stored: Mapping[str, Any], given: Mapping[str, Any]) -> Assumed:
    """The sizing options that a run was made with, overridden by those that are given now."""
    before = Assumed()
    with suppress(EvalkitError):  # a plugin may have had an option of such a name
        before = SizingSettings.build(stored).assumed
    return before._replace(**SizingSettings.build(given).changed())
