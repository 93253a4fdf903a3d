"""What a run's row says of it before it starts: its target, its workload and what made it."""

import hashlib
import json
import os
import platform
import socket
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..config import Config
from ..version import VERSION
from ..workload.source import SYNTHETIC_INPUT, Source
from .plan import Step
from .target import Destination

_TEMPLATE_AT_MOST = 64  # trusted from a probe, when cache hits are judged


def describe(config: Config, destination: Destination, source: Source, step: Step) -> dict[str, Any]:
    settings, redactor, ruler, lengths = config.settings, config.redactor, source.ruler, step.lengths
    network, synthetic = destination.network, config.dataset.synthetic
    inputs = {lengths.min_input, lengths.max_input} - {None} or {SYNTHETIC_INPUT}
    outputs = {lengths.min_output or source.default_output, lengths.max_output or source.default_output}
    template = ruler.overhead if ruler.tokenizer else ruler.overhead and min(ruler.overhead, _TEMPLATE_AT_MOST)
    system = f"{os.uname().sysname} {os.uname().release}"
    return {
        "name": config.redacted.get("name"),
        "tags": config.redacted.get("tag", {}),
        "kind": "perf",
        "api": settings.api,
        "url": " ".join(map(redactor.url, network.urls)),
        "model": redactor.text(destination.model or ""),
        "dataset": settings.dataset or "prompt",
        "tokenizer": ruler.tokenizer and redactor.text(ruler.tokenizer.name),
        "concurrency": step.level.parallel,
        "rate": step.level.rate,
        "input_tokens": inputs.pop() if len(inputs) == 1 and synthetic else None,
        "output_tokens": outputs.pop() if len(outputs) == 1 and (synthetic or settings.output_tokens) else None,
        "template_tokens": template,
        "shape_seed": source.shape_seed,
        "text_seed": source.text_seed,
        "workload_hash": _workload_hash(config, step, source.default_output),
        "transport": network.transport,
        "clock": "kernel" if network.transport == "direct" else "loop",
        "config": _step_config(config, step, destination.model),
        "versions": {"evalkit": VERSION, "python": platform.python_version()},
        "machine": {"host": socket.gethostname(), "system": system, "cpus": os.cpu_count()},
    }


def _step_config(config: Config, step: Step, model: str | None) -> dict[str, Any]:
    """The redacted options that repeat one run."""
    settings, level, lengths = config.settings, step.level, step.lengths
    dropped = ("sweep", "search", "max_level", "repeat", "sleep_interval", "parallel", "rate", "number")
    values = {name: value for name, value in config.redacted.items() if name not in dropped}
    own = {
        "model": config.redactor.text(model or "") if settings.url else None,
        "parallel": level.parallel,
        "rate": level.rate,
        "number": level.number,
        "warmup_num": level.warmup,
        "input_tokens": lengths.min_input if settings.input_tokens else None,
        "output_tokens": lengths.min_output if settings.output_tokens else None,
        "slo": settings.slo_texts or None,
        "slo_attainment": settings.attainment if settings.slo else None,
    }
    return values | {name: value for name, value in own.items() if value is not None}


def _workload_hash(config: Config, step: Step, default_output: int) -> str:
    """Equal for runs that ask the same of their servers, whatever the server, the level or a fresh seed."""
    settings, lengths = config.settings, step.lengths
    what = {
        **asdict(lengths),
        "min_output": lengths.min_output or default_output,
        "max_output": lengths.max_output or default_output,
        "dataset": [settings.dataset, config.redactor.fields(config.dataset.changed()), settings.prompt_column],
        "file": _fingerprint(Path(settings.dataset_path).expanduser()) if settings.dataset_path else None,
        "api": {name: config.redacted[name] for name in config.api.changed() if not config.api.declared()[name].group},
        "token_ids": settings.tokenize_prompt,
        "seed": settings.seed,
        "burstiness": step.level.burstiness if step.level.rate else None,
    }
    return hashlib.sha256(json.dumps(what, sort_keys=True).encode()).hexdigest()[:16]


def _fingerprint(path: Path) -> str:
    if not path.is_file():
        return path.name
    with path.open("rb") as file:
        return f"{path.stat().st_size} {hashlib.sha256(file.read(2**22)).hexdigest()}"
