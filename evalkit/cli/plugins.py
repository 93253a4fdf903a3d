"""`evalkit plugins`."""

from collections.abc import Sequence

from ..errors import EvalkitError
from ..plugin import registry
from ..report.terminal import Terminal, wrap
from .arguments import Parser


def parser() -> Parser:
    made = Parser("plugins", "List the plugins, with where each comes from and its own flags.", common=["plugin"])
    made.add_shared("plugin")
    return made


def _describe(kind: str, name: str) -> list[str]:
    try:
        plugin = registry.find(kind, name)
    except EvalkitError as error:
        return [str(error)]
    summary = plugin.__doc__.strip().partition("\n")[0] if not plugin.__doc__.startswith(f"{plugin.__name__}(") else ""
    flags = " ".join(option.flag for option in plugin.declared().values())
    return [f"{summary} ({registry.origin(kind, name)})", *filter(None, [flags])]


def run(words: Sequence[str], terminal: Terminal) -> int:
    for file in parser().read(words)["plugin"] or []:
        registry.load_file(file)
    sections = []
    for kind in registry.KINDS:
        names = registry.names(kind)
        indent = " " * (max(map(len, names), default=0) + 4)
        lines = [registry.FLAGS[kind]]
        for name in names:
            summary, *flags = _describe(kind, name)
            lines += [wrap(summary, indent, f"  {name}".ljust(len(indent))), *(wrap(line, indent) for line in flags)]
        sections.append("\n".join(lines))
    terminal.result("\n\n".join(sections))
    return 0
