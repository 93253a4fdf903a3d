"""`--resume` and `--rescore`: the runs that they name, and the options that those were made with."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from .. import config_file
from ..config import Config
from ..errors import EvalkitError
from ..options import flag_of
from ..redact import MASK
from ..settings import database_path
from ..store import queries
from ..store.database import Database

# These change neither what is asked nor how hard. What the files hold is checked by its hash.
_FREE = {
    *("url", "port", "api_key", "headers", "wait", "no_test_connection", "model"),
    *("dataset_path", "encoding", "data_source", "tokenizer_path", "trust_remote_code", "plugin"),
    *("retries", "max_errors", "sleep_interval", "min_score", "fail_on_slo"),
    *("db", "server_metrics", "visualizer", "quiet", "dry_run"),
    *("connect_timeout", "read_timeout", "total_timeout", "ca_cert", "client_cert", "client_key", "insecure"),
    *("workers", "ray", "transport"),
}


@dataclass(frozen=True)
class Earlier:
    action: str  # resume or rescore
    runs: list[dict[str, Any]]
    whole: bool  # a name was given, and not one run's id
    stored: dict[str, Any]  # the invocation's options
    given: dict[str, Any]

    @classmethod
    def find(cls, given: Mapping[str, Any]) -> "Earlier | None":
        """From the options of `eval`, with `resume` and `rescore` among them."""
        actions = [name for name in ("resume", "rescore") if given.get(name) is not None]
        if not actions:
            return None
        if len(actions) > 1:
            raise EvalkitError("--resume and --rescore do not go together. Give one, and then the other.")
        values = config_file.with_file(given)
        which = str(values.pop(actions[0]))
        with Database(database_path(values.get("db"))) as database, database.reading() as connection:
            runs = queries.find_runs(connection, which)
            stored = queries.invocation(connection, runs[0]["invocation_id"])["config"]
        if runs[0]["kind"] != "eval":
            raise EvalkitError(f"Run {runs[0]['id']} is not an eval. `evalkit runs` lists the runs.")
        queries.require_over(runs)
        return cls(actions[0], runs, not which.isdigit(), stored, values)

    @property
    def invocation_id(self) -> int:
        return int(self.runs[0]["invocation_id"])

    def run_at(self, step: int, repeat: int) -> dict[str, Any] | None:
        return next((run for run in self.runs if (run["step"], run["repeat"]) == (step, repeat)), None)

    def options(self, *, secrets_needed: bool = True) -> dict[str, Any]:
        """Those given, laid over the stored ones."""
        kept = {name: value for name, value in self.stored.items() if name not in ("api_key", "db")}
        for name in [name for name in kept if config_file.is_masked(name, kept[name]) and name not in self.given]:
            if secrets_needed and self.action == "resume":
                raise EvalkitError(
                    f"The run's {name} was stored as {MASK}, in whole or in part. Give {flag_of(name)} again."
                )
            del kept[name]
        return config_file.overlay(kept, self.given)

    def require_same(self, config: Config, but: Collection[str] = ()) -> None:
        free = _FREE.union(but, *(tracker.declared() for tracker in config.trackers.values()))
        lengths = ("output_tokens", "max_tokens")
        for name in sorted(self.given.keys() - free):
            before, now = self.stored.get(name), config.redacted.get(name)
            if name in lengths:
                before = self.stored.get(lengths[0]) or self.stored.get(lengths[1])
            if name == "parallel" and not config.settings.rate:
                before = before or [1]
            if before != now:
                was, asked = ("not set" if v is None else json.dumps(v, ensure_ascii=False)[:80] for v in (before, now))
                raise EvalkitError(
                    f"The settings differ: {flag_of(name)} was {was} in run {self.runs[0]['id']}, and is now {asked}. "
                    f"Leave it out of --{self.action}, or start a new run."
                )
