"""The SLOs that each class of traffic must meet."""

from typing import Any

from ..analysis.slo import Slo
from ..config.load import LoadSettings
from ..workload.base import WorkloadFacts


def judged_classes(facts: WorkloadFacts, settings: LoadSettings) -> dict[str, dict[str, Any]]:
    """Each class with its SLOs, as `runs.classes` stores them. The run's own SLOs apply to every class."""
    found = {}
    for name, own in facts.classes.items():
        slos = dict.fromkeys(str(Slo.parse(text)) for text in [*settings.slo_texts, *own["slo"]])
        found[name] = {"slo_attainment": settings.slo_attainment, **own, "slo": list(slos)}
    return found
