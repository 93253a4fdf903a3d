"""Sinks are handed each row, outside the loop that receives them, so a slow one holds up no request."""

from typing import TYPE_CHECKING, Protocol

from ..analysis.slo import Slo
from ..config.settings import Settings
from ..load.messages import Pulse
from ..load.record import Record
from ..load.schedule import Schedule
from ..report.progress import Progress
from ..report.terminal import Terminal
from ..store.rows import RequestRow, ServerSampleRow
from ..workload.base import WorkloadFacts

if TYPE_CHECKING:
    from ..report.live_slo import LiveSlo
    from ..store.sqlite import Writer
    from ..tracking.trackers import LiveSeries


class Sink(Protocol):
    """Something that is handed each row of a run."""

    def add(self, row: RequestRow, record: Record) -> None:
        """Take one request's row. `record` has the reply as it came, neither redacted nor cut."""

    def tick(self) -> str | None:
        """Do periodic work, and return any reason to abort the run. It is also called after `close`."""

    def close(self) -> None: ...


class StoreSink:
    """Stores each row. Every run has one, or a subclass that does more with it."""

    def __init__(self, writer: "Writer") -> None:
        self._writer = writer

    def add(self, row: RequestRow, record: Record) -> None:
        self._writer.add(row)

    def tick(self) -> str | None:
        return self._writer.problem

    def close(self) -> None:
        self._writer.close()

    @property
    def is_busy(self) -> bool:
        """Whether work is put off until later ticks. A run ends when that is done, unless it is interrupted."""
        return False


def _live_slos(facts: WorkloadFacts, settings: Settings) -> list["LiveSlo"]:
    classes = facts.judged_classes(settings)
    if not (settings.slo or any(spec["slo"] for spec in classes.values())):
        return []
    from ..report.live_slo import LiveSlo  # with NumPy, which a run without an SLO need not wait for

    by_class = [LiveSlo([*map(Slo.parse, spec["slo"])], spec["slo_attainment"], name) for name, spec in classes.items()]
    return by_class or [LiveSlo(settings.slos, settings.slo_attainment)]


class Watchers:
    """The sinks that show a run while it goes on: the live view and the trackers."""

    def __init__(
        self,
        facts: WorkloadFacts,
        schedule: Schedule,
        settings: Settings,
        rate_unit: str,
        terminal: Terminal,
        series: "LiveSeries | None",
    ) -> None:
        self._series = series
        self.sinks: list[Progress | LiveSeries] = [series] if series else []
        if not terminal.quiet:
            self.sinks.append(Progress(terminal, schedule, rate_unit, _live_slos(facts, settings)))

    def add_pulse(self, worker: int, pulse: Pulse) -> None:
        for sink in self.sinks:
            sink.window.add_pulse(worker, pulse)

    def add_sample(self, sample: ServerSampleRow) -> None:
        if self._series:
            self._series.add_sample(sample)
