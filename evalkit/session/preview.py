"""`--dry-run`: what would be sent, without sending it."""

import json
from itertools import islice
from typing import Any

from ..analysis.figures import level_name, rate_unit
from ..config import Config
from ..load.dialogue import request_for
from ..load.transports import Endpoint
from ..redact import MASK
from ..workload.source import Source
from . import plan
from .target import Destination

_SAMPLE = 200
_PLAIN_HEADERS = {"host", "user-agent", "accept", "accept-encoding", "content-type", "content-length"}


def _shortened(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _shortened(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(_shortened, value[:32]), *([f"... {len(value):,} in all"] if len(value) > 32 else [])]
    return f"{value[:1000]}... ({len(value):,} characters)" if isinstance(value, str) and len(value) > 1000 else value


def _step(config: Config, source: Source, step: plan.Step) -> dict[str, Any]:
    level, total = step.level, None
    if level.number and not (level.ramp_up and level.rate is None):
        total = level.number + level.warmup + round((level.rate or 0) * level.ramp_up / 2)
    if level.rate and level.duration and not level.times:
        timed = level.warmup + round(level.rate * (level.duration + level.ramp_up / 2))
        total = min(total or timed, timed)
    prompts = list(islice(source.prompts(step.lengths, 0), min(total or _SAMPLE, _SAMPLE)))
    source.put_back(step.lengths, prompts)
    inputs: list[int | None] = []
    for prompt in prompts:
        history = 0  # with every reply at its cap
        for turn in prompt.turns:
            own = turn.tokens or source.ruler.count(turn)
            inputs.append(own and history + own)
            history += (own or 0) + (turn.max_tokens or 0)
    outputs = sum(turn.max_tokens or 0 for prompt in prompts for turn in prompt.turns)
    conversations = config.settings.multi_turn or any(len(prompt.turns) > 1 for prompt in prompts)
    times = total and total * config.settings.repeat / len(prompts)
    return {
        "level": level_name(level.parallel, level.rate, rate_unit(conversations)),
        "concurrency": level.parallel,
        "rate": level.rate,
        "number": level.number,
        "duration": level.duration,
        "warmup": level.warmup,
        "repeat": config.settings.repeat,
        "input_tokens": round(sum(filter(None, inputs)) * times) if times and None not in inputs else None,
        "output_tokens": round(outputs * times) if times else None,
    }


def preview(config: Config, destination: Destination, source: Source, steps: list[plan.Step]) -> dict[str, Any]:
    redactor, network = config.redactor, destination.network
    request = request_for(config.api, source.first(steps[0].lengths).turns[0], destination.target())
    endpoint = Endpoint(network, network.urls[0])
    try:
        body = _shortened(redactor.fields(json.loads(request.body)))
    except ValueError:
        body = f"({len(request.body):,} bytes)"
    plain = _PLAIN_HEADERS - {name.lower() for name in network.headers}
    choices = request.choices if request.inputs is None else 0
    planned = [_step(config, source, step) for step in steps]
    for step in planned:
        step["output_tokens"] = step["output_tokens"] and step["output_tokens"] * choices
    return {
        "steps": planned,
        "open_ended": bool(config.settings.search or config.settings.sweep),
        "request": {
            "method": request.method,
            "url": redactor.url(endpoint.origin + endpoint.path(request)),
            "headers": {k: v if k.lower() in plain else MASK for k, v in endpoint.headers(request).items()},
            "body": body,
        },
    }
