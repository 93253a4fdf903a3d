"""`evalkit fidelity`."""

import re
from collections.abc import Sequence
from dataclasses import MISSING
from typing import TYPE_CHECKING, NamedTuple

from ...config.build import Config
from ...config.common import COUNT, ConfigFileSettings, PluginSettings
from ...config.merging import load_plugins
from ...config.output import RunSettings, VerdictOutputSettings
from ...config.settings import PerfSettings
from ...config.sides import SideSettings, side_configs
from ...config.target import ApiSettings
from ...config.workload import FileSettings
from ...plugin import registry
from ...plugin.options import Options, option
from ..base import Call, Command

if TYPE_CHECKING:
    from ...results.runs import Runs
    from ...results.selection import Selection


class FidelitySettings(Options):
    """The two sides, what they are asked, and how far they may diverge."""

    reference: str = option(MISSING, "A URL, or a stored run of this command.", metavar="REFERENCE")
    candidate: str | None = option(None, "The URL or the stored run to compare with it.", metavar="CANDIDATE")
    # For SmolLM2-135M, the default is over four times the KL of batching, and under half that of a 4-bit KV cache.
    max_kl: float = option(
        0.01, "Exit with status 1 unless the mean KL divergence is shown to be under this.", minimum=0
    )
    parallel: tuple[int, ...] = option(
        (1,), "The concurrency. With a list, each is compared with the first. Default: 1.", **COUNT
    )
    number: int = option(40, "How many prompts to send, at most.", short="-n", **COUNT)
    output_tokens: int = option(32, "The most tokens in a reply.", group="prompts", **COUNT)


class FidelityPlan(NamedTuple):
    """A test's settings, and for each side its word and its config. A word is a URL, or the name of stored runs."""

    settings: FidelitySettings
    words: Sequence[str]
    configs: Sequence[Config[PerfSettings]]


class CompareModels(Command):
    """Test whether a server is still the same model, from its log probabilities.
    It needs no labelled data.

    examples:
      evalkit fidelity URL_A URL_B
      evalkit fidelity URL --name bf16      record a reference
      evalkit fidelity bf16 URL             compare a server with it
      evalkit fidelity URL --parallel 1 32  measure the effect of batching alone
    """

    settings = (
        *(FidelitySettings, SideSettings, ApiSettings, FileSettings),
        *(RunSettings, VerdictOutputSettings, PluginSettings, ConfigFileSettings),
    )
    arguments = ("reference", "candidate")
    common = ("max_kl", "name", "number", "parallel", "dataset_path", "json")
    reworded = {"dataset_path": "Your own prompts. Default: the 40 that come with evalkit."}
    api_options = ("extra_args",)

    def run(self, call: Call) -> "Runs":
        plan = plan_fidelity(call)
        call.protect(plan.configs)

        from .measure import run_fidelity

        return run_fidelity(call, plan)

    def stored(self, selection: "Selection") -> "Runs":
        from .result import FidelityResult, stored_fidelity

        return FidelityResult(selection.runs, stored_fidelity(selection))


def is_url(word: str) -> bool:
    """Return whether a side is a server, and not the name of stored runs."""
    return bool(re.match(r"https?://|(localhost|[\d.]+|\[[\da-f:]+\]):\d+", word, re.IGNORECASE))


def plan_fidelity(call: Call, store_text: str = "full") -> FidelityPlan:
    """Return the plan of a test, whose sides are each asked as in a small load test."""
    settings = call.settings(FidelitySettings)
    values = {name: value for name, value in call.without().items() if name not in ("reference", "candidate", "max_kl")}
    values |= {"output_tokens": settings.output_tokens, "store_text": store_text}
    values["dataset"] = "line_by_line" if "dataset_path" in values else "varied"
    load_plugins(values)
    if "stream" in registry.find("api", call.settings(ApiSettings).api).declared():
        values["stream"] = False  # some servers leave positions out of a stream
    words = list(filter(None, [settings.reference, settings.candidate]))
    urls = [word if is_url(word) else None for word in words]
    return FidelityPlan(settings, words, side_configs(urls, values, call.redactor))


COMMAND = CompareModels
