"""Classes of traffic: which options each has of its own, and which it takes from the run."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from ..errors import EvalkitError
from ..plugin.options import Option
from .layers import as_keywords, overlay
from .settings import PerfSettings
from .workload import DatasetSettings

WEIGHT = Option("weight", float, 1.0, above=0, maximum=1e12, parse=lambda text: float(text.removesuffix("%")))
_MOST_CLASSES = 100
_OF_THE_WHOLE_RUN = ("classes", "seed")
# The run's own settings keep these too, since they say where to find things.
_ALSO_THE_RUNS = (*_OF_THE_WHOLE_RUN, "data_source", "trust_remote_code", "tokenizer_path")
WORKLOAD_OPTIONS = [name for name in DatasetSettings.declared() if name not in _ALSO_THE_RUNS]
CLASS_OPTIONS = [
    *(name for name in DatasetSettings.declared() if name not in _OF_THE_WHOLE_RUN),
    *("model", "headers", "slo", "slo_attainment"),
]


@contextmanager
def blamed_on(name: str) -> Iterator[None]:
    """Name a class in any error that is raised within."""
    try:
        yield
    except EvalkitError as error:
        raise EvalkitError(f"In the class {name}: {error}") from error


def _converted(values: Mapping[str, Any], name: str) -> Any:
    """Return an option's value in its declared type, or else its default."""
    option = PerfSettings.declared()[name]
    return option.convert(values.get(name, option.default))


def scenario_words(values: Mapping[str, Any]) -> list[str]:
    """Return the scenarios that `--scenario` names, each with its weight if it has one."""
    return re.sub(r"\s*=\s*", "=", ",".join(_converted(values, "scenario"))).replace(",", " ").split()


def _are_classes(scenarios: Sequence[str]) -> bool:
    return len(scenarios) > 1 or "=" in "".join(scenarios)


def options_by_class(values: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return what each class was given; nothing if the run has none. Several scenarios are the short form."""
    words, given = scenario_words(values), values.get("classes")
    if given and words:
        raise EvalkitError("--scenario and classes do not go together. Give each class its own scenario.")
    if _are_classes(words):
        pairs = [word.partition("=") for word in words]
        given = {name: {"scenario": name, "weight": weight if sign else 1} for name, sign, weight in pairs}
        if len(given) < len(pairs):
            raise EvalkitError("--scenario names one twice. For two classes of one scenario, use a config file.")
    if not given:
        return {}
    given = _converted(values, "classes") if isinstance(given, str) else given
    if not isinstance(given, Mapping) or not all(
        isinstance(of_class, Mapping) and re.fullmatch(r"\S.{0,63}", str(name)) for name, of_class in given.items()
    ):
        raise EvalkitError(
            "classes must map names of up to 64 characters to options, such as `chat: {weight: 4, scenario: chat}`."
        )
    if len(given) > _MOST_CLASSES:
        raise EvalkitError(f"There are {len(given):,} classes, and the limit is {_MOST_CLASSES}.")
    return {str(name): overlay({}, as_keywords(of_class)) for name, of_class in given.items()}


def inherited(run: Mapping[str, Any], of_class: Mapping[str, Any]) -> dict[str, Any]:
    """Return a class's options over the run's. Their SLOs and headers add up, so that none of the run's is lost."""
    if "classes" in of_class or _are_classes(scenario_words(of_class)):
        raise EvalkitError("A class has one scenario, and no classes of its own.")
    dropped = ["classes", "scenario", *(["model_mix"] if "model" in of_class else [])]
    if of_class.keys() & {"scenario", "dataset", "dataset_path", "prompt"}:
        dropped += ["dataset", "dataset_path", "prompt"]
    shared = {name: value for name, value in run.items() if name not in dropped}
    values = overlay(shared, {name: value for name, value in of_class.items() if name != "weight"})
    if "slo" in run and "slo" in of_class:
        values["slo"] = tuple(dict.fromkeys([*_converted(run, "slo"), *_converted(of_class, "slo")]))
    if "headers" in run and "headers" in of_class:
        values["headers"] = _converted(run, "headers") | _converted(of_class, "headers")
    return values


def applicable(values: Mapping[str, Any], of_class: Mapping[str, Any]) -> dict[str, Any]:
    """Return a class's options without the run's for conversations and for tools, if the class has none of those."""
    dropped = [] if _converted(values, "multi_turn") else ["min_turns", "max_turns", "think_time"]
    if not ("tools" in values or "dataset_path" in values or values.get("dataset") == "random_agent"):
        dropped += [name for name in values if name.startswith("tool_")]
    return {name: value for name, value in values.items() if name in of_class or name not in dropped}
