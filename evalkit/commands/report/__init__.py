"""`evalkit report`."""

from dataclasses import replace

from ...config.output import DatabaseSettings, ScoreGateSettings, SizingSettings
from ...errors import EvalkitError
from ...plugin.options import Options, option
from ..base import RUNS_HELP, Call, Command


class ReportSettings(Options):
    """The runs, and the page to write."""

    runs: tuple[str, ...] = option(("latest",), f"{RUNS_HELP} Default: latest.", metavar="RUNS")
    output: str = option("report.html", "The page.", metavar="FILE", short="-o")

    def __post_init__(self) -> None:
        if self.output.lower().endswith((".pdf", ".png", ".md", ".csv", ".json", ".docx", ".xlsx")):
            raise EvalkitError("A report is HTML. End --output in .html, and print it from a browser for a PDF.")


class Report(Command):
    """Write a report as one self-contained HTML page.

    examples:
      evalkit report capacity         one command's result
      evalkit report before after     two are compared, as by `evalkit compare`
      evalkit report tp1 tp2 tp4      three or more are ranked
    """

    settings = (ReportSettings, ScoreGateSettings, SizingSettings, DatabaseSettings)
    arguments = ("runs",)
    common = ("output",)
    reworded = {
        "strict": "Judge as `evalkit compare` does with this flag.",
        "fail_on_regression": "Judge as `evalkit compare` does with this flag.",
    }

    def main(self, call: Call) -> int:
        from .page import report_of

        settings, sizing = call.settings(ReportSettings), call.settings(SizingSettings).changed()
        finder = call.finder(settings.output)
        selections = [replace(finder.select(word), sizing_options=sizing) for word in dict.fromkeys(settings.runs)]
        call.write_page(report_of(selections, call), settings.output)
        return 0


COMMAND = Report
