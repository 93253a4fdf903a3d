"""The command that a sizing suggests, which searches for a request rate with a load test's own options."""

import json
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from ...config.settings import PerfSettings
from ...plugin.options import flag_of

# These belong to one load or to one command.
_NOT_FOR_A_RATE_SEARCH = (
    *("parallel", "rate", "number", "duration", "warmup_num", "ramp_up", "precision", "repeat", "search", "sweep"),
    *("max_level", "name", "tag", "junit", "quiet", "fail_on_slo", "interleaved", "stages"),
)


def _words(name: str, value: Any) -> Iterator[str]:
    option = PerfSettings.declared().get(name)
    yield flag_of(f"no_{name}" if value is False else name)
    if isinstance(value, dict):
        yield from map("{}={}".format, value, value.values()) if option and option.many else [json.dumps(value)]
    elif not isinstance(value, bool):
        yield from map(str, value if isinstance(value, list | tuple) else [value])


def rate_search(options: Mapping[str, Any]) -> str:
    """Return the command that searches for a request rate with the workload and SLO of these options of `perf`."""
    kept = {name: value for name, value in options.items() if name not in _NOT_FOR_A_RATE_SEARCH and value is not None}
    if kept.get("api") == "openai":
        del kept["api"]
    if not (kept.get("slo") or kept.get("classes")):
        kept["slo"] = "ttft<=1s"
    words = (word for name, value in kept.items() for word in _words(name, value))
    return shlex.join(["evalkit", "perf", "--search", "rate", *words])
