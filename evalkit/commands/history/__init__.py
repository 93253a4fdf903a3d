"""`evalkit history`."""

from dataclasses import MISSING
from typing import TYPE_CHECKING

from ...config.output import DatabaseSettings, JsonSettings, ThresholdSettings, criteria_of
from ...errors import EvalkitError
from ...plugin.options import Options, option
from ...report.presentation import Presentation
from ..base import Call, Command

if TYPE_CHECKING:
    from ...results.runs import Runs


class HistorySettings(Options):
    """The commands to follow, and the page to write."""

    name: str = option(MISSING, "A --name, tag:KEY=VALUE, FILE.db or FILE.db:NAME.", metavar="NAME")
    output: str | None = option(None, "Also write an HTML page, with charts.", metavar="FILE", short="-o")

    def __post_init__(self) -> None:
        if self.output and not self.output.lower().endswith((".html", ".htm")):
            raise EvalkitError("The page is HTML, so end --output in .html. --json gives the numbers.")


class ShowHistory(Command):
    """Show a repeated benchmark's metrics over time, and where a lasting change began.

    example:
      evalkit history nightly --output history.html
    """

    settings = (HistorySettings, ThresholdSettings, JsonSettings, DatabaseSettings)
    arguments = ("name",)
    common = ("output", "threshold", "metric", "json")

    def run(self, call: Call) -> "Runs":
        from ...results.comparing import history_of
        from .result import HistoryResult, history_sections

        settings, criteria = call.settings(HistorySettings), criteria_of(call.values)
        result = HistoryResult(history_of(call.finder(settings.output).select(settings.name, every=True), criteria))
        if settings.output:
            from ...report.page import as_page

            shown = Presentation(result.judgement, history_sections(result.history))
            call.write_page(as_page(f"History of {settings.name}", [], shown), settings.output)
        return result


COMMAND = ShowHistory
