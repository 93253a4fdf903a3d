"""Fits workloads to a target. Everything that can be refused is refused here, before any load is sent."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

from ..config.settings import Settings
from ..errors import EvalkitError
from ..target.probe import Probe
from ..target.server import TargetServer
from ..workload import shaping, tokenizer
from ..workload.base import Workload
from ..workload.inputs import Inputs
from ..workload.token_counter import TokenCounter, tools_of

W = TypeVar("W", bound=Workload)
MakeWorkloads = Callable[[TokenCounter], tuple[Inputs, list[W]]]


class Prepare(Protocol):
    """Fits workloads to a target that is only predicted, and so cannot be probed."""

    def __call__(self, target: TargetServer, make: MakeWorkloads[W]) -> list[W]: ...


def unprobed_workloads(target: TargetServer, make: MakeWorkloads[W]) -> list[W]:
    """Return the workloads of a dry run, which sends and downloads nothing."""
    target.model = target.model or "(the first that the server lists)"
    counter = _counter(target)
    if counter.overhead is None and not target.settings.no_test_connection:
        counter.set_overhead(0)  # the probe will count it, so the run needs no tokenizer
    return checked_workloads(target, make, counter)[1]


def probed_workloads(target: TargetServer, make: MakeWorkloads[W], probe: Probe) -> list[W]:
    """Probe the target, and return the workloads that fit it.

    The user's own files are checked before the probe. Downloads wait until after, so that it fails fast.
    """
    settings = target.settings
    probe.find_model()
    counter = _counter(target) if settings.dataset_path or settings.tokenizer_path else None
    made = checked_workloads(target, make, counter) if counter and settings.dataset_path else None
    probe.check(tools_of(made[1][0].first().turns[0]) if made else given_tools(settings))
    counter = counter or _counter(target)
    probe.calibrate(counter)
    filtered = any(lengths.min_input or lengths.max_input for lengths in settings.lengths)
    if made is None or (counter.correction and filtered):
        made = checked_workloads(target, make, counter)
    inputs, workloads = made
    inputs.context_length = target.context_length
    return workloads


def given_tools(settings: Settings) -> Sequence[Mapping[str, Any]]:
    """Return the tools of `--tools`."""
    return shaping.read_tools(settings.tools, settings.encoding) if settings.tools else ()


def _counter(target: TargetServer) -> TokenCounter:
    settings = target.settings
    origin = (settings.data_source, settings.trust_remote_code)
    loaded: tokenizer.ModelTokenizer | None
    if settings.tokenizer_path:
        loaded = tokenizer.load(settings.tokenizer_path, *origin)
    else:
        loaded = tokenizer.guess(target.model or "", *origin, download=not settings.dry_run)
    return TokenCounter(loaded, target.api.is_chat(target.api_target()), target.api.template_variables())


def checked_workloads(target: TargetServer, make: MakeWorkloads[W], counter: TokenCounter) -> tuple[Inputs, list[W]]:
    """Make the workloads, and check that the API really sends their token masks and output caps."""
    inputs, workloads = make(counter)
    for workload in workloads:
        turn = workload.first().turns[0]
        request = target.request_for(turn)
        cap = request.max_tokens
        if list(turn.allowed_token_ids) not in ([], list(request.allowed_token_ids)):
            raise EvalkitError(
                f"--api {target.settings.api} with these options does not send the labels as allowed_token_ids. "
                "Use --api openai, or leave out --constrain."
            )
        if len(target.settings.output_tokens) > 1 and cap not in (None, turn.max_tokens):
            raise EvalkitError(f"Requests ask for {cap} tokens at every step of --output-tokens. Remove that cap.")
    return inputs, workloads
