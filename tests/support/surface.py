"""The public surface, a fact on each line. `make surface` adds new ones to tests/public_surface.txt."""

import dataclasses
import importlib
import inspect
import json
import os
import signal
import tempfile
import typing
from contextlib import chdir

import evalkit
from evalkit.analysis import changes, fidelity, history, ranking, run, sizing, warnings
from evalkit.checking import command as checking
from evalkit.cli import COMMANDS
from evalkit.config.layers import SCENARIOS
from evalkit.config.settings import EvalSettings, PerfSettings
from evalkit.config.tuning import TuneSettings
from evalkit.plugin import registry
from evalkit.plugin.options import Options
from evalkit.store import schema
from evalkit_plugins.tasks import declaration
from evalkit_server.routes.app import create_app
from evalkit_server.routes.service import Service
from tests.support.processes import ROOT, started, wait_for
from tests.support.reference import parser_of
from tests.support.scripted import Reply, Scripted, error, faithful
from tests.support.sources import write_rows

SNAPSHOT = ROOT / "tests/public_surface.txt"
_RETURNED = ("Run", "Runs", "Results")  # users get these, and do not make them
_WIDENED = ("--scenario", "--server-metrics", "--speed", "--task")  # a flag that takes a list still takes one value
_BEFORE_WIDENING = {"+": "one", "*": "?"}
_NONE_GIVEN = {"--task": ""}  # what an empty list was when the flag took one value, if not null
_FOR_THE_ROUTES = ("Engine.submit", "Engine.chat_prompt", "Engine.grammar", "Engine.load", "Result.add")


def _signature(name, function):
    """An optional parameter may be added at the end. Any other change alters a line."""
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name not in ("self", "cls")]
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    yield f"{name}() needs {[p.name for p in parameters if p.default is p.empty and p.kind not in variadic]}"
    for place, p in enumerate(parameters):
        how = f"at {place}" if p.kind is p.POSITIONAL_OR_KEYWORD else p.kind.description
        yield f"{name}() takes {p.name} {how}" + (f" = {p.default!r}" if p.default is not p.empty else "")


def _class(name, cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("evalkit") and base is not Options]
    made_by_users = not (cls.__name__ in _RETURNED or typing.Protocol in cls.__mro__ or issubclass(cls, Options))
    if made_by_users and any("__init__" in vars(base) for base in ours):
        yield from _signature(name, cls.__init__)
    for member in {m for base in ours for m in (*vars(base), *inspect.get_annotations(base)) if m[0] != "_"}:
        if f"{cls.__name__}.{member}" in _FOR_THE_ROUTES:
            continue
        yield f"{name}.{member}"
        if inspect.isfunction(function := inspect.getattr_static(cls, member, None)):
            yield from _signature(f"{name}.{member}", function)


def python():
    for package in ("evalkit", "evalkit.plugin", "evalkit_server"):
        module = importlib.import_module(package)
        for word in module.__all__:
            name, value = f"{package}.{word}", getattr(module, word)
            yield name
            if inspect.isclass(value):
                yield from _class(name, value)
            elif inspect.isfunction(value):  # and not a type's alias
                yield from _signature(name, value)


def flags():
    for command in COMMANDS:
        for action in parser_of(command)._actions:
            for flag in action.option_strings or [action.metavar]:
                yield f"{command} {flag} takes {'one' if action.nargs is None else action.nargs}"
                if flag in _WIDENED and action.nargs in _BEFORE_WIDENING:
                    yield f"{command} {flag} takes {_BEFORE_WIDENING[action.nargs]}"
                yield from (f"{command} {flag} {choice}" for choice in action.choices or ())
    owners = {"perf": PerfSettings, "eval": EvalSettings}
    for kind, flag in registry.FLAGS.items():
        owners |= {f"{flag} {name}": registry.find(kind, name) for name in registry.names(kind, built_in_only=True)}
    for owner, cls in owners.items():
        yield owner
        for option in cls.declared().values():
            default = "required" if option.default is dataclasses.MISSING else json.dumps(option.default)
            yield f"{owner} {option.flag} = {default}"
            if option.widened:  # its one value, or none, as it was released
                yield f"{owner} {option.flag} = {json.dumps(next(iter(option.default), _NONE_GIVEN.get(option.flag)))}"
            yield from (f"{owner} {option.flag} {choice}" for choice in option.choices)
    yield from (f"--scenario {file.stem}" for file in SCENARIOS.glob("*.toml"))


def _keys(path, value):
    for key, item in value.items() if isinstance(value, dict) else ():
        yield f"{path}.{key}"
        if path.endswith("plan") or key in ("plan", "wrong"):  # the rest are typed
            yield from _keys(f"{path}.{key}", item[0] if isinstance(item, list) else item if key != "body" else None)


def file_keys():
    yield from (f"key of a tuning {name}" for name in TuneSettings.declared())
    own = [name for name in declaration.Declaration.declared() if name != "flags"]
    yield from (f"key of a task {name}" for name in (*own, *declaration._FLAGS))


def json_and_tables():
    for module in (run, changes, ranking, sizing, fidelity, history, checking):
        for name, cls in vars(module).items():
            if inspect.isclass(cls) and issubclass(cls, run.JsonStruct):
                yield from (f"json {name}.{field}" for field in cls.__struct_fields__)
    yield from (f"warning {check.__name__}" for check in warnings._CHECKS)
    yield from (f"column {t.name}.{c.name} {c.type}" for t in schema.metadata.tables.values() for c in t.columns)


def routes():
    return (f"route {route.method} {route.resource.canonical}" for route in create_app(Service("m")).router.routes())


def commands():
    """What real runs give: their exit statuses, and the outer keys of their JSON."""
    answers = {"fail": error(400, "no"), "hang": Reply([60])}
    server = Scripted(lambda seen: answers.get(seen.prompt) or faithful(seen))
    perf = f"perf --url {server.url} --no-test-connection -n 2"
    cases = {
        "a sweep": f"{perf} --parallel 1 2",
        "a search": f"{perf} --search parallel --slo ttft<=99s --max-level 1",
        "a dry run": f"{perf} --dry-run",
        "no success": f"{perf} --prompt fail",
        "bad usage": f"{perf} --parallel 0",
        "an interruption": f"{perf} --prompt hang",
        "a failed gate": f"eval --url {server.url} --task qa --dataset-path rows.jsonl --parallel 1 2 --min-score 1",
        "the misses": "show --wrong",
    }
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        write_rows([{"question": "Q", "answer": "A"}])
        for case, words in cases.items():
            with started(*words.split(), "--db", "r.db", "--json", "-") as process:
                if "hang" in words:
                    wait_for(lambda: "hang" in server.prompts)
                    os.kill(process.pid, signal.SIGINT)
                yield from _keys(f"json of {case}", json.loads(process.communicate()[0] or "{}"))
                yield f"status after {case} {process.returncode}"
        windows = evalkit.open_results("r.db").windows(1)
        yield from (f"column of windows {name}" for name in windows.columns)
    server.stop()


def current():
    return {line for part in (python, flags, file_keys, json_and_tables, routes, commands) for line in part()}


def promised():
    return set(SNAPSHOT.read_text().splitlines())


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in sorted(current() | promised())))
