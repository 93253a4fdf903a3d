"""What a run's row says of it before it starts: its target, its workload and what made it."""

import os
import platform
import socket
from typing import Any

from ..config import Config
from ..load.dialogue import request_for
from ..plugin import Turn
from ..version import VERSION
from ..workload.context import SYNTHETIC_INPUT
from ..workload.exam import Exam
from ..workload.source import Source
from . import identity
from .plan import Step
from .target import Destination

_TEMPLATE_AT_MOST = 64  # trusted from a probe, when cache hits are judged


def describe(config: Config, destination: Destination, source: Source, step: Step) -> dict[str, Any]:
    settings, redactor, ruler, lengths = config.settings, config.redactor, source.ruler, step.lengths
    network, synthetic = destination.network, config.dataset.synthetic
    inputs = {lengths.min_input, lengths.max_input} - {None} or {SYNTHETIC_INPUT}
    outputs, used, first = set(source.outputs(lengths)), source.shared.used, source.first(lengths)
    # The cap describes the run only if neither the dataset nor the API has put another in its place.
    capped = request_for(config.api, first.turns[0], destination.target()).max_tokens == first.turns[0].max_tokens
    capped &= first.drawn[0][0][0].max_tokens is None or "outputs" in used
    template = ruler.overhead if ruler.tokenizer else ruler.overhead and min(ruler.overhead, _TEMPLATE_AT_MOST)
    if source.tools and ruler.tokenizer:
        template = (ruler.count(Turn("the", tools=source.tools)) or 1) - 1
    system = f"{os.uname().sysname} {os.uname().release}"
    return {
        "name": config.redacted.get("name"),
        "tags": config.redacted.get("tag", {}),
        "kind": settings.command,
        "samples": len(source.samples) if isinstance(source, Exam) else None,
        "api": settings.api,
        "url": " ".join(map(redactor.url, network.urls)),
        "model": redactor.text(destination.model or ""),
        "dataset": settings.workload_name,
        "tokenizer": ruler.tokenizer and redactor.text(ruler.tokenizer.name),
        "concurrency": step.level.parallel,
        "rate": step.level.rate,
        "input_tokens": inputs.pop() if len(inputs) == 1 and synthetic and "lengths" in used else None,
        "output_tokens": outputs.pop()
        if len(outputs) == 1 and capped and (synthetic or settings.output_tokens)
        else None,
        "template_tokens": template,
        "shape_seed": source.shape_seed,
        "text_seed": source.text_seed,
        "workload_hash": identity.workload_hash(config, step, source, destination.target().force_length),
        "former_workload_hash": identity.former_workload_hash(config, step, source),
        "context_length": destination.context_length,
        "adapted": destination.adapted or None,
        "transport": network.transport,
        "clock": "kernel" if network.transport == "direct" else "loop",
        "config": _step_config(config, step, destination.model, source.times is not None),
        "versions": {"evalkit": VERSION, "python": platform.python_version()},
        "machine": {"host": socket.gethostname(), "system": system, "cpus": os.cpu_count()},
    }


def _step_config(config: Config, step: Step, model: str | None, replayed: bool) -> dict[str, Any]:
    """The redacted options that repeat one run."""
    settings, level, lengths = config.settings, step.level, step.lengths
    dropped = ("sweep", "search", "max_level", "repeat", "sleep_interval", "parallel", "rate", "number")
    values = {name: value for name, value in config.redacted.items() if name not in dropped}
    own = {
        "model": config.redactor.text(model or "") if settings.url else None,
        "parallel": level.parallel,
        "rate": None if replayed else level.rate,
        "number": level.number,
        "duration": level.duration,
        "warmup_num": level.warmup,
        "input_tokens": lengths.min_input if settings.input_tokens else None,
        "output_tokens": lengths.min_output if settings.output_tokens else None,
        "slo": settings.slo_texts or None,
        "slo_attainment": settings.attainment if settings.slo else None,
    }
    return values | {name: value for name, value in own.items() if value is not None and name in settings.declared()}
