"""A mix of traffic classes as one workload."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import Any

from ..load.conversation import Overrides, PlannedTurns
from ..load.feeder import Prompt
from .base import Workload, WorkloadFacts
from .dataset import DatasetWorkload, in_proportion


@dataclass(frozen=True)
class ClassWorkload:
    """One traffic class of a mix."""

    weight: float
    workload: DatasetWorkload
    model: str | None
    overrides: Overrides
    slos: Sequence[str]
    attainment: float
    asked: Mapping[str, Any]  # its API options, as they go into the workload's hash


class MixedWorkload(Workload):
    """The workloads of several traffic classes, which take turns in proportion to their weights."""

    def __init__(self, classes: Mapping[str, ClassWorkload]) -> None:
        self._classes = classes
        self._workloads = workloads = {name: part.workload for name, part in classes.items()}
        total = sum(part.weight for part in classes.values())
        self._fractions = {name: part.weight / total for name, part in classes.items()}
        self.counter = next(iter(workloads.values())).counter
        self.class_counters = {name: workload.counter for name, workload in workloads.items()}
        self.has_conversations = any(workload.has_conversations for workload in workloads.values())

    def first(self) -> Prompt:
        name, workload = next(iter(self._workloads.items()))
        return self._in_class(name, workload.first())

    def prompts(self, run_index: int) -> Iterator[Prompt]:
        supplies = {name: workload.prompts(run_index) for name, workload in self._workloads.items()}
        weights = {name: part.weight for name, part in self._classes.items()}
        for name in in_proportion(weights, Random(f"{self.facts().shape_seed} classes")):
            yield self._in_class(name, next(supplies[name]))

    def _in_class(self, name: str, prompt: Prompt) -> Prompt:
        part = self._classes[name]
        turns = [replace(turn, traffic_class=name, model=turn.model or part.model) for turn in prompt.turns]
        return prompt._replace(script=PlannedTurns(turns), overrides=part.overrides)

    def put_back(self, unsent: Sequence[Prompt]) -> None:
        for name, workload in self._workloads.items():
            workload.put_back([prompt for prompt in unsent if prompt.turns[0].traffic_class == name])

    def facts(self) -> WorkloadFacts:
        each = [workload.facts() for workload in self._workloads.values()]
        classes = {
            name: {"fraction": self._fractions[name], "slo": list(part.slos), "slo_attainment": part.attainment}
            for name, part in self._classes.items()
        }
        name = " ".join(f"{name}={part.weight:g}" for name, part in self._classes.items())
        template = max((facts.template_tokens for facts in each if facts.template_tokens is not None), default=None)
        seeds, sources = (each[0].shape_seed, each[0].text_seed), [key for facts in each for key in facts.sources]
        return WorkloadFacts(name, *seeds, template, None, None, classes=classes, sources=sources)

    def identity(self) -> dict[str, Any]:
        return {
            "classes": {
                name: [round(self._fractions[name], 9), part.workload.identity(), part.asked]
                for name, part in self._classes.items()
            }
        }
