"""Makes an invocation's runs, one for each step that it is given, and stores them."""

import math
from functools import partial
from typing import Any

from .. import results
from ..analysis.figures import Run, level_name, rate_unit
from ..config import Config
from ..errors import EvalkitError
from ..load.feeder import Feeder
from ..load.pool import Pool
from ..record import Record
from ..report import tables
from ..report.progress import Progress
from ..report.terminal import Terminal
from ..store import queries
from ..store.database import Database
from ..store.writer import Writer
from ..tracking.session import Trackers
from ..workload.source import Source
from . import plan, run_row
from .request_rows import RowMaker
from .run import Execution, begin_order
from .scraper import Scraper
from .signals import Signals
from .stops import Failures, Hopeless
from .target import Destination

_STAGGER_EVENTS = 128  # assumed for a reply whose length is free


class Stopped(Exception):
    """A run was interrupted or aborted, so the invocation goes no further."""


class Runner:
    def __init__(
        self,
        source: Source,
        invocation_id: int,
        config: Config,
        destination: Destination,
        pool: Pool,
        database: Database,
        terminal: Terminal,
        signals: Signals,
        trackers: Trackers,
    ) -> None:
        self.runs: list[Run] = []
        self.invocation_id, self.settings = invocation_id, config.settings
        self._config, self._destination, self._source = config, destination, source
        self._pool, self._database, self._terminal, self._signals = pool, database, terminal, signals
        self._trackers, self._steps = trackers, 0

    def run_steps(self, steps: list[plan.Step]) -> None:
        for step in steps:
            self.step(step)

    def step(self, step: plan.Step) -> list[Run]:
        """A run for each repeat."""
        self._steps += 1
        return [self._run(step, repeat) for repeat in range(self.settings.repeat)]

    def _run(self, step: plan.Step, repeat: int) -> Run:
        settings, source = self.settings, self._source
        if self.runs:
            self._terminal.status(tables.one_line(self.runs[-1]))
            self._signals.sleep(settings.sleep_interval)
        if self._signals.received:
            raise Stopped
        scraper = Scraper(self._destination.metrics_pages, self._config.api.known_metrics, self._terminal.note)
        feeder, execution = self._prepare(step)
        self._signals.defer = True
        run_id = self._add_run(step, repeat)
        writer = Writer(self._database, run_id, self._terminal.note)
        try:
            self._send(run_id, step, feeder, execution, writer, scraper)
            self.runs.append(self._finish(run_id, step, execution))
        except BaseException:
            if lost := writer.abandon():
                self._terminal.message(f"{lost:,} finished requests of run {run_id} were not stored, and are lost.")
            raise
        self._database.checkpoint()
        self._trackers.add(self.runs[-1])
        if self.runs[-1].status != "complete":
            raise Stopped
        source.put_back(step.lengths, [pending.prompt for pending in feeder.pending.values() if pending.seq is None])
        return self.runs[-1]

    def _send(
        self,
        run_id: int,
        step: plan.Step,
        feeder: Feeder[Any],
        execution: Execution,
        writer: Writer,
        scraper: Scraper,
    ) -> None:
        settings, level = self.settings, step.level
        requests = None if feeder.has_conversations else level.number
        failures = Failures(settings.error_limit, requests)
        hopeless = (
            Hopeless(settings.slos, settings.attainment, requests or step.most_requests) if settings.search else None
        )
        maker = partial(RowMaker, self._source.ruler, self._config.redactor, settings.store_text)
        scraper.start(writer)

        def publish(values: dict[str, float]) -> None:
            self._trackers.live({"run_id": run_id, **values})

        label = level_name(level.parallel, level.rate, rate_unit(settings.multi_turn or feeder.has_conversations))
        warmup = math.inf if level.build_up else level.warmup
        with Progress(self._terminal, label, level.number, level.duration, warmup, publish) as progress:
            try:
                execution.run(maker, writer, partial(self._keep, writer, execution), progress, failures, hopeless)
            except Exception:
                writer.close()
                raise
            finally:
                feeder.stop(wait=False)
                scraper.stop()
        scraper.wait()
        writer.close()
        if writer.error:
            execution.abort(f"the database takes no more rows ({writer.error})")

    def _prepare(self, step: plan.Step) -> tuple[Feeder[Any], Execution]:
        config, level, source, network = self._config, step.level, self._source, self._destination.network
        links = self._pool.take(plan.worker_count(self.settings, level))
        cap = step.lengths.min_output or source.default_output
        stagger = cap if config.dataset.synthetic else min(cap, _STAGGER_EVENTS)
        for index, link in enumerate(links):
            link.send(begin_order(config, network, level, stagger, index, len(links)))
        targets = [self._destination.target(replica) for replica in range(len(network.urls))]
        feeder = Feeder(
            level, source.shape_seed, source.prompts(step.lengths, len(self.runs)), config.api, targets, links
        )
        execution = Execution(links, feeder, self._signals)
        try:
            execution.prepare()
            if execution.outcome.status == "aborted" and not self.runs:
                raise EvalkitError(execution.outcome.reason) from feeder.error
        except BaseException:
            feeder.stop(wait=False)
            raise
        return feeder, execution

    def _keep(self, writer: Writer, execution: Execution, row: dict[str, Any], record: Record) -> None:
        writer.add_request(row)

    def _add_run(self, step: plan.Step, repeat: int) -> int:
        place = {"invocation_id": self.invocation_id, "step": self._steps - 1, "repeat": repeat}
        described = run_row.describe(self._config, self._destination, self._source, step)
        with self._database.writing() as connection:
            return queries.add_run(connection, **place, **described)

    def _finish(self, run_id: int, step: plan.Step, execution: Execution) -> Run:
        outcome = execution.outcome
        reason = outcome.reason and self._config.redactor.error(outcome.reason)
        ending: dict[str, Any] = {"status": outcome.status, "stop_reason": reason, "workers": execution.workers}
        ending["scheduled"] = (
            None if reason or outcome.status != "complete" else step.level.scheduled(self._source.shape_seed)
        )
        if self._source.cap_lowered:
            ending["output_tokens"] = None
        ending["peak_gpu_memory"] = self._destination.peak_gpu_memory()
        return results.finish(self._database, run_id, ending, self._terminal.note)
