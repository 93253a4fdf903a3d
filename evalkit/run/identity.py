"""A workload's hash: equal for runs that ask the same of their servers, whatever the server, the load or a fresh seed.

Stored runs are matched by it, so the keys below stay as they are.
"""

import hashlib
import json
from typing import Any

from ..config.stored import redact_option
from ..plugin import Api
from ..redact import Redactor
from .step import Step


def workload_hash(step: Step, redactor: Redactor, *, forced_length: bool) -> str:
    """Return the hash of a step's prompts, the options of its requests, and the shape of its arrivals."""
    asked = step.workload.identity() | {
        "api": request_options(step.target.api, redactor, forced_length=forced_length),
        "burstiness": step.load.burstiness if step.load.rate else None,
    }
    return hashlib.sha256(json.dumps(asked, sort_keys=True).encode()).hexdigest()[:16]


def request_options(api: Api, redactor: Redactor, *, forced_length: bool) -> dict[str, Any]:
    """Return the API's options that shape a request, redacted."""
    declared = api.declared()
    asked = {
        name: redact_option(declared[name], value, redactor)
        for name, value in api.changed().items()
        if not declared[name].group and (name, value) != ("ignore_eos", False)  # which is not sent
    }
    if forced_length and "ignore_eos" in declared:
        asked["ignore_eos"] = True
    return asked
