"""Tells a solution from the examples and the repetitions around it, among a reply's statements."""

import ast
import builtins
import sys
from collections.abc import Collection, Sequence
from typing import NamedTuple

from .python_source import Definition, Function, bound_names, changed_globals, changed_names, used_names, within_scope

_IMPORTS = (ast.Import, ast.ImportFrom)
_DEEPEST = 50  # helpers of helpers


class Statement(NamedTuple):
    """A statement at the top level, with its text."""

    node: ast.stmt
    text: str


Block = list[Statement]


def does_nothing(node: ast.stmt) -> bool:
    """Return whether it is a docstring, `pass` or `...`; or prose that happens to parse, such as "Note: done"."""
    if isinstance(node, ast.AnnAssign):
        return node.value is None
    return isinstance(node, ast.Pass) or (
        isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant | ast.Name)
    )


def _steps(function: Function) -> list[ast.stmt]:
    return [part for part in function.body if not does_nothing(part)]


def returns_in(function: ast.stmt) -> int:
    """Return how many of a function's own statements return or yield."""
    return sum(isinstance(node, ast.Return | ast.Yield) for node in within_scope(function))


def without_quotations(blocks: Sequence[Block], starter: str) -> list[Block]:
    """Leave out each function that only quotes a part of an earlier one, or the signature of one of the starter's."""
    earlier: dict[str, Function] = {}

    def is_quoted(node: ast.stmt) -> bool:
        if not isinstance(node, Function):
            return False
        if not _is_written(node) and f"def {node.name}(" in starter:
            return True
        if whole := earlier.get(node.name):
            lines, all_lines = ("\n".join(map(ast.unparse, _steps(each))) for each in (node, whole))
            if f"{all_lines}\n".startswith(f"{lines}\n") or returns_in(whole) > returns_in(node) == 0:
                return lines != all_lines
        earlier[node.name] = node
        return False

    return [[statement for statement in block if not is_quoted(statement.node)] for block in blocks]


def _is_written(node: ast.stmt) -> bool:
    """Return whether a statement makes a function or a class. A signature that is only restated makes none."""
    if isinstance(node, Function):
        return any(not ast.unparse(part).startswith("raise NotImplemented") for part in _steps(node))
    if isinstance(node, ast.Assign):
        return isinstance(node.value, ast.Lambda | ast.Name | ast.Attribute)
    return isinstance(node, ast.ClassDef)


def places_of(block: Block, wanted: Collection[str]) -> dict[str, list[int]]:
    """Return where a block defines each of the wanted names."""
    places: dict[str, list[int]] = {}
    for at, (node, _) in enumerate(block):
        for name in bound_names(node).intersection(wanted) if _is_written(node) else ():
            places.setdefault(name, []).append(at)
    return places


def _talks_to_a_user(node: ast.stmt) -> bool:
    return not isinstance(node, Definition) and bool(used_names(node) & {"input", "print"})


def solution_in(statements: Block, main: range, wanted: Collection[str], *, is_bare: bool = True) -> str:
    """Return the text of the `main` statements, and of those others that set a name which they or the tests use.

    A later definition of a helper corrects an earlier one, except in bare code, where a base model may run on.
    """
    nodes = [statement.node for statement in statements]
    solutions = set(places_of(statements[main.start : main.stop], wanted))
    kept = {at for at in main if not _talks_to_a_user(nodes[at])}
    main_names = {name for at in kept for name in bound_names(nodes[at])}
    defined, needed = set(main_names), set(wanted).union(*(used_names(nodes[at]) for at in kept))

    def fills_a_table(node: ast.stmt) -> bool:
        return isinstance(node, Function) and not used_names(node) & solutions and bool(changed_globals(node) & needed)

    def is_needed(at: int, node: ast.stmt) -> bool:
        if isinstance(node, _IMPORTS):
            stars = {"*"} if getattr(node, "module", None) in sys.stdlib_module_names else set()
            return bool(bound_names(node) & {*needed, *stars, "sys"} - defined)
        if isinstance(node, Definition):
            may_correct = not is_bare and _is_written(node) and at >= main.stop and node.name not in solutions
            is_registered = any(ast.unparse(each).partition(".")[0] in solutions for each in node.decorator_list)
            return is_registered or (node.name in needed and (may_correct or node.name not in defined))
        if isinstance(node, ast.Assign) and changed_names(node) & solutions:  # as in `f.cache = {}`
            return not used_names(ast.Expr(node.value)) & solutions
        if used_names(node) & solutions or _talks_to_a_user(node):
            return False
        if isinstance(node, ast.Expr) and "sys" in changed_names(node):
            return ast.unparse(node).startswith("sys.set")  # such as the depth of recursion
        if isinstance(node, ast.Expr) and any(fills_a_table(functions[n]) for n in used_names(node) & functions.keys()):
            return True
        return bool(((bound_names(node) - main_names - set(dir(builtins))) | changed_names(node)) & needed)

    functions = {node.name: node for node in nodes if isinstance(node, Function)}
    for _ in range(_DEEPEST):
        before = len(kept)
        for at, node in enumerate(nodes):
            if at not in kept and is_needed(at, node):
                kept.add(at)
                needed |= used_names(node)
                defined |= bound_names(node)
        if len(kept) == before:
            break
    ordered = sorted(kept, key=lambda at: (not isinstance(nodes[at], _IMPORTS), at))
    return "\n".join(statements[at].text for at in ordered)
