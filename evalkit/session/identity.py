"""A workload's hash: equal for runs that ask the same of their servers, whatever the server, the load or a fresh seed.

Stored runs are matched by it, so the keys below stay as they are.
"""

import hashlib
import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..config import Config
from ..files.folders import names_under
from ..redact import Redactor
from ..workload.exam import Exam
from ..workload.source import Source
from .plan import Step

_SHAPING = (
    *("multi_turn", "min_turns", "max_turns", "think_time"),
    *("model_mix", "batch_size", "cut_prompts", "drop_short_prompts"),
)
_FILE_BYTES, _FOLDER_BYTES = 2**22, 2**26  # that are read; beyond them, only names and sizes count


def workload_hash(config: Config, step: Step, source: Source, forced_length: bool) -> str:
    what = _described(config, step, source)
    if forced_length and "ignore_eos" in config.api.declared():
        what["api"]["ignore_eos"] = True
    if what["file"] is not None and (folder := Path(config.settings.dataset_path or "").expanduser()).is_dir():
        what["file"] = _contents(folder)
    return _digest(what)


def former_workload_hash(config: Config, step: Step, source: Source) -> str:
    """As format 1 had it, to match the runs stored then.

    It took a folder by its name, missed a forced `ignore_eos`, and held the likes of `token=abc` unmasked.
    """
    what, given = _described(config, step, source), config.api.changed()
    for name in what["api"]:
        if not config.api.declared()[name].secret:
            what["api"][name] = Redactor().fields(given[name])
    return _digest(what)


def _described(config: Config, step: Step, source: Source) -> dict[str, Any]:
    settings, lengths = config.settings, step.lengths
    what = {
        **asdict(lengths),
        "min_output": lengths.min_output or source.default_output,
        "max_output": lengths.max_output or source.default_output,
        "dataset": [settings.dataset, config.redactor.fields(config.dataset.changed()), settings.prompt_column],
        "file": _fingerprint(Path(settings.dataset_path).expanduser()) if settings.dataset_path else None,
        "api": {
            name: config.with_prompts[name] for name in config.api.changed() if not config.api.declared()[name].group
        },
        "shape": {name: value for name, value in settings.changed().items() if name in _SHAPING},
        "tools": _fingerprint(Path(settings.tools).expanduser()) if settings.tools else None,
        "token_ids": settings.tokenize_prompt,
        "seed": settings.seed,
        "burstiness": step.level.burstiness if step.level.rate else None,
    }
    if isinstance(source, Exam):
        what |= {"dataset": source.fingerprint, "file": None}
    elif added := source.shared.reader.added_to_prompts:  # which 0.1.0 left out, so its runs asked something else
        what["added"] = sorted(added)
    return what


def _digest(what: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(what, sort_keys=True).encode()).hexdigest()[:16]


def _fingerprint(path: Path) -> str:
    if not path.is_file():
        return path.name
    with path.open("rb") as file:
        return f"{path.stat().st_size} {hashlib.sha256(file.read(_FILE_BYTES)).hexdigest()}"


def _contents(folder: Path) -> dict[str, str]:
    found, read = {}, 0
    for name in sorted(names_under(folder)):
        if re.search(r"\.db(-wal|-shm|-journal)?$", name):  # the results may be kept beside the data
            continue
        size = (folder / name).stat().st_size
        found[name] = _fingerprint(folder / name) if read < _FOLDER_BYTES else str(size)
        read += min(size, _FILE_BYTES)
    return found
