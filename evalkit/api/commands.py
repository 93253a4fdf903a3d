"""The commands, as functions."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from ..analysis.comparison.changes import Comparison
from ..commands.ab.measure import run_ab
from ..commands.check.measure import CheckResult, run_checks
from ..commands.eval.earlier import Earlier
from ..commands.eval.measure import run_eval
from ..commands.fidelity.judgement import Fidelity
from ..commands.fidelity.measure import run_fidelity
from ..commands.tune.measure import run_tune
from ..commands.tune.plan import build_plan
from ..config.ab import build_ab
from ..config.build import Config, S, build_config
from ..config.check import build_check
from ..config.evalscope import own_options
from ..config.fidelity import build_fidelity
from ..config.inputs import protect_inputs
from ..config.layers import with_file
from ..config.results import database_path
from ..config.settings import EvalSettings, PerfSettings
from ..errors import EvalkitError
from ..redact import Redactor
from ..report.terminal import Terminal
from ..results.results import Results
from ..results.runs import Runs, require_judged
from ..results.selection import Finder
from ..run.attempts import noted_if_refused
from ..run.measurement import run_perf

_SAVED = "The runs so far are saved; evalkit.show() returns them."


def perf(**options: Any) -> Runs:
    """Run a load test. The keywords are the flags of `evalkit perf`, with underscores.

    Raises `EvalkitError` where the command exits with 2. Where it exits with 1, `problems` says why.
    After Ctrl-C the runs are saved, and then `KeyboardInterrupt` is raised.
    """
    return _run(PerfSettings, options, run_perf)


def evaluate(**options: Any) -> Runs:
    """Score a server's answers, as `perf` measures its speed. The keywords are the flags of `evalkit eval`."""
    earlier = Earlier.find(options)
    return _run(EvalSettings, options, partial(run_eval, earlier=earlier), earlier.options() if earlier else None)


def tune(file: str | os.PathLike[str] | None = None, *, resume: str | bool = False, **options: Any) -> Runs:
    """Try each setting of a grid. The keywords override the file's keys. The winner is the result's `tune.best`."""
    with _terminal() as terminal:
        plan = build_plan({"config": file} | options, terminal.redactor, terminal.note)
        runs = run_tune(plan, terminal, "latest" if resume is True else resume or None)
    if runs.interrupted:
        raise KeyboardInterrupt(_SAVED)
    return runs


def ab(url_a: str, url_b: str, **options: Any) -> Comparison:
    """Compare two servers in alternating blocks. The keywords are the flags of `evalkit ab`."""
    with _terminal() as terminal:
        with noted_if_refused(lambda: options, terminal.redactor):
            config = build_ab((url_a, url_b), own_options(options, PerfSettings, terminal.note), terminal.redactor)
            protect_inputs(options, config.sides)
        if config.sides[0].settings.dry_run:
            raise EvalkitError("A dry run has no comparison to return. Use evalkit.perf(dry_run=True) for one side.")
        terminal.quiet = config.sides[0].settings.quiet
        found, runs = run_ab(config, terminal)
        if runs.interrupted:
            raise KeyboardInterrupt(_SAVED)
        if found is None:
            raise EvalkitError(" ".join(runs.problems))
    return found


def fidelity(reference: str | int, candidate: str | int | None = None, **options: Any) -> Fidelity | None:
    """Test whether a server is still the same model. Each side is a URL or a stored run.

    Returns None if it only recorded a reference.
    """
    words = [str(side) for side in (reference, candidate) if side is not None]
    with _terminal() as terminal:
        config = build_fidelity(words, with_file(options), terminal.redactor)
        protect_inputs(options, [side.config for side in config.sides])
        terminal.quiet = config.sides[0].config.settings.quiet
        found, runs = run_fidelity(config, terminal)
        if runs.interrupted:
            raise KeyboardInterrupt(_SAVED)
        if runs.problems:
            raise EvalkitError(" ".join(runs.problems))
    return found


def check(**options: Any) -> list[CheckResult]:
    """Test an endpoint, and return each check's result. The keywords are the flags of `evalkit check`."""
    with _terminal() as terminal:
        config = build_check(with_file(options), terminal.redactor)
        protect_inputs(options, [config.target])
        terminal.quiet = config.target.settings.quiet
        return run_checks(config, terminal).checks


@contextmanager
def _terminal() -> Iterator[Terminal]:
    """Its redactor learns the command's secrets, and masks them in any error that is raised to the caller."""
    terminal = Terminal(Redactor())
    try:
        yield terminal
    except EvalkitError as error:
        error.args = (terminal.redactor.text(str(error)),)
        raise


def _run(
    kind: type[S],
    options: dict[str, Any],
    command: Callable[[Config[S], Terminal], Runs],
    resumed: dict[str, Any] | None = None,
) -> Runs:
    """Run `perf` or `eval`. `resumed` is `options` over those of a stored run."""
    with _terminal() as terminal:
        with noted_if_refused(lambda: {} if resumed else options, terminal.redactor):
            config = build_config(own_options(resumed or options, kind, terminal.note), terminal.redactor, kind)
            protect_inputs(options, [config])
        terminal.quiet = config.settings.quiet
        runs = command(config, terminal)
    if runs.interrupted:
        raise KeyboardInterrupt(_SAVED)
    require_judged(runs)
    return runs


def show(
    run: str | int = "latest",
    *,
    db: str | os.PathLike[str] | None = None,
    gpus: int | None = None,
    gpu_hour_cost: float | None = None,
    expected_rate: float | None = None,
) -> Runs:
    """The results of a stored run, by its id, or of the latest invocation with that name."""
    sizing = {"gpus": gpus, "gpu_hour_cost": gpu_hour_cost, "expected_rate": expected_rate}
    return Finder(database_path(db)).select(run).runs(sizing)


def open_results(path: str | os.PathLike[str] | None = None) -> Results:
    """A database as pandas frames, comparisons and charts."""
    return Results(path)
