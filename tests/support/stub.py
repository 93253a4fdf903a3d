"""Prints evalkit/__init__.pyi, which shows editors each function's keywords. `make docs` runs it."""

import inspect
import re
import typing

import evalkit
from evalkit.commands import load
from evalkit.config.evalscope import EvalscopeFlags

HEAD = '''"""What editors see of evalkit. `make docs` generates it from the commands' options."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from .analysis.comparison import Comparison
from .analysis.run import Run
from .api import open_results
from .api.conformance import check_api
from .api.results import Results
from .commands.check.result import CheckResults
from .commands.fidelity.judgement import Fidelity
from .errors import EvalkitError
from .results.runs import Runs
'''
FUNCTIONS = {"perf": "perf", "evaluate": "eval"} | {
    name: name for name in ("profile", "predict", "tune", "ab", "fidelity", "check", "show")
}


def type_of(option):
    """Return the types of the values that an option converts."""
    origin, kind = typing.get_origin(option.kind), option.kind
    if origin is dict:
        return "Mapping[str, str] | Sequence[str]" if option.many else "Mapping[str, Any] | str"
    if option.choices or kind is typing.Any:
        return str(kind).replace("typing.", "").replace("'", '"')
    one = (typing.get_args(kind)[0] if origin else kind).__name__
    if option.parse or option.fraction:
        one += " | str"
    elif option.name == "db" or re.search("FILE|PATH", option.metavar or ""):
        one += " | os.PathLike[str]"
    elif one == "str" and re.match(r"N\b|RUN", option.metavar or ""):
        one += " | int"
    return (f"{one} | Sequence[{one}]" if origin else one) + (" | bool" if option.bare else "")


def function(name):
    command, made = load(FUNCTIONS[name]), getattr(evalkit, name)
    named = [p for p in inspect.signature(made).parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
    lines = [
        f"{p.name}: {inspect.formatannotation(p.annotation)}{'' if p.default is p.empty else ' = ...'}" for p in named
    ]
    lines += ["*", *(["data: Any = ..."] if "data" in made.__annotations__ else [])]
    # The options of the other plugins are many, and each applies to one only.
    options = command.options([("api", "openai")] if "api" in command.plugin_kinds else [])
    hidden = {
        *command.arguments,
        *EvalscopeFlags.declared(),
        *(("config", "wrong", "slowest") if name == "show" else ()),
    }
    lines += [f"{key}: {type_of(option)} | None = ..." for key, option in options.items() if key not in hidden]
    lines += [] if name in ("show", "fidelity") else ["**plugin_options: Any"]
    result = re.sub(r"evalkit[\w.]*\.", "", inspect.formatannotation(made.__annotations__["return"]))
    return "\n".join([f"def {name}(", *(f"    {line}," for line in lines), f") -> {result}: ..."])


def text():
    names = "\n".join(["__all__ = [", *(f'    "{name}",' for name in evalkit.__all__), "]"])
    return f"{HEAD}\n{names}\n__version__: str\n\n" + "\n".join(map(function, FUNCTIONS)) + "\n"


if __name__ == "__main__":
    print(text(), end="")
