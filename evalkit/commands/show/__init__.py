"""`evalkit show`."""

from dataclasses import replace
from typing import TYPE_CHECKING

from ...config.output import DatabaseSettings, OutputSettings, SizingSettings
from ...errors import EvalkitError
from ...plugin.options import Options, flag_of, option
from ..base import RUNS_HELP, Call, Command, result_of, write_json

if TYPE_CHECKING:
    from ...results.runs import Runs
    from ...results.selection import Selection

_INSTEAD = {"config": (), "wrong": (), "slowest": ("slo", "markdown")}  # of the result, each with what else it takes


class ShowSettings(Options):
    """The runs, and what to show of them instead of their result."""

    run: str = option("latest", RUNS_HELP, metavar="RUN")
    slo: tuple[str, ...] = option(
        (), 'Judge the runs by these limits, such as "ttft<=1s", instead of their own.', metavar="LIMIT"
    )
    slowest: int | None = option(
        None,
        "List the slowest requests by TTFT, by their longest gap and by latency, with their causes. With --slo, only "
        "those that miss it.",
        metavar="N",
        minimum=1,
        maximum=1000,
    )
    config: bool = option(False, "Print its settings, as a file for --config of perf or eval.")
    wrong: bool = option(False, "List an eval's wrong answers, with their prompts.")


class Show(Command):
    """Show the result of the command that made some runs, or the settings that
    repeat it.

    examples:
      evalkit show 7 --all-percentiles
      evalkit show 7 --slowest 5
      evalkit show sweep --slo "ttft<=500ms"
      evalkit show capacity --gpu-hour-cost 2.5 --expected-rate 200
      evalkit show baseline --config > baseline.json
    """

    settings = (ShowSettings, SizingSettings, OutputSettings, DatabaseSettings)
    arguments = ("run",)
    common = ("all_percentiles", "slowest", "slo", "wrong", "config", "json")

    def run(self, call: Call) -> "Runs":
        return _result(self._select(call))

    def main(self, call: Call) -> int:
        from .slowest import Slowest

        settings, selection = call.settings(ShowSettings), self._select(call)
        if doubt := selection.superseded():
            call.terminal.note(doubt)
        for name, others in _INSTEAD.items():
            if getattr(settings, name) and (extra := call.values.keys() - {name, "run", "db", "json", *others}):
                raise EvalkitError(f"--{name} and {flag_of(min(extra))} do not go together. Leave one out.")
        if settings.config:
            write_json(selection.config(), call.outputs.json or "-")
        elif settings.wrong:
            _show_wrong_answers(call, selection)
        else:
            count = settings.slowest
            result = Slowest(selection, count, by_slo=bool(settings.slo)) if count else _result(selection)
            call.deliver(result, prints=call.outputs.json != "-")
        return 0

    def _select(self, call: Call) -> "Selection":
        settings = call.settings(ShowSettings)
        selection = replace(call.finder().select(settings.run), sizing_options=call.settings(SizingSettings).changed())
        return selection.judged_by(settings.slo)


def _result(selection: "Selection") -> "Runs":
    result = result_of(selection)
    if selection.sizing_options and not result.sizing:
        raise EvalkitError(f"{flag_of(min(selection.sizing_options))} sizes a load test or a tuning. Leave it out.")
    return result


def _show_wrong_answers(call: Call, selection: "Selection") -> None:
    from ...report import scores
    from ...results.export import score_rows

    if not any(run.accuracy for run in selection.runs):
        raise EvalkitError(f"Run {selection.ids[0]} is not an eval, so it has no misses. Leave out --wrong.")
    scored = score_rows(selection.store, selection.ids)
    wrong = [row for row in scored if scores.is_miss(row)]
    if call.outputs.json != "-":
        call.show(scores.misses(wrong, sum(not scores.is_waiting(row) for row in scored)))
    if call.outputs.json:
        write_json(result_of(selection).to_dict() | {"wrong": wrong}, call.outputs.json)


COMMAND = Show
