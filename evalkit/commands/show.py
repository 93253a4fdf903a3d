"""`evalkit show`."""

from dataclasses import replace
from typing import TYPE_CHECKING

from ..config.output import DatabaseSettings, OutputSettings, SizingSettings
from ..errors import EvalkitError
from ..plugin.options import Options, flag_of, option
from .base import RUNS_HELP, Call, Command, result_of, write_json

if TYPE_CHECKING:
    from ..results.runs import Runs
    from ..results.selection import Selection


class ShowSettings(Options):
    """The runs, and what to show of them instead of their result."""

    run: str = option("latest", RUNS_HELP, metavar="RUN")
    config: bool = option(False, "Print its settings, as a file for --config of perf or eval.")
    wrong: bool = option(False, "List an eval's wrong answers, with their prompts.")


class Show(Command):
    """Show the result of the command that made some runs, or the settings that
    repeat it.

    examples:
      evalkit show 7 --all-percentiles
      evalkit show capacity --gpu-hour-cost 2.5 --expected-rate 200
      evalkit show baseline --config > baseline.json
    """

    settings = (ShowSettings, SizingSettings, OutputSettings, DatabaseSettings)
    arguments = ("run",)
    common = ("all_percentiles", "wrong", "config", "json")

    def run(self, call: Call) -> "Runs":
        return _result(self._select(call))

    def main(self, call: Call) -> int:
        settings, selection = call.settings(ShowSettings), self._select(call)
        if doubt := selection.superseded():
            call.terminal.note(doubt)
        for name in ("config", "wrong"):
            if getattr(settings, name) and (extra := call.values.keys() - {name, "run", "db", "json"}):
                raise EvalkitError(f"--{name} and {flag_of(min(extra))} do not go together. Leave one out.")
        if settings.config:
            write_json(selection.config(), call.outputs.json or "-")
        elif settings.wrong:
            _show_wrong_answers(call, selection)
        else:
            call.deliver(_result(selection), prints=call.outputs.json != "-")
        return 0

    def _select(self, call: Call) -> "Selection":
        selection = call.finder().select(call.settings(ShowSettings).run)
        return replace(selection, sizing_options=call.settings(SizingSettings).changed())


def _result(selection: "Selection") -> "Runs":
    result = result_of(selection)
    if selection.sizing_options and not result.sizing:
        raise EvalkitError(f"{flag_of(min(selection.sizing_options))} sizes a load test or a tuning. Leave it out.")
    return result


def _show_wrong_answers(call: Call, selection: "Selection") -> None:
    from ..report import scores
    from ..results.export import score_rows

    if not any(run.accuracy for run in selection.runs):
        raise EvalkitError(f"Run {selection.ids[0]} is not an eval, so it has no misses. Leave out --wrong.")
    scored = score_rows(selection.store, selection.ids)
    wrong = [row for row in scored if scores.is_miss(row)]
    if call.outputs.json != "-":
        call.show(scores.misses(wrong, len(scored)))
    if call.outputs.json:
        write_json(result_of(selection).to_dict() | {"wrong": wrong}, call.outputs.json)


COMMAND = Show
