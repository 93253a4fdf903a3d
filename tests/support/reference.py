"""Prints docs/commands.md from the commands' own parsers. `make docs` runs it."""

import argparse
import importlib
import textwrap

from evalkit.cli import COMMANDS

HEAD = """# Commands

`make docs` generates this page from the commands themselves.

| Exit status | Meaning |
|---|---|
| 0 | Done. |
| 1 | A gate failed, a run was aborted, or no request succeeded. |
| 2 | Bad usage, bad input, or the probe failed. |
| 130 | Interrupted. |

Results go to standard output, and progress and messages to standard error. `--debug` shows tracebacks.
Flags cannot be abbreviated. Times take a unit (`300ms`, `2m`) or are seconds. A flag that several plugins have
is listed under the first; `evalkit plugins` gives each one's flags.
"""


def parser_of(command):
    if command == "serve":
        return importlib.import_module("evalkit_server.command").parser()
    module = importlib.import_module(f"evalkit.cli.{command}")
    usual = {"perf": {"api": "openai", "dataset": "random"}, "eval": {"api": "openai"}}.get(command)
    return module.parser(usual, with_built_ins=True) if usual else module.parser()


def row(action):
    value = action.metavar or "|".join(action.choices or ()) or action.dest.upper()
    words = [
        ", ".join(action.option_strings),
        {0: "", "+": f"{value} ...", "*": f"{value} ..."}.get(action.nargs, value),
    ]
    cells = f"`{' '.join(filter(None, words))}`", action.help.replace("%%", "%")
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def page():
    lines = [HEAD]
    for command in COMMANDS:
        parser = parser_of(command)
        lines += [f"## evalkit {command}", "", parser.description.partition("\n\n")[0], ""]
        shared = []
        for group in parser._action_groups if command == "serve" else parser.groups():
            actions = [
                a for a in group._group_actions if a.dest not in ("help", "debug") and a.help != argparse.SUPPRESS
            ]
            same = [a for a in actions if command == "eval" and row(a) in lines]
            shared += [f"`{action.option_strings[0]}`" for action in same]
            if own := [row(action) for action in actions if action not in same]:
                lines += [f"| {group.title} | |", "|---|---|", *own, ""]
        if shared:
            lines += [textwrap.fill(f"As for `perf`: {' '.join(shared)}.", 120, break_on_hyphens=False), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    print(page(), end="")
