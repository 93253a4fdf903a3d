"""A mix of traffic classes as one workload. Arrivals are divided among the classes by weight."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import Any

from ..load.conversation import Overrides, PlannedTurns
from ..load.feeder import Prompt
from .base import WorkloadFacts
from .dataset import DatasetWorkload
from .users import in_proportion


@dataclass(frozen=True)
class ClassWorkload:
    weight: float
    workload: DatasetWorkload
    model: str | None
    overrides: Overrides
    slos: Sequence[str]
    attainment: float
    asked: Mapping[str, Any]  # its API options, as they go into the workload's hash


class MixedWorkload:
    def __init__(self, classes: Mapping[str, ClassWorkload]) -> None:
        self._classes = classes
        workloads = [own.workload for own in classes.values()]
        self.counter = workloads[0].counter
        self.class_counters = {name: own.workload.counter for name, own in classes.items()}
        self.has_conversations = any(workload.has_conversations for workload in workloads)

    def first(self) -> Prompt:
        name = next(iter(self._classes))
        return self._in_class(name, self._classes[name].workload.first())

    def prompts(self, run_index: int) -> Iterator[Prompt]:
        supplies = {name: own.workload.prompts(run_index) for name, own in self._classes.items()}
        weights = {name: own.weight for name, own in self._classes.items()}
        for name in in_proportion(weights, Random(f"{self.facts().shape_seed} classes")):
            yield self._in_class(name, next(supplies[name]))

    def _in_class(self, name: str, prompt: Prompt) -> Prompt:
        own = self._classes[name]
        turns = [replace(turn, traffic_class=name, model=turn.model or own.model) for turn in prompt.turns]
        return prompt._replace(script=PlannedTurns(turns), overrides=own.overrides)

    def put_back(self, unsent: Sequence[Prompt]) -> None:
        for name, own in self._classes.items():
            own.workload.put_back([prompt for prompt in unsent if prompt.turns[0].traffic_class == name])

    def facts(self) -> WorkloadFacts:
        each = [own.workload.facts() for own in self._classes.values()]
        total = sum(own.weight for own in self._classes.values())
        classes = {
            name: {"fraction": own.weight / total, "slo": list(own.slos), "slo_attainment": own.attainment}
            for name, own in self._classes.items()
        }
        name = " ".join(f"{name}={own.weight:g}" for name, own in self._classes.items())
        templates = [facts.template_tokens for facts in each if facts.template_tokens is not None]
        template = max(templates, default=None)
        seeds, sources = (each[0].shape_seed, each[0].text_seed), [own for facts in each for own in facts.sources]
        return WorkloadFacts(name, *seeds, template, None, None, classes=classes, sources=sources)

    def identity(self) -> dict[str, Any]:
        total = sum(own.weight for own in self._classes.values())
        return {
            "classes": {
                name: [round(own.weight / total, 9), own.workload.identity(), own.asked]
                for name, own in self._classes.items()
            }
        }
