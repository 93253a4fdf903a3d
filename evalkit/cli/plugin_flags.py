"""The chosen plugins decide which flags exist, so a command line is read twice."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..config.evalscope import renamed
from ..config.layers import with_file
from ..config.merging import chosen_plugins, merge
from ..config.settings import Settings
from ..plugin import registry
from .arguments import Parser


def choosing_flags(words: Sequence[str], kind: type[Settings], names: Iterable[str], *more: str) -> dict[str, Any]:
    """Reads only the options in `names`, the flags in `more`, the config file's name and the trackers' flags."""
    first = Parser(kind.command, "", add_help=False)
    for flag in ("--config", *more):
        first.add_argument(flag)
    first.add_options(kind.declared()[name] for name in names)
    add_plugin_options(first, {}, built_in=["tracker"])
    return vars(first.parse_known_args(words)[0])


def chosen_by(given: Mapping[str, Any], kind: type[Settings]) -> dict[str, Any]:
    """The plugins that these few flags choose, with the config file that they name."""
    return merge(renamed(with_file(given)), kind)


def add_plugin_options(parser: Parser, chosen: Mapping[str, Any], built_in: Iterable[str] = ()) -> None:
    """Adds the flags of the chosen plugins, and of every built-in plugin of the kinds in `built_in`."""
    wanted = [
        *chosen_plugins(chosen),
        *((k, name) for k in built_in for name in registry.names(k, built_in_only=True)),
    ]
    seen: set[str] = set()
    for kind, name in wanted:
        own = [option for option in registry.find(kind, name).declared().values() if option.name not in seen]
        seen.update(option.name for option in own)
        parser.add_options(own, f"{registry.FLAGS[kind]} {name}")
