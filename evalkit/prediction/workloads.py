"""Fits a load test's workloads to a profile, where a real one fits them to a server by probing it."""

from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any, TypeVar
from urllib.parse import urlsplit

from ..config.settings import PerfSettings
from ..errors import EvalkitError
from ..load.feeder import Prompt
from ..plugin import Batch, Turn
from ..run.preparation import MakeWorkloads, checked_workloads
from ..target.server import TargetServer
from ..workload import tokenizer
from ..workload.base import OneSupply, Workload
from ..workload.token_counter import TokenCounter, tools_of
from .server_profile import ServerProfile

W = TypeVar("W", bound=Workload)
_MEASURE = "Measure it with `evalkit perf`."


def require_text_generation(target: TargetServer) -> None:
    """Refuse an API that the engine model is no model of."""
    try:
        request = target.request_for(Turn("Hello", 1))
    except EvalkitError:  # as one that takes only sound does
        request = None
    if not (request and request.inputs is None and request.max_tokens):
        raise EvalkitError(
            f"A profile is of a server that writes text, token by token, and --api {target.settings.api} is another "
            f"kind of API. {_MEASURE}"
        )
    if request.max_tokens != 1:
        raise EvalkitError("--extra-args sets the output cap. Leave that out; a prediction takes --output-tokens.")
    if request.framing == "whole":
        raise EvalkitError("A profile knows only streamed replies. Leave out --no-stream.")
    if request.choices > 1:
        raise EvalkitError("A profile knows only requests with one choice. Leave out --n-choices.")


class Remembered(OneSupply):
    """A workload whose prompts are made once. Each simulated run has a new engine, to which they are all new."""

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload, 0)
        self._made: list[Prompt] = []

    def prompts(self, run_index: int) -> Iterator[Prompt]:
        for index in count():
            if index == len(self._made):
                self._made.append(next(self._supply))
            yield self._made[index]


def options_for(profile: ServerProfile, options: Mapping[str, Any], replicas: int) -> dict[str, Any]:
    """Return a load test's options with the profile's server as their target. Nothing is sent to its address."""
    measured = profile.measured
    path = urlsplit(measured.url).path if measured else ""
    target = {"url": [f"http://localhost{path}"] * replicas, "workers": "1", "ray": None, "transport": None}
    values = {"model": measured.model if measured else "simulated"} | dict(options) | target
    return {name: value for name, value in values.items() if value is not None}


class StandIn:
    """Prepares workloads from what a profile knows of its server, and keeps what a prediction must assume of them."""

    def __init__(self, profile: ServerProfile) -> None:
        self._profile = profile
        self.assumptions: dict[str, None] = {}

    def __call__(self, target: TargetServer, make: MakeWorkloads[W]) -> list[W]:
        require_text_generation(target)
        target.context_length = self._profile.engine.longest_request
        workloads = checked_workloads(target, make, self._counter(target))[1]
        self._check(target, workloads[0])
        return workloads

    def _counter(self, target: TargetServer) -> TokenCounter:
        """Return a counter. Random words are a token each, so they need no tokenizer, and are made far sooner."""
        settings, measured, loaded = target.settings, self._profile.measured, None
        origin = (settings.data_source, settings.trust_remote_code)
        if not target.traffic.synthetic or target.traffic.token_ids:
            if settings.tokenizer_path:
                loaded = tokenizer.load(settings.tokenizer_path, *origin)
            elif measured and measured.tokenizer:
                loaded = tokenizer.guess(measured.tokenizer, *origin)
        counter = TokenCounter(loaded, target.api.is_chat(target.api_target()), target.api.template_variables())
        counter.is_sent = False
        if measured and measured.template_tokens is not None and counter.chat == measured.is_chat:
            counter.set_overhead(measured.template_tokens)
        return counter

    def _check(self, target: TargetServer, workload: Workload) -> None:
        settings, first, measured = target.settings, workload.first(), self._profile.measured
        assert isinstance(settings, PerfSettings)
        if any(turn.media or isinstance(turn.prompt, Batch) for turn in first.turns):
            raise EvalkitError(
                f"A profile knows only prompts of text, and these have images, sound or batches. {_MEASURE}"
            )
        assumed = []
        if not target.traffic.synthetic:
            as_given, _ = first.origin[0]
            if not (settings.output_tokens or settings.max_tokens or as_given[0].max_tokens):
                raise EvalkitError(
                    "A profile cannot tell how long the model's replies to these prompts are. Give their usual length "
                    "as --output-tokens N, or their range as --max-tokens LEAST MOST."
                )
            if not workload.counter.tokenizer:
                assumed.append("The prompts' tokens are estimated from their words. --tokenizer-path counts them.")
        if not target.traffic.synthetic or (measured and measured.stops_early):
            assumed.append("Every reply runs to its output cap, although the server may end it sooner.")
        if any(map(tools_of, first.turns)):
            assumed.append("No reply calls a tool.")
        if settings.model_mix:
            assumed.append("Each of the models costs what the profiled one does.")
        if measured and measured.speculates:
            assumed.append("Speculation gains as much on this text as on the profile's random words.")
        self.assumptions |= dict.fromkeys(assumed)
