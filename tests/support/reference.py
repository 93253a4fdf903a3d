"""Prints docs/commands.md from the commands' own options. `make docs` runs it."""

import argparse
import inspect
import re
import textwrap
from functools import partial

from evalkit.cli.parser import describe, help_sections, metavar_of, spellings, usage
from evalkit.commands import COMMANDS, load
from evalkit.config.evalscope import EvalscopeFlags
from evalkit_server.command import parser as server_parser

HEAD = """# Commands

`make docs` generates this page from the commands themselves.

| Exit status | Meaning |
|---|---|
| 0 | Done, and any verdict is `pass`. |
| 1 | The [verdict](gates.md#one-verdict) is `fail` or `inconclusive`. |
| 2 | Bad usage, bad input, or the probe failed. |
| 130 | Interrupted. |

Results go to standard output, and progress and messages to standard error. `--debug` shows tracebacks.
Flags cannot be abbreviated. Times take a unit (`300ms`, `2m`) or are seconds. A `FRACTION` is `5%` or `0.05`; a bare
`5` or `1` could be either, and is refused. A flag that several plugins have is listed under the first;
`evalkit plugins` gives each one's flags.
"""


def flag_of(option):
    flags = spellings(option)
    if option.kind is not bool:
        return f"{', '.join(flags)} {metavar_of(option)}{' ...' if option.many else ''}"
    is_plain = option.name.startswith("no_") or option.default is False
    return ", ".join(flags if is_plain else [*flags, option.flag.replace("--", "--no-", 1)])


def sections_of(name):
    """Return a command's description, and under each heading its flags with their help."""
    if name == "serve":
        parser = server_parser()
        parser.formatter_class = partial(argparse.HelpFormatter, width=1000, max_help_position=500)
        _, description, *groups = parser.format_help().split("\n\n")
        choices = partial(re.sub, r"\{(.*)\}", lambda match: match[1].replace(",", "|"))
        return description, {
            title.rstrip(":"): [
                (choices(flag), text)
                for flag, text in (re.split(r" {2,}", line.strip(), maxsplit=1) for line in lines)
                if "--help" not in flag
            ]
            for title, *lines in map(str.splitlines, groups)
        }
    command = load(name)
    options = command.options([*command.plugins({}), *command.built_in_plugins()])
    sections = {"positional arguments": [(usage(options[name]), describe(options[name])) for name in command.arguments]}
    for title, listed in help_sections(command, options).items():
        sections[title] = [(flag_of(one), describe(one)) for one in listed if one.name not in EvalscopeFlags.declared()]
    return inspect.getdoc(command).partition("\n\n")[0], sections


def page():
    lines, of_perf = [HEAD], set()
    for name in COMMANDS:
        description, sections = sections_of(name)
        lines += [f"## evalkit {name}", "", description, ""]
        shared = []
        for title, flags in sections.items():
            is_brief = name in ("eval", "ab", "tune") and title != "common options"
            shared += [f"`{re.search(r'--[a-z0-9-]+', row[0])[0]}`" for row in flags if is_brief and row in of_perf]
            if rows := [(f"`{flag}`", text) for flag, text in flags if not (is_brief and (flag, text) in of_perf)]:
                cells = ("| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in rows)
                lines += [f"| {title} | |", "|---|---|", *cells, ""]
            of_perf |= set(flags) if name == "perf" else set()
        if shared:
            lines += [textwrap.fill(f"As for `perf`: {' '.join(shared)}.", 120, break_on_hyphens=False), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    print(page(), end="")
