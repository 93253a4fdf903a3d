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
    slo: tuple[str, ...] = option(
        (), 'Explain the requests beyond these limits, such as "ttft<=1s", instead of the runs\' own.', metavar="LIMIT"
    )


class Explain(Command):
    """Say why a run's slow requests were slow, and what to try. It needs no server.

    examples:
      evalkit explain
      evalkit explain 7 --json why.json
      evalkit import vllm-bench.json --name old && evalkit explain old
      evalkit explain old --slo "ttft<=1s"
    """

    settings = (ExplainSettings, JsonSettings, DatabaseSettings)
    arguments = ("runs",)
    common = ("slo", "json")

    def run(self, call: Call) -> "Runs":
        from .result import Explained

        finder, settings = call.finder(), call.settings(ExplainSettings)
        selections = [finder.select(word).judged_by(settings.slo) for word in dict.fromkeys(settings.runs)]
        for doubt in filter(None, (selection.superseded() for selection in selections)):
            call.terminal.note(doubt)
        groups = []
        for selection in selections:
            by_id = {run.id: run for run in selection.runs}
            # One length may miss at a load that another passes, so each of a command's searches has its own limit.
            parts = selection.by_search() if selection.is_whole else [selection.rows]
            groups += [[by_id[row.id] for row in rows] for rows in parts]
        return Explained(groups)


COMMAND = Explain
