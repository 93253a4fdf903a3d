"""What a report is made from: the runs that one word of the command line names, with what is known of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..analysis import sweeps
from ..analysis.comparison.changes import UnderLoad
from ..analysis.comparison.shifts import History
from ..analysis.ranking import Ranking
from ..analysis.run import Run, Search
from ..analysis.run_data import RunData
from ..analysis.sizing import Sizing
from ..commands.fidelity.judgement import Fidelity
from ..store.rows import FIDELITY, SCORING


@dataclass(frozen=True)
class Group:
    label: str
    stored: Sequence[RunData]
    gpus: int = 1
    search: Search | None = None
    under_load: UnderLoad | None = None
    sizing: Sizing | None = None
    tune: Ranking | None = None
    fidelity: Fidelity | None = None
    checks: Sequence[Mapping[str, Any]] = field(default_factory=list)
    history: History | None = None

    @property
    def runs(self) -> list[Run]:
        return [stored.run for stored in self.stored]

    @property
    def is_load(self) -> bool:
        """The requests of `fidelity` and `check` say nothing of speed."""
        return any(run.kind not in (FIDELITY, SCORING, "check") for run in self.runs)

    @property
    def is_one_server(self) -> bool:
        """Whether it can be ranked against other groups, or compared with one."""
        return self.is_load and not self.tune

    @property
    def deciding(self) -> list[RunData]:
        """The runs that its answer rests on. A search's other probes are meant to be short, or to fail."""
        if self.tune:
            return [stored for stored in self.stored if stored.run.id in self.tune.deciding_runs]
        if self.search:
            return [stored for stored in self.stored if stored.run.id == (self.search.best_run or self.runs[-1].id)]
        return list(self.stored) if self.is_load else []

    @property
    def marked(self) -> list[int]:
        """The runs that a reader will look at first."""
        if self.tune:
            return [entry.run for entry in self.tune.ranking[:1] if entry.run]
        return [self.deciding[0].run.id] if self.search and self.deciding else sweeps.knees(self.runs)
