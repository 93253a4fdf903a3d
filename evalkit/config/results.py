"""The options that say what is stored, where, and who else is told."""

import os
import re
from functools import partial
from typing import Literal

from ..errors import EvalkitError
from ..plugin.options import Options, option
from ..postgres_url import is_postgres, refuse_garbled

DEFAULT_DB = "results/evalkit.db"

_results = partial(option, group="results")


def database_path(given: "str | os.PathLike[str] | None") -> str:
    """A file, or a PostgreSQL URL."""
    location = os.path.expanduser(given or os.environ.get("EVALKIT_DB") or DEFAULT_DB)
    refuse_garbled(location)
    return location


def local_database(given: "str | os.PathLike[str] | None") -> str:
    """The file that a measuring command writes, where no fault of a network can lose a row."""
    if given and is_postgres(os.fspath(given)):
        raise EvalkitError(
            "Measuring writes to a SQLite file. Leave out --db, and send the runs on afterwards with "
            "`evalkit export --output postgresql://…`."
        )
    location = database_path(given)
    return DEFAULT_DB if is_postgres(location) else location


class ResultSettings(Options):
    db: str | None = _results(
        None,
        f"The SQLite file; for stored runs, also a postgresql:// URL. Default: $EVALKIT_DB, or {DEFAULT_DB}.",
        metavar="PATH",
        roles=("resumable", "incidental", "local", "private"),
    )
    name: str | None = _results(None, "A name for these runs.", metavar="NAME", roles=("incidental",))
    tag: dict[str, str] = _results({}, "Tags to store with these runs.", metavar="KEY=VALUE", roles=("incidental",))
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
    visualizer: tuple[str, ...] = _results(
        (),
        "Send the results to wandb, swanlab or another tracker.",
        metavar="NAME",
        roles=("resumable", "incidental", "private"),
    )
    junit: str | None = _results(
        None, "Write the verdicts as JUnit XML.", metavar="FILE", roles=("resumable", "incidental", "local")
    )
    dry_run: bool = _results(
        False, "Show the plan, the first request and the token total. Send nothing.", roles=("resumable",)
    )
    all_percentiles: bool = _results(
        False, "Show all percentiles, from p10 to p99.", roles=("resumable", "incidental", "local")
    )
    quiet: bool = _results(False, "Show no progress.", roles=("resumable", "incidental"))

    def __post_init__(self) -> None:
        super().__post_init__()
        local_database(self.db)
        if self.name is not None and re.fullmatch(r"\d*|latest", self.name):
            raise EvalkitError(f"--name {self.name!r} would be read as a run's id. Choose a name with a letter in it.")
