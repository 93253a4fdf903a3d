"""Typed options, declared once: flags, config files, keywords and the reference all come from these."""

import dataclasses
import functools
import json
import math
import os
import re
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, Self, dataclass_transform

import msgspec

from ..errors import EvalkitError, suggest

_TIME_UNITS = {"us": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "min": 60.0, "h": 3600.0}  # each before its own suffixes
# How the rest of evalkit treats an option.
Role = Literal[
    "workload",  # its value is part of the workload's hash
    "plan",  # it selects which runs are made, so it is not stored with any one run
    "resumable",  # it changes neither the requests nor the load, so it may differ on --resume
    "incidental",  # compare does not list it as a difference
    "local",  # it must be given each time, and is never taken from a stored run's options
    "private",  # it is never sent to trackers
    "prompt",  # --store-text none leaves it out
    "verbatim",  # free text from the user, in which only known secrets are masked
    "address",  # a URL, whose password and query are secrets
]
_NOUNS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


class Unquoted(str):
    """An unquoted value in a config file, such as `1.10` or `no`, kept as it was written.

    An option converts it to its own type, as on the command line. Inside a JSON object, where no type is declared,
    `meaning` is used.
    """

    meaning: bool | int | float

    @classmethod
    def of(cls, text: str, meaning: bool | int | float) -> "Unquoted":
        """Return the word as it was written, with the value that the file's format gives it."""
        word = cls(text)
        word.meaning = meaning
        return word


def _resolve_unquoted(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _resolve_unquoted(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_resolve_unquoted(item) for item in value]
    return value.meaning if isinstance(value, Unquoted) else value


@dataclasses.dataclass(frozen=True)
class Option:
    """One option: `kind` is its type without the None, and the rest is as given to `option()`."""

    name: str
    kind: Any
    default: Any
    help: str = ""
    metavar: str | None = None
    short: str | None = None
    group: str | None = None  # its section in the help; an API's option with one is not part of the workload's hash
    minimum: float | None = None
    above: float | None = None
    maximum: float | None = None
    secret: bool = False  # its value is redacted everywhere
    bare: str | None = None  # the value of the flag when it is given without one, or as true
    parse: Callable[[str], Any] | None = None  # converts the flag's text, as `seconds` does
    # It is a fraction, which `5%` always gives. This says what a bare number is: `0.05`, or `5` points out of 100.
    fraction: Literal["decimal", "points"] | None = None
    roles: tuple[Role, ...] = ()

    @property
    def flag(self) -> str:
        """Its name on the command line."""
        return flag_of(self.name)

    @property
    def many(self) -> bool:
        """Whether the flag takes several words."""
        return typing.get_origin(self.kind) in (tuple, list) or self.kind == dict[str, str]

    @property
    def choices(self) -> tuple[str, ...]:
        """The words that it takes, if its type is a `Literal`."""
        return typing.get_args(self.kind) if typing.get_origin(self.kind) is Literal else ()

    def convert(self, value: Any) -> Any:
        """Turn a flag's words, a config file's value or a keyword into the declared type."""
        if self.bare and isinstance(value, Unquoted) and isinstance(value.meaning, bool):
            value = value.meaning
        if self.bare and value is True:
            value = self.bare
        origin = typing.get_origin(self.kind)
        if origin is dict:
            return self._pairs(value) if self.many else self._object(value)
        if self.kind is Any:
            return _resolve_unquoted(value)
        if origin not in (tuple, list):
            return self._scalar(value, self.kind)
        item = typing.get_args(self.kind)[0]
        values = value if isinstance(value, list | tuple | range) else [value]
        if item in (int, float):
            values = [part for v in values for part in (self._split(v) if type(v) is str else [v])]
        return origin(self._scalar(v, item) for v in values)

    def _split(self, numbers: str) -> list[str]:
        if re.search(r"\d,0\d", numbers):
            raise EvalkitError(f"{self.flag}: write {numbers} without a comma, which separates values.")
        return numbers.split(",")

    def _scalar(self, value: Any, kind: Any) -> Any:
        if isinstance(value, Unquoted):
            value = str(value) if kind is str or self.choices else value.meaning
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        elif hasattr(value, "item"):  # a NumPy scalar
            value = value.item()
        if kind is str and type(value) in (int, float):
            value = str(value)
        if self.choices and value not in self.choices:
            hint = suggest(str(value), self.choices)
            raise EvalkitError(f"{self.flag} takes one of {', '.join(self.choices)}, not {value!r}.{hint}")
        try:
            if self.fraction:
                return self._fraction(str(value).strip())
            if isinstance(value, str) and (parse := self.parse or (kind if kind in (int, float) else None)):
                value = parse(value)
            if isinstance(kind, type) and issubclass(kind, os.PathLike):
                return typing.cast(Any, kind)(value)
            value = msgspec.convert(value, kind, strict=False)
        except (ValueError, TypeError):
            shown = "that" if self.secret else repr(value)
            noun = "a percentage such as 5%" if self.fraction else _NOUNS.get(kind, kind)
            raise EvalkitError(f"{self.flag} takes {noun}, not {shown}.") from None
        if kind in (int, float):
            self._check_range(value)
        return value

    def _fraction(self, text: str) -> float:
        number = float(text.removesuffix("%"))
        # A bare 1.0 can only mean all where nothing more than all is allowed.
        is_decimal = number < 1 or (number == self.maximum == 1 and "." in text)
        if number > 0 and not text.endswith("%") and is_decimal != (self.fraction == "decimal"):
            if number > (self.maximum or math.inf):
                raise EvalkitError(f"{self.flag} {text} is no fraction. Write {number:g}% or {number / 100:g}.")
            raise EvalkitError(f"{self.flag} {text} could mean {number:g}% or {number * 100:g}%. Write it with its %.")
        value = number / 100 if text.endswith("%") or self.fraction == "points" else number
        self._check_range(value)
        return value

    def written(self, value: Any) -> Any:
        """Return a converted value in JSON's types, and in a form that `convert` reads as the same again."""
        if self.fraction and (self.fraction == "points" or (value >= 1 and self.maximum != 1)):
            return f"{value * 100:.12g}%"
        return json.loads(json.dumps(value, default=str))

    def _check_range(self, value: float) -> None:
        if not (abs(value) < 2**63 and math.isfinite(value)):
            raise EvalkitError(f"{self.flag} takes a finite number below 2**63 in magnitude, not {value}.")

        def shown(number: float) -> str:
            return f"{number * 100:g}%" if self.fraction else f"{number:,.10g}"

        if self.minimum is not None and value < self.minimum:
            raise EvalkitError(f"{self.flag} must be at least {shown(self.minimum)}, not {shown(value)}.")
        if self.above is not None and value <= self.above:
            raise EvalkitError(f"{self.flag} must be above {shown(self.above)}, not {shown(value)}.")
        if self.maximum is not None and value > self.maximum:
            raise EvalkitError(f"{self.flag} must be at most {shown(self.maximum)}, not {shown(value)}.")

    # The errors of `_pairs` and `_object` never quote the value, which may contain a secret.

    def _pairs(self, value: Any) -> dict[str, str]:
        if isinstance(value, Mapping):
            return {str(key): str(item) for key, item in value.items()}
        words = value if isinstance(value, list | tuple) else [value]
        matches = [re.fullmatch(r"\s*([^=:]+?)\s*[=:](.*)", str(word), re.DOTALL) for word in words]
        if not all(matches):
            raise EvalkitError(f"{self.flag} takes NAME=VALUE pairs; quote a pair that holds a space.")
        return {match[1]: match[2].strip() for match in matches if match}

    def _object(self, value: Any) -> dict[str, Any]:
        example = """such as '{"name": 1}'"""
        try:
            value = json.loads(value if isinstance(value, str) else json.dumps(_resolve_unquoted(value)))
        except (ValueError, TypeError, RecursionError) as error:
            raise EvalkitError(f"{self.flag} takes a JSON object, {example}: {error}.") from None
        if not isinstance(value, dict):
            raise EvalkitError(f"{self.flag} takes a JSON object, {example}.")
        return value


def flag_of(name: str) -> str:
    """Return the flag of an option's name, such as `--max-tokens` for `max_tokens`."""
    return "--" + name.replace("_", "-")


def seconds(text: str) -> float:
    """Parse a duration such as `90`, `300ms`, `1.5m`, `2h` or `1:30`. For use as `option(..., parse=seconds)`."""
    if re.fullmatch(r"\d+(:[0-5]?\d){1,2}", text.strip()):
        return float(sum(int(part) * 60**place for place, part in enumerate(reversed(text.split(":")))))
    unit = next(filter(text.strip().endswith, _TIME_UNITS), "s")
    return float(text.strip().removesuffix(unit)) * _TIME_UNITS[unit]


def option(default: Any, help: str = "", **details: Any) -> Any:
    """Declare an option, with its default and its help text.

        largest: int = option(100, "The largest term.", minimum=1)

    `details` are fields of `Option`, such as `minimum`, `maximum`, `metavar`, `secret` and `parse`.
    """
    metadata = {"help": help, **details}
    if isinstance(default, dict | list):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Options:
    """A frozen dataclass whose annotated attributes are options."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, kw_only=True, repr=False, eq=False)(cls)

    def __post_init__(self) -> None:
        """Override this to validate options against each other, and raise `EvalkitError` if they conflict."""

    @classmethod
    @functools.cache
    def declared(cls) -> dict[str, Option]:
        """Return the class's options by name, with those that it inherits."""
        hints, options = typing.get_type_hints(cls), {}
        for field in dataclasses.fields(typing.cast(Any, cls)):
            kind = hints[field.name]
            if typing.get_origin(kind) in (typing.Union, types.UnionType):
                kind = next(member for member in typing.get_args(kind) if member is not types.NoneType)
            default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
            options[field.name] = Option(field.name, kind, default, **field.metadata)
        return options

    @classmethod
    def build(cls, values: Mapping[str, Any]) -> Self:
        """Make an instance from those of `values` that this class declares. None means not given."""
        given = {}
        for name, declared in cls.declared().items():
            if values.get(name) is not None:
                given[name] = declared.convert(values[name])
            elif declared.default is dataclasses.MISSING:
                raise EvalkitError(f"{declared.flag} is required. {declared.help}".strip())
        return cls(**given)

    def changed(self) -> dict[str, Any]:
        """The options that differ from their defaults, as JSON's types."""
        return {
            name: declared.written(getattr(self, name))
            for name, declared in self.declared().items()
            if getattr(self, name) != declared.default
        }


class Plugin(Options):
    """The base class of every kind of plugin."""

    # Defaults for the run's other options, by name, which apply when this plugin is chosen. An API may also set
    # `file_dataset`: the dataset that reads `--dataset-path` when `--dataset` is not given.
    defaults: ClassVar[Mapping[str, Any]] = {}
