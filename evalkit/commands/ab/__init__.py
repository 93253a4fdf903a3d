"""`evalkit ab`."""

from dataclasses import MISSING
from typing import TYPE_CHECKING

from ...config.common import TIME, ConfigFileSettings
from ...config.load import DEFAULT_TIME_LIMIT, PaceSettings, SizeSettings
from ...config.output import GateSettings, RecordingSettings, VerdictOutputSettings, criteria_of
from ...config.sides import SideSettings, side_configs
from ...config.target import ApiSettings
from ...config.workload import DatasetSettings
from ...errors import EvalkitError
from ...plugin.options import Options, option
from ..base import Call, LoadCommand

if TYPE_CHECKING:
    from ...results.runs import Runs
    from ...results.selection import Selection

_SHORTEST_TIMEOUT = 10.0  # seconds for one request


class AbSettings(Options):
    """The two servers, and how long they may be compared."""

    url_a: str = option(MISSING, "The baseline.", metavar="URL_A")
    url_b: str = option(MISSING, "The candidate.", metavar="URL_B")
    max_duration: float | None = option(
        None, "Stop after this long, even without a verdict. Default: 10m.", above=0, **TIME
    )


class Ab(LoadCommand):
    """Send the same requests to two servers in alternating blocks, until it is clear
    whether B is slower than A. It exits with 1 unless B passes.

    example:
      evalkit ab http://old:8000 http://new:8000 --parallel 8
    """

    settings = (
        *(AbSettings, GateSettings, SideSettings, ApiSettings, DatasetSettings, PaceSettings, SizeSettings),
        *(RecordingSettings, VerdictOutputSettings, ConfigFileSettings),
    )
    arguments = ("url_a", "url_b")
    common = ("parallel", "rate", "threshold", "max_duration", "name", "json")
    reworded = {
        "number": "The most requests or conversations for each side, at each load.",
        "duration": "The most time for each side.",
        "warmup_num": "Warm-up requests in each block. Default: as many as fill the server.",
        "slo": 'A limit such as "ttft<=300ms", for the goodput of each side. Blocks are too short to vouch for it.',
    }
    cures = dict.fromkeys(["url", "repeat", "search", "sweep"], "It has its two URLs, and sizes its blocks by itself.")

    def run(self, call: Call) -> "Runs":
        ab, size = call.settings(AbSettings), call.settings(SizeSettings)
        seconds = min(filter(None, [ab.max_duration, size.duration and 2 * size.duration]), default=DEFAULT_TIME_LIMIT)
        # A server that hangs must not keep the command running far past its time limit.
        shared = {"total_timeout": max(seconds, _SHORTEST_TIMEOUT)} | call.without(AbSettings, GateSettings)
        criteria, sides = criteria_of(call.values), side_configs((ab.url_a, ab.url_b), shared, call.redactor)
        if "side" in sides[0].settings.tag:
            raise EvalkitError("ab sets the tag side itself. Choose another name for yours.")
        if len(size.number) > 1 or 0 < (size.warmup_num or 0) < 1:
            raise EvalkitError("In ab, --number is the most for each side, and --warmup-num a count for each block.")
        call.protect(sides)

        from .measure import run_ab

        return run_ab(call, sides, criteria, seconds)

    def stored(self, selection: "Selection") -> "Runs":
        from .measure import ab_result

        return ab_result(selection.store, selection.invocation.id)


COMMAND = Ab
