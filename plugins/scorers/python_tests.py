"""Scores a reply's code by running a row's tests on it."""

import builtins
import re
from collections.abc import Mapping
from functools import cache
from typing import Any

from evalkit.plugin import Answer, BadRowError, Score, Scorer, option

from ..user_rows import is_blank, structured
from . import sandbox
from .code_in_replies import code_in
from .python_source import needed_packages, parsed
from .row_tests import row_tests

_TESTS, _SETUP = ("test", "tests", "test_list", "test_code"), ("test_imports", "test_setup_code")
_STARTERS = ("starter_code", "prompt")
_IMPORT = re.compile(r"^(?:import|from) [^(\n]+$", re.MULTILINE)
_WRONG = """
class _Wrong:
    __call__ = __getattr__ = lambda self, *given, **named: self
    __eq__ = __ne__ = lambda self, other: False

    def __bool__(self):
        raise AssertionError
"""


def code_of(fields: Mapping[str, Any], name: str) -> str:
    """Return the code in a row's field, which may be a list of statements."""
    value = structured(fields.get(name))
    lines = value if isinstance(value, list) else [] if is_blank(value) else [value]
    if not all(isinstance(line, str) for line in lines):
        raise BadRowError(f"its {name!r} is neither Python nor a list of statements")
    return "\n".join(lines).replace("\r\n", "\n")


def _starter(fields: Mapping[str, Any], entry_point: str) -> str:
    """Return the row's code that ends in the function's signature, or nothing."""
    for text in (fields[name] for name in _STARTERS if isinstance(fields.get(name), str)):
        nodes = parsed(_runnable(text := text.replace("\r\n", "\n")))
        if not isinstance(nodes, int) and nodes and getattr(nodes[-1], "name", None) == entry_point:
            return str(text)
    return ""


def _runnable(starter: str) -> str:
    return starter if not isinstance(parsed(starter), int) else f"{starter.rstrip()}\n    pass"


@cache  # each row is read twice
def _pass_anything(tests: str, calls: tuple[str, ...], wanted: tuple[str, ...], given: str) -> bool:
    """Return whether some tests pass a solution whose results equal nothing."""
    stand_ins = "".join(f"\n{name} = _Wrong()" for name in wanted if name not in dir(builtins))
    parts = {"starter": given, "reply": _WRONG + stand_ins, "tests": tests}
    return sandbox.failure_of(parts, calls, Answer.time_limit, PythonTests.memory * sandbox.MIB) is None


@cache
def _is_installed(package: str) -> bool:
    """Return whether a program in the sandbox finds a package."""
    finding = f"import importlib.util\nassert importlib.util.find_spec({package!r})"
    return sandbox.failure_of({"reply": finding}, (), Answer.time_limit, PythonTests.memory * sandbox.MIB) is None


class PythonTests(Scorer):
    """The reply's Python passes the row's tests, in a sandbox."""

    metric = "pass@1"
    needs_reference = False
    is_slow = True

    memory: int = option(1024, "The most memory that a program may take, in MiB.", minimum=64, maximum=2**20)

    def check(self) -> None:
        sandbox.require_working()

    def prepare(self, references: list[str], fields: Mapping[str, Any]) -> dict[str, Any]:
        if not any(tests := [code_of(fields, name) for name in _TESTS]):
            raise BadRowError(f"it has no tests, in a field named {', '.join(_TESTS)}")
        entry_point = code_of(fields, "entry_point").strip()
        if entry_point and not entry_point.isidentifier():
            raise BadRowError("its entry_point is not the name of a function")
        run = row_tests("\n".join([*(code_of(fields, name) for name in _SETUP), *tests]), entry_point)
        starter = _starter(fields, entry_point) if entry_point else ""
        # A reply may rely on the starter's imports and helpers, but not on its empty function.
        imports = "\n".join(_IMPORT.findall(code_of(fields, "starter_code")))
        given = f"{_runnable(starter)}\ndel {entry_point}" if starter else imports
        for package in sorted((needed_packages(run.source) | needed_packages(given)) - {"solution"}):
            if not _is_installed(package):
                raise BadRowError(
                    f"it imports {package}, which is not installed, so no reply could pass; install it beside evalkit, "
                    "or import the reply's names from solution"
                )
        if not run.surely_check and _pass_anything(run.source, tuple(run.calls), tuple(run.wanted), given):
            raise BadRowError(
                "its tests check nothing, so any reply would pass; give assert statements, functions named test_..., "
                "or check(candidate) with an entry_point"
            )
        return {"tests": run.source, "calls": run.calls, "wanted": run.wanted, "starter": starter, "given": given}

    def score(self, answer: Answer, reference: str, details: Any) -> Score:
        wanted, starter = details["wanted"], details["starter"]
        if (code := code_in(answer.text, wanted, starter, cut_off=answer.cut_off)) is None:
            return Score(None, 0, explanation="it has no code")
        parts = {"starter": details["given"], "reply": code, "tests": details["tests"]}
        memory = self.memory * sandbox.MIB
        failure = sandbox.failure_of(parts, details["calls"], answer.time_limit, memory, wanted[0] if starter else None)
        return Score(code, failure is None, explanation=failure)
