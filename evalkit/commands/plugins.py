"""`evalkit plugins`."""

from ..config.common import PluginSettings
from ..config.merging import load_plugins
from ..errors import EvalkitError
from ..plugin import registry
from ..report.terminal import wrap
from .base import Call, Command


def _describe(kind: str, name: str) -> list[str]:
    try:
        plugin = registry.find(kind, name)
    except EvalkitError as error:
        return [str(error)]
    summary = plugin.__doc__.strip().partition("\n")[0] if not plugin.__doc__.startswith(f"{plugin.__name__}(") else ""
    flags = " ".join(option.flag for option in plugin.declared().values())
    return [f"{summary} ({registry.origin(kind, name)})", *filter(None, [flags])]


class ListPlugins(Command):
    """List the plugins, with where each comes from and its own flags."""

    settings = (PluginSettings,)
    common = ("plugin",)

    def main(self, call: Call) -> int:
        load_plugins(call.values)
        call.show("\n\n".join(map(_listing, registry.KINDS)))
        return 0


def _listing(kind: str) -> str:
    names, lines = registry.names(kind), [registry.FLAGS[kind]]
    indent = " " * (max(map(len, names), default=0) + 4)
    for name in names:
        summary, *flags = _describe(kind, name)
        lines += [wrap(summary, indent, f"  {name}".ljust(len(indent))), *(wrap(line, indent) for line in flags)]
    return "\n".join(lines)


COMMAND = ListPlugins
