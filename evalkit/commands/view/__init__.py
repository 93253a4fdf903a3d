"""`evalkit view`."""

from ...config.output import DatabaseSettings
from ...plugin.options import Options, option
from ..base import RUNS_HELP, Call, Command


class ViewSettings(Options):
    """The runs to open at, and where to listen."""

    runs: tuple[str, ...] = option((), f"{RUNS_HELP} Default: the list of all.", metavar="RUNS")
    port: int = option(0, "The port on 127.0.0.1. Default: a free one.", metavar="N", minimum=0, maximum=65535)


class View(Command):
    """Browse stored runs in a browser, from a percentile to the request behind it.
    It changes nothing, and runs until you press Ctrl-C.

    examples:
      evalkit view                    the list of runs
      evalkit view latest             one command's result
      evalkit view before after       two are compared, and more are ranked
    """

    settings = (ViewSettings, DatabaseSettings)
    arguments = ("runs",)
    common = ("port", "db")

    def main(self, call: Call) -> int:
        from .server import serve
        from .site import Site

        settings = call.settings(ViewSettings)
        serve(Site(call.finder(), list(dict.fromkeys(settings.runs)), call.terminal), settings.port)
        return 0


COMMAND = View
