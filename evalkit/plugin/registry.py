"""Finds plugins by name: entry points, `--plugin` files and decorated classes. Each loads on first use."""

import functools
import importlib
import importlib.util
import re
import sys
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from ..errors import CLOSE_MATCH, EvalkitError, suggest
from .api import Api
from .check import Check
from .dataset import Dataset
from .task import Scorer, Task
from .tracker import Tracker

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

KINDS = {"api": Api, "dataset": Dataset, "task": Task, "scorer": Scorer, "check": Check, "tracker": Tracker}
FLAGS = {
    "api": "--api",
    "dataset": "--dataset",
    "task": "--task",
    "scorer": "scorer",  # it has no flag, and is named in a task's file
    "check": "check --only",
    "tracker": "--visualizer",
}
_FILE_MODULE = "evalkit_plugin_file_"

C = TypeVar("C", bound=type)
_registered: dict[str, dict[str, type]] = {kind: {} for kind in KINDS}


def register(name: str) -> Callable[[C], C]:
    """A class decorator that registers a plugin under a name. A plugin with an entry point does not need it."""

    def decorate(cls: C) -> C:
        kind = _kind_of(cls)
        if kind is None:
            raise TypeError(f"@register needs a subclass of {' or '.join(base.__name__ for base in KINDS.values())}")
        _registered[kind][name] = cls
        return cls

    return decorate


def _kind_of(cls: Any) -> str | None:
    return next((kind for kind, base in KINDS.items() if isinstance(cls, type) and issubclass(cls, base)), None)


@functools.cache
def _entry_points() -> dict[str, dict[str, "EntryPoint"]]:
    from importlib.metadata import entry_points

    everything = entry_points()
    # Built-ins come last, so that no installed package takes over their names.
    return {
        kind: {e.name: e for e in sorted(everything.select(group=f"evalkit.{kind}s"), key=_is_built_in)}
        for kind in KINDS
    }


def _is_built_in(entry: "EntryPoint") -> bool:
    return entry.module.startswith("evalkit_plugins.")


def names(kind: str, *, built_in_only: bool = False) -> list[str]:
    """Return the sorted names of the plugins of a kind."""
    if built_in_only:
        return sorted(name for name, entry in _entry_points()[kind].items() if _is_built_in(entry))
    return sorted({*_entry_points()[kind], *_registered[kind]})


def origin(kind: str, name: str) -> str:
    """Return the package or file that a plugin comes from."""
    if name in _registered[kind]:
        return Path(address(_registered[kind][name])[0]).name
    entry = _entry_points()[kind][name]
    return "built in" if _is_built_in(entry) else entry.dist.name if entry.dist else entry.module


def find(kind: str, name: str) -> Any:
    """Return the plugin class of that name. Anything after a colon, as in `hf:owner/name`, is left for the plugin."""
    if name not in _registered[kind]:  # a file's path may have a colon too
        name = name.partition(":")[0]
    if name in _registered[kind]:
        return _registered[kind][name]
    if name not in _entry_points()[kind]:
        known = names(kind)
        if kind in ("dataset", "task") and Path(name).suffix:
            takes = "a plugin's name" if kind == "dataset" else "a plugin's name, or a task's TOML or YAML file"
            raise EvalkitError(f"{FLAGS[kind]} takes {takes}. Give a file of data as --dataset-path {name}.")
        hint = _suggest_task(name, known) if kind == "task" else suggest(name, known)
        raise EvalkitError(
            f"There is no {FLAGS[kind]} {name}.{hint} Choose from: {', '.join(known)}.\n"
            "For one of your own, add --plugin FILE.py."
        )
    try:
        cls = _entry_points()[kind][name].load()
        if _kind_of(cls) != kind:
            raise TypeError(f"it is not a subclass of evalkit.plugin.{KINDS[kind].__name__}")
        cls.declared()
    except (Exception, SystemExit) as error:
        raise EvalkitError(
            f"The {kind} plugin {name} is broken ({type(error).__name__}: {error}). "
            f"Fix or uninstall {origin(kind, name)}."
        ) from error
    return cls


def find_scorer(name: str, /, **options: Any) -> Scorer:
    """Return an instance of the named scorer plugin, with these options."""
    kind = find("scorer", name)
    if unknown := sorted(options.keys() - kind.declared().keys()):
        known = ", ".join(kind.declared()) or "none"
        raise EvalkitError(f"The scorer {name} has no option {unknown[0]}. It has: {known}.")
    scorer: Scorer = kind.build(options)
    return scorer


def load_file(path: str) -> Any:
    """Import a `--plugin` file. It is imported again only if its contents have changed."""
    file = Path(path).expanduser().resolve()
    if not file.is_file():
        raise EvalkitError(f"--plugin {path}: there is no such file.")
    name = f"{_FILE_MODULE}{zlib.crc32(bytes(file) + file.read_bytes()):x}"
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, file)
    if spec is None or spec.loader is None:
        raise EvalkitError(f"--plugin {path}: give a Python file, ending in .py.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
        if not any(cls.__module__ == name for of_kind in _registered.values() for cls in of_kind.values()):
            raise TypeError('no class in it is decorated with @register("name")')
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        raise EvalkitError(f"--plugin {path} cannot be loaded: {type(error).__name__}: {error}") from error
    return module


def address(cls: type) -> tuple[str, str]:
    """Return the module or file of a class, and its name there, for another process to `load_address`."""
    if cls.__module__.startswith(_FILE_MODULE):
        return str(sys.modules[cls.__module__].__file__), cls.__qualname__
    return cls.__module__, cls.__qualname__


def load_address(source: str, name: str) -> Any:
    """Import the class that `address` describes."""
    if source == "__main__" or "<locals>" in name:
        raise EvalkitError(f"Workers cannot import {name}. Move it to a file, and name that with --plugin.")
    module = load_file(source) if Path(source).is_absolute() else importlib.import_module(source)
    return functools.reduce(getattr, name.split("."), module)


def _suggest_task(word: str, tasks: Iterable[str]) -> str:
    """Like `suggest`, but only for a slip of the hand, or for a version of a task such as mmmu_pro.

    Benchmarks of different kinds are a letter apart, as MMMU and MMLU are, or GQA and GPQA.
    """
    import difflib

    parts = re.findall(r"[^\W_]+", word.lower())
    bare, spelled = "".join(parts), {re.sub(r"[\W_]", "", task.lower()): task for task in tasks}
    near = [name for name in spelled if name[:1] == bare[:1] and set(name) == set(bare)]  # letters swapped or doubled
    near = difflib.get_close_matches(bare, near, n=1, cutoff=CLOSE_MATCH)
    near += [name for count in range(len(parts), 0, -1) if (name := "".join(parts[:count])) in spelled]
    near += [name for name in difflib.get_close_matches(bare, spelled, cutoff=0.9) if name[0] == bare[0]]
    near += [name for name in spelled if len(bare) >= 3 and name.startswith(bare)]
    return f" Did you mean {spelled[near[0]]}?" if near else ""
