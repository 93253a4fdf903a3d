"""The sinks that show a run while it goes on: the live view and the trackers."""

from typing import TYPE_CHECKING

from ..analysis.slo import Slo
from ..config.settings import Settings
from ..load.messages import Pulse
from ..load.schedule import Schedule
from ..report.progress import Progress
from ..report.terminal import Terminal
from ..store.rows import ServerSampleRow
from ..tracking.live import LiveSeries
from .judged_classes import judged_classes
from .step import Step

if TYPE_CHECKING:
    from ..report.live_slo import LiveSlo


def _live_slos(step: Step, settings: Settings) -> list["LiveSlo"]:
    classes = judged_classes(step.workload.facts(), settings)
    if not (settings.slo or any(own["slo"] for own in classes.values())):
        return []
    from ..report.live_slo import LiveSlo  # with NumPy, which a run without an SLO need not wait for

    by_class = [LiveSlo(list(map(Slo.parse, own["slo"])), own["slo_attainment"], name) for name, own in classes.items()]
    return by_class or [LiveSlo(settings.slos, settings.attainment)]


class Watchers:
    def __init__(
        self,
        step: Step,
        schedule: Schedule,
        settings: Settings,
        rate_unit: str,
        terminal: Terminal,
        series: LiveSeries | None,
    ) -> None:
        self._series = series
        self.sinks: list[Progress | LiveSeries] = [series] if series else []
        if not terminal.quiet:
            self.sinks.append(Progress(terminal, schedule, rate_unit, _live_slos(step, settings)))

    def add_pulse(self, worker: int, pulse: Pulse) -> None:
        for sink in self.sinks:
            sink.window.add_pulse(worker, pulse)

    def add_sample(self, sample: ServerSampleRow) -> None:
        if self._series:
            self._series.add_sample(sample)
