"""`perf` and `eval`, from settings to runs. Everything that can be refused is refused before any load is sent."""

import secrets
import time
from contextlib import ExitStack, suppress

from .. import results
from ..config import Config
from ..errors import EvalkitError
from ..eval_settings import EvalSettings
from ..load.dialogue import request_for
from ..load.pool import Pool
from ..report.terminal import Terminal
from ..results import Runs
from ..settings import Settings, database_path
from ..store import queries
from ..store.database import Database
from ..tracking.session import Trackers
from ..workload import shaping, tokenizer
from ..workload.exam import Exam
from ..workload.lengths import Ruler
from ..workload.source import Source
from . import attempts, own_server, plan, search
from .earlier import Earlier
from .exam_runner import ExamRunner
from .preview import preview
from .probe import Probe
from .rescore import rescore
from .runner import Runner, Stopped
from .signals import Signals
from .sweep import sweep
from .target import Destination

_SHAPE_SEED = 0
_DEMONSTRATION_OUTPUT = 32


def run(config: Config, terminal: Terminal, earlier: Earlier | None = None) -> Runs:
    settings = config.settings
    if earlier and earlier.action == "rescore":
        return rescore(config, earlier, terminal)
    if earlier and settings.dry_run:
        raise EvalkitError("--dry-run and --resume do not go together. `evalkit show` says what is missing.")
    if earlier:
        earlier.require_same(config)
    for note in config.notes:
        terminal.note(note)
    with attempts.noted_if_refused(lambda: {} if earlier else settings.changed(), config.redactor):
        steps, destination = plan.steps(settings), Destination(config)
        for step in steps:
            plan.check_limits(settings, step.level)
    if settings.parallel and settings.rate and plan.worker_count(settings, steps[0].level) > 1:
        terminal.note("Each worker has its share of --parallel, so a request may wait while another has a free slot.")
    if settings.dry_run:
        destination.model = destination.model or "(the first that the server lists)"
        source = _source(config, destination, _ruler(config, destination), steps, terminal)
        return Runs(plan=preview(config, destination, source, _fitted(steps, source)))
    with Signals() as signals, ExitStack() as stack:
        database = stack.enter_context(Database(database_path(settings.db), create=True, note=terminal.note))
        invocation_id = earlier.invocation_id if earlier else _record(config, database)
        pool = _pool(settings, stack)
        pool.start(plan.worker_count(settings, steps[0].level))  # they load while we do
        if server := destination.server:
            whose = (
                "evalkit's own demo server, not yours (give --url for that)"
                if destination.demonstration
                else "a local server"
            )
            terminal.note(f"Measuring {whose}. Starting it with {server.model}, which is downloaded if need be.")
            stack.enter_context(own_server.running(server, destination.network, settings.wait))
        source = _checked_source(config, destination, steps, terminal)
        steps = _fitted(steps, source)
        trackers = stack.enter_context(Trackers(config.trackers, database, terminal))
        name = settings.name or f"{destination.model}_{time.strftime('%Y%m%d_%H%M%S')}"
        trackers.start(name, {"model": destination.model, **config.redacted})
        parts = invocation_id, config, destination, pool, database, terminal, signals, trackers
        runner = ExamRunner(source, earlier, *parts) if isinstance(source, Exam) else Runner(source, *parts)
        runs = _run_all(runner, steps, database, terminal)
        trackers.finish(runs)
        runs.interrupted = signals.received
        return runs


def _record(config: Config, database: Database) -> int:
    """Before anything can fail, so that a gate knows of a command that made no run."""
    with database.writing() as connection:
        return queries.add_invocation(connection, config.redacted)


def _fitted(steps: list[plan.Step], source: Source) -> list[plan.Step]:
    if isinstance(source, Exam):
        return plan.each_once(steps, len(source.samples))
    return plan.replay(source.settings, source.times) if source.times else steps


def _pool(settings: Settings, stack: ExitStack) -> Pool:
    if settings.ray:
        from ..load.ray_workers import cluster

        pool = Pool(stack.enter_context(cluster(settings.ray)), remote=True)
    else:
        pool = Pool()
    stack.callback(pool.close)
    return pool


def _ruler(config: Config, destination: Destination) -> Ruler:
    settings = config.settings
    origin = (settings.data_source, settings.trust_remote_code)
    found: tokenizer.Tokenizer | None
    if settings.tokenizer_path:
        found = tokenizer.load(settings.tokenizer_path, *origin)
    else:
        found = tokenizer.guess(destination.model or "", *origin, download=not settings.dry_run)
    return Ruler(found, config.api.is_chat(destination.target()), config.api.template_variables())


def _source(
    config: Config, destination: Destination, ruler: Ruler, steps: list[plan.Step], terminal: Terminal
) -> Source:
    settings = config.settings
    if config.task and isinstance(settings, EvalSettings):
        source: Source = Exam(config.task, settings, ruler, terminal.note)
    else:
        seeds = (_SHAPE_SEED, secrets.randbits(62)) if settings.seed is None else (settings.seed, settings.seed)
        output = _DEMONSTRATION_OUTPUT if destination.demonstration else None
        source = Source(config.dataset, settings, ruler, seeds, terminal.note, output)
    for lengths in dict.fromkeys(step.lengths for step in steps):
        turn = source.first(lengths).turns[0]
        request = request_for(config.api, turn, destination.target())
        cap = request.max_tokens
        if list(turn.allowed_token_ids) not in ([], list(request.allowed_token_ids)):
            raise EvalkitError(
                f"--api {settings.api} with these options does not send the labels as allowed_token_ids. "
                "Use --api openai, or leave out --constrain."
            )
        if len(settings.output_tokens) > 1 and cap not in (None, turn.max_tokens):
            raise EvalkitError(f"Requests ask for {cap} tokens at every step of --output-tokens. Take out that cap.")
    return source


def _checked_source(config: Config, destination: Destination, steps: list[plan.Step], terminal: Terminal) -> Source:
    """The user's own files are checked before the probe. Downloads wait until after, so that it fails fast."""
    settings, probe = config.settings, Probe(config, destination, terminal.note)
    probe.find_model()
    ruler = _ruler(config, destination) if settings.dataset_path or settings.tokenizer_path else None
    source = _source(config, destination, ruler, steps, terminal) if ruler and settings.dataset_path else None
    if source:
        first = source.first(steps[0].lengths).turns[0]
        probe.check(first.fields.get("tools") or first.tools)
    else:
        probe.check(shaping.read_tools(settings.tools, settings.encoding) if settings.tools else ())
    ruler = ruler or _ruler(config, destination)
    probe.calibrate(ruler)
    filtered = any(step.lengths.min_input or step.lengths.max_input for step in steps)
    if source is None or (ruler.correction and filtered):
        source = _source(config, destination, ruler, steps, terminal)
    source.context_length = destination.context_length
    return source


def _run_all(runner: Runner, steps: list[plan.Step], database: Database, terminal: Terminal) -> Runs:
    settings, searcher, finished = runner.settings, search.Searcher(runner, terminal.note), False
    with suppress(Stopped):
        if settings.search:
            searcher.run()
        elif settings.sweep:
            terminal.note(sweep(runner))
        else:
            runner.run_steps(steps)
        finished = True
    runs = Runs(
        runner.runs,
        search=searcher.result(finished) if settings.search else None,
        under_load=results.load_effect(database, runner.runs),
        gated=settings.fail_on_slo,
        min_score=settings.min_score if isinstance(settings, EvalSettings) else None,
    )
    if runs.search:
        with suppress(EvalkitError), database.writing() as connection:  # a full disk has been reported
            queries.set_search(connection, runner.invocation_id, runs.search.to_dict())
    return runs
