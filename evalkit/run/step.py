"""The step, which is what a planner yields and the runner executes."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ..config.stored import redact_option
from ..load.schedule import Load, Schedule
from ..plugin import Api
from ..redact import Redactor
from ..store.rows import RunRow
from ..target.server import TargetServer
from ..workload.base import Workload
from .request_rows import RowMaker
from .sinks import StoreSink
from .stop_rules.base import MakeStopRule

if TYPE_CHECKING:  # the probe does not wait for SQLAlchemy
    from ..store.sqlite import Writer


@dataclass(frozen=True)
class Step:
    """All that one run needs: a target, a workload, a load, stop rules and tags."""

    target: TargetServer
    workload: Workload
    load: Load
    stop_rules: tuple[MakeStopRule, ...] = ()
    tags: Mapping[str, str] = field(default_factory=dict)  # stored with the run, over those of `--tag`
    index: int = 0  # its place in the invocation, which its repeats share
    repeat: int = 0
    make_sink: Callable[["Writer"], StoreSink] = StoreSink  # the sink that stores its rows
    continues: RunRow | None = None  # a stored run to add to, instead of making a new one
    kind: str | None = None  # the run's `kind`, if that is not the command's name
    is_block: bool = False  # one of the blocks of `ab`, which together make one run
    awaits_scores: bool = False  # its run has no score until a second pass
    sender: Callable[[RowMaker, "Writer"], None] | None = None  # sends its requests, in place of the workers
    options: Mapping[str, Any] | None = None  # to store with its run, if they are not the invocation's

    def schedule(self) -> Schedule:
        """Return its arrivals. Each step and repeat has its own, so that no run shares another's luck."""
        return Schedule(self.load, f"{self.workload.facts().shape_seed} {self.index} {self.repeat}")

    def workload_hash(self, redactor: Redactor, *, forced_length: bool) -> str:
        """Return the hash of its prompts, the options of its requests, and the shape of its arrivals.

        The server, a steady load and a fresh seed do not change it. Stored runs are matched by it, so the keys must
        stay.
        """
        asked = self.workload.identity() | {
            "api": request_options(self.target.api, redactor, forced_length=forced_length),
            "burstiness": self.load.burstiness if self.load.rate else None,
        }
        if self.load.stages:
            asked["stages"] = list(map(str, self.load.stages))
        return hashlib.sha256(json.dumps(asked, sort_keys=True).encode()).hexdigest()[:16]


def request_options(api: Api, redactor: Redactor, *, forced_length: bool) -> dict[str, Any]:
    """Return the API's options that shape a request, redacted."""
    declared = api.declared()
    asked = {
        name: redact_option(declared[name], value, redactor)
        for name, value in api.changed().items()
        if not declared[name].group and (name, value) != ("ignore_eos", False)  # which is not sent
    }
    if forced_length and "ignore_eos" in declared:
        asked["ignore_eos"] = True
    return asked
