"""A workload's hash: equal for runs that ask the same of their servers, whatever the server, the load or a fresh seed.

Stored runs are matched by it, so the keys below stay as they are.
"""

import hashlib
import json
from typing import Any

from ..config.stored import redact_option
from ..plugin import Api
from ..plugin.options import Option
from ..redact import Redactor
from .step import Step


def workload_hash(step: Step, redactor: Redactor, *, forced_length: bool) -> str:
    return _digest(step, request_options(step.target.api, redactor, forced_length=forced_length), format_1=False)


def request_options(api: Api, redactor: Redactor, *, forced_length: bool) -> dict[str, Any]:
    """The API's options that shape a request, redacted."""
    asked = {option.name: redact_option(option, value, redactor) for option, value in _changed_options(api)}
    if forced_length and "ignore_eos" in api.declared():
        asked["ignore_eos"] = True
    return asked


def former_workload_hash(step: Step, redactor: Redactor) -> str:
    """The hash as format 1 had it, to match the runs stored then.

    It missed a forced `ignore_eos`, and left values such as `token=abc` unmasked.
    """
    asked = {
        option.name: redact_option(option, value, redactor) if option.secret else Redactor().fields(value)
        for option, value in _changed_options(step.target.api)
    }
    return _digest(step, asked, format_1=True)


def _changed_options(api: Api) -> list[tuple[Option, Any]]:
    declared = api.declared()
    asked = {name: value for name, value in api.changed().items() if (name, value) != ("ignore_eos", False)}  # not sent
    return [(declared[name], value) for name, value in asked.items() if not declared[name].group]


def _digest(step: Step, asked: dict[str, Any], *, format_1: bool) -> str:
    what = step.workload.identity(format_1=format_1)
    what |= {"api": asked, "burstiness": step.load.burstiness if step.load.rate else None}
    return hashlib.sha256(json.dumps(what, sort_keys=True).encode()).hexdigest()[:16]
