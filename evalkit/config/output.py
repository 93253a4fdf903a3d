"""The options that say what is stored and where, what a result is judged and sized by, and how it is written."""

import os
import re
from collections.abc import Mapping
from functools import partial
from typing import Any, Literal

from ..analysis.comparison import Criteria
from ..analysis.sizing import Assumed
from ..errors import EvalkitError, need
from ..plugin.options import Options, option
from ..postgres_url import is_postgres, refuse_garbled
from .common import FRACTION

DEFAULT_DB = "results/evalkit.db"

_results = partial(option, group="results")
_output = partial(option, group="results", roles=("resumable", "incidental", "local"))
_sizing = partial(option, group="sizing", above=0, roles=("resumable", "incidental"))
_gate = partial(option, group="gate", roles=("incidental", "local"))


def database_path(given: "str | os.PathLike[str] | None") -> str:
    """Return the database that `--db` stands for: a file, or a PostgreSQL URL."""
    location = os.path.expanduser(given or os.environ.get("EVALKIT_DB") or DEFAULT_DB)
    refuse_garbled(location)
    return location


def local_database(given: "str | os.PathLike[str] | None") -> str:
    """Return the file that a measuring command writes, where no fault of a network can lose a row."""
    return next(location for location in map(database_path, (given, None, DEFAULT_DB)) if not is_postgres(location))


class DatabaseSettings(Options):
    """Where runs are stored."""

    db: str | None = _results(
        None,
        f"A SQLite file, or a postgresql:// URL. Default: $EVALKIT_DB, or {DEFAULT_DB}.",
        metavar="PATH",
        roles=("resumable", "incidental", "local", "private"),
    )


class NameSettings(Options):
    """What new runs are called."""

    name: str | None = _results(None, "A name for these runs.", metavar="NAME", roles=("incidental",))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.name is not None and re.fullmatch(r"\d*|latest", self.name):
            raise EvalkitError(f"--name {self.name!r} would be read as a run's id. Choose a name with a letter in it.")


class ProgressSettings(Options):
    """Whether a command shows how far it is."""

    quiet: bool = _results(False, "Show no progress.", roles=("resumable", "incidental"))


class RunSettings(ProgressSettings, NameSettings, DatabaseSettings):
    """What every command that makes runs takes."""

    tag: dict[str, str] = _results({}, "Tags to store with these runs.", metavar="KEY=VALUE", roles=("incidental",))

    def __post_init__(self) -> None:
        super().__post_init__()
        if is_postgres(database_path(self.db)) and self.db:
            need("psycopg", "postgres")


class TrackerSettings(Options):
    """Who else is told of the runs."""

    visualizer: tuple[str, ...] = _results(
        (),
        "Send the results to wandb, swanlab or another tracker.",
        metavar="NAME",
        roles=("resumable", "incidental", "private"),
    )


class RecordingSettings(TrackerSettings, RunSettings):
    """What is recorded of a load."""

    store_text: Literal["head", "full", "none"] = _results(
        "head", "How much of prompts and outputs to store; head is 2,000 characters.", roles=("incidental",)
    )
    server_metrics: tuple[str, ...] = _results(
        (),
        "Scrape Prometheus metrics, of the server or a DCGM exporter. No URL, or auto, means the server's /metrics.",
        metavar="URL",
        bare="auto",
        roles=("resumable", "address"),
    )
    dry_run: bool = _results(
        False, "Show the plan, the first request and the token total. Send nothing.", roles=("resumable",)
    )


class JsonSettings(Options):
    """The output that every result has."""

    json: str | None = _output(None, "Write the results as JSON. Use - for standard output.", metavar="PATH")


class VerdictOutputSettings(JsonSettings):
    """The outputs of a result that has a verdict."""

    junit: str | None = _output(None, "Write the verdict as JUnit XML.", metavar="FILE")
    markdown: bool = _output(False, "Print Markdown, as for a pull request.")


class OutputSettings(VerdictOutputSettings):
    """The outputs of a result that has a verdict and a table of percentiles."""

    all_percentiles: bool = _output(False, "Show all percentiles, from p10 to p99.")


class SizingSettings(Options):
    """What turns a capacity into GPUs and money. It changes nothing that is measured."""

    gpus: int | None = _sizing(None, "The number of GPUs in one replica. Default: 1.", metavar="N")
    gpu_hour_cost: float | None = _sizing(None, "The price of one GPU for an hour.", metavar="PRICE")
    expected_rate: float | None = _sizing(
        None, "The requests per second to size for; conversations, if the run counts those.", metavar="R"
    )


def assumed_by(options: Mapping[str, Any]) -> Assumed:
    """Return what the sizing options among these assume."""
    return Assumed(**SizingSettings.build(options).changed())


class ThresholdSettings(Options):
    """Which changes in which metrics matter."""

    threshold: float = _gate(
        Criteria().threshold,
        "The smallest change that matters, such as 5% or 0.05.",
        **FRACTION | {"maximum": 100},
        minimum=0,
    )
    metric: tuple[str, ...] = _gate(
        (),
        "The metrics to judge, such as ttft.p99. Default: the median ttft, tpot and latency, the tails of ttft and "
        "itl, throughput.output_tokens and failure_share; for evals, accuracy.score or perplexity.per_token.",
        metavar="NAME",
    )


class GateSettings(ThresholdSettings):
    """What a candidate must show to pass against a baseline."""

    strict: bool | None = _gate(
        None, "Exit with status 1 unless the verdict is a pass, as by default. --no-strict lets inconclusive through."
    )
    fail_on_regression: bool = _gate(False, "Exit with status 1 only if a gated metric is shown to be worse.")


class ScoreGateSettings(GateSettings):
    """What a candidate must show, where the two sides may be evals."""

    max_drop: float = _gate(
        Criteria().max_drop,
        "The largest drop in an eval's score that passes, in points out of 100; or rise in a perplexity, in percent. "
        "Default: 2.",
        **FRACTION | {"fraction": "points", "metavar": "POINTS"},
        minimum=0,
    )


def criteria_of(options: Mapping[str, Any]) -> Criteria:
    """Return the criteria that the gate's options among these set."""
    gate = ScoreGateSettings.build(options)
    metrics = [name for word in gate.metric for name in word.split(",")]
    strict = not gate.fail_on_regression if gate.strict is None else gate.strict
    return Criteria(gate.threshold, metrics, strict, gate.max_drop, gate.fail_on_regression)
