"""A row's tests, in whichever style they are written, as a program that raises if a reply is wrong."""

import ast
import builtins
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from evalkit.plugin import BadRowError

from .python_source import Function, bound_names, parsed, used_names

_EXITS = ("sys.exit", "exit", "quit")
_PREDICATES = ("all", "bool", "isinstance", "isclose", "allclose", "array_equal", "equals", "startswith", "endswith")
_PYTESTS_OWN = re.compile(r"pytest\.mark\.(?:skip|xfail)|(?<=^def )setup_(?:module|function)", re.MULTILINE)


class RowTests(NamedTuple):
    """A row's tests, ready to run."""

    source: str
    calls: list[str]  # the functions and classes to call after that, as a test runner would
    wanted: list[str]  # the names that they expect of a reply
    surely_check: bool  # one of their assertions is plainly reached, and calls the reply's code


def _statements(source: str) -> list[ast.stmt]:
    """Return the statements of some tests. Those under `if __name__ == "__main__"` are run too."""
    if isinstance(nodes := parsed(source), int):
        raise BadRowError(f"its tests are not valid Python, at their line {nodes}")
    statements = []
    for node in nodes:
        is_main = isinstance(node, ast.If) and "__main__" in ast.unparse(node.test)
        statements += node.body if isinstance(node, ast.If) and is_main else [node]
    return [_BareChecks().visit(_as_meant(node)) for node in statements if "pytest.main(" not in ast.unparse(node)]


def _as_meant(node: ast.stmt) -> ast.stmt:
    """Return an assertion for an exit whose status gives the result."""
    value = node.value if isinstance(node, ast.Expr) else None
    if isinstance(value, ast.Call) and ast.unparse(value.func) in _EXITS:
        return ast.Assert(ast.UnaryOp(ast.Not(), value.args[0])) if value.args else ast.Pass()
    return node


def _is_check(value: ast.expr) -> bool:
    """Return whether an expression is only good for its truth."""
    if isinstance(value, ast.BoolOp):
        return _is_check(value.values[-1])
    if isinstance(value, ast.Call):
        return ast.unparse(value.func).rpartition(".")[2] in _PREDICATES
    return isinstance(value, ast.Compare) or (isinstance(value, ast.UnaryOp) and isinstance(value.op, ast.Not))


class _BareChecks(ast.NodeTransformer):
    """Asserts each check whose result would be lost."""

    def visit_Expr(self, node: ast.Expr) -> ast.stmt:
        check = node.value.elts[0] if isinstance(node.value, ast.Tuple) and node.value.elts else node.value
        return ast.Assert(check) if _is_check(check) else node


class _BareCalls(ast.NodeTransformer):
    """Asserts that no call of one of these `functions` returns False."""

    def __init__(self, functions: Collection[str]) -> None:
        self._functions = functions

    def visit_Expr(self, node: ast.Expr) -> ast.stmt:
        if isinstance(node.value, ast.Call) and ast.unparse(node.value.func) in self._functions:
            as_text = ast.Call(ast.Name("str"), [node.value], [])  # since NumPy has a False of its own
            return ast.Assert(ast.Compare(as_text, [ast.NotEq()], [ast.Constant("False")]))
        return node


def _collected(statements: Sequence[ast.stmt]) -> list[Function | ast.ClassDef]:
    """Return the functions and classes that a test runner would call, unless the tests do so themselves."""
    calls = (node.value for node in statements if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call))
    called, used = {ast.unparse(call.func) for call in calls}, set[str]().union(*map(used_names, statements))
    collected: list[Function | ast.ClassDef] = []
    for node in statements:
        if isinstance(node, ast.ClassDef):
            collected.append(node)
        elif isinstance(node, Function) and node.name.startswith("test") and node.name not in called:
            decorators = " ".join(map(ast.unparse, node.decorator_list))
            if len(node.args.args) <= len(node.args.defaults) or "patch" in decorators:
                collected.append(node)
            elif node.name not in used:
                raise BadRowError(
                    f"its {node.name} takes arguments; pytest's fixtures and parameters are not supported"
                )
    return collected


def _asserts_on(names: set[str], statements: Sequence[ast.stmt]) -> bool:
    tests = (node.test for node in statements if isinstance(node, ast.Assert))
    calls = (part for test in tests for part in ast.walk(test) if isinstance(part, ast.Call))
    return any(isinstance(call.func, ast.Name) and call.func.id in names for call in calls)


def row_tests(source: str, entry_point: str) -> RowTests:
    """Return a row's tests, or raise a BadRowError if some of them could never run or fail."""
    statements = _statements(source)
    for node in (part for statement in statements for part in ast.walk(statement)):
        if isinstance(node, ast.Assert) and isinstance(node.test, ast.Tuple) and node.test.elts:
            raise BadRowError(
                f"its {ast.unparse(node)[:60]!r} asserts a tuple, which is always true; drop the brackets"
            )
        if isinstance(node, ast.Assert) and isinstance(node.test, ast.GeneratorExp):
            raise BadRowError(f"its {ast.unparse(node)[:60]!r} asserts a generator, which is always true; use all()")
    if feature := _PYTESTS_OWN.search(source):
        raise BadRowError(f"its tests use {feature[0]}, which only pytest heeds; write them without it")
    # They may import the reply's names from the module `solution`.
    local = [node for node in statements if getattr(node, "module", None) != "solution"]
    used, bound = (set[str]().union(*map(names, local)) for names in (used_names, bound_names))
    wanted = {entry_point} if entry_point else used - bound
    surely_check = _asserts_on(wanted - set(dir(builtins)), statements)
    check = next((node for node in statements if isinstance(node, Function) and node.name == "check"), None)
    if check and "check" not in used:
        if not entry_point:
            raise BadRowError("its tests define check and never call it; name the function to check as entry_point")
        statements += _statements(f"check({entry_point})")
        surely_check |= _asserts_on({parameter.arg for parameter in check.args.args}, check.body)
    calls = [node.name for node in _collected(statements)]
    functions = [node.name for node in statements if isinstance(node, Function)]
    bare_calls = _BareCalls([name for name in functions if name.startswith(("test", "check"))])
    program = "\n".join(ast.unparse(bare_calls.visit(node)) for node in statements)
    return RowTests(program, calls, sorted(wanted), surely_check)
