"""`evalkit check`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import msgspec

from ...config.build import build_config
from ...config.common import ConfigFileSettings, PluginSettings
from ...config.layers import with_file
from ...config.merging import load_plugins
from ...config.output import RunSettings, VerdictOutputSettings
from ...config.settings import PerfSettings
from ...config.target import ConnectionSettings
from ...errors import EvalkitError, suggest
from ...plugin import Check, registry
from ...plugin.options import Options, option
from ..base import Call, Command

if TYPE_CHECKING:
    from ...results.runs import Runs
    from ...results.selection import Selection


class CheckSettings(Options):
    """The endpoint, and the checks to run on it."""

    url: tuple[str, ...] = option((), "The server: a base URL, or a /v1 URL.", metavar="URL")
    only: tuple[str, ...] = option((), "Run only these checks; `evalkit plugins` lists them.", metavar="NAME")
    skip: tuple[str, ...] = option((), "Leave out these checks.", metavar="NAME")

    def __post_init__(self) -> None:
        if len(self.url) != 1:
            raise EvalkitError("check takes one --url.")

    def checks(self, values: Mapping[str, Any]) -> dict[str, Check]:
        """Return the chosen checks, with their options from `values`, in the order in which they run."""
        names = registry.names("check")
        only, skip = ([name for word in words for name in word.split(",")] for words in (self.only, self.skip))
        if name := min({*only, *skip} - set(names), default=None):
            raise EvalkitError(f"There is no check {name}.{suggest(name, names)} Choose from: {', '.join(names)}.")
        checks = {name: registry.find("check", name).build(values) for name in only or names if name not in skip}
        if not checks:
            raise EvalkitError("--only and --skip leave no check to run.")
        return dict(sorted(checks.items(), key=lambda item: item[1].order))


class CheckEndpoint(Command):
    """Test whether an endpoint follows OpenAI's chat API, in about sixty small
    requests.

    examples:
      evalkit check --url URL
      evalkit check --url URL --skip tools json_schema
    """

    settings = (
        CheckSettings,
        ConnectionSettings,
        RunSettings,
        VerdictOutputSettings,
        PluginSettings,
        ConfigFileSettings,
    )
    common = ("url", "model", "api_key", "only", "skip", "json")
    api_options = ("extra_args",)

    def plugins(self, given: Mapping[str, Any]) -> list[tuple[str, str]]:
        load_plugins(with_file(given))
        return [("check", name) for name in registry.names("check")]

    def run(self, call: Call) -> "Runs":
        load_plugins(call.values)
        checks, taken = call.settings(CheckSettings).checks(call.values), self.options().keys() - {"only", "skip"}
        values = {name: value for name, value in call.without().items() if name in taken}
        config = build_config(values, call.redactor, PerfSettings)
        call.protect([config])

        from .measure import run_checks

        return run_checks(call, config, checks)

    def stored(self, selection: "Selection") -> "Runs":
        from .result import CheckedEndpoint, CheckResult

        checks = msgspec.convert(selection.findings.get("checks", []), list[CheckResult])
        return CheckedEndpoint(selection.runs[0], checks)


COMMAND = CheckEndpoint
