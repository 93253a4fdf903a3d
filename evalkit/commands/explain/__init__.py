"""`evalkit explain`."""

from typing import TYPE_CHECKING

from ...config.output import DatabaseSettings, JsonSettings
from ...plugin.options import Options, option
from ..base import RUNS_HELP, Call, Command

if TYPE_CHECKING:
    from ...results.runs import Runs


class ExplainSettings(Options):
    """The runs to explain."""

    runs: tuple[str, ...] = option(("latest",), f"{RUNS_HELP} Default: latest.", metavar="RUNS")


class Explain(Command):
    """Say why a run's slow requests were slow, and what to try. It needs no server.

    examples:
      evalkit explain
      evalkit explain 7 --json why.json
      evalkit import vllm-bench.json --name old && evalkit explain old
    """

    settings = (ExplainSettings, JsonSettings, DatabaseSettings)
    arguments = ("runs",)
    common = ("json",)

    def run(self, call: Call) -> "Runs":
        from .result import Explained

        finder = call.finder()
        selections = [finder.select(word) for word in dict.fromkeys(call.settings(ExplainSettings).runs)]
        for doubt in filter(None, (selection.superseded() for selection in selections)):
            call.terminal.note(doubt)
        return Explained([selection.runs for selection in selections])


COMMAND = Explain
