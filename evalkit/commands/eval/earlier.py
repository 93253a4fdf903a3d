"""`--resume` and `--rescore`: the runs that they name, and the options that those were made with."""

import json
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...config.build import Config
from ...config.layers import overlay
from ...config.merging import task_words
from ...config.output import local_database
from ...config.settings import EvalSettings
from ...config.stored import is_masked, names_with, without_role
from ...config.target import TargetSettings
from ...config.workload import task_name
from ...errors import EvalkitError
from ...plugin.options import flag_of
from ...postgres_url import is_postgres
from ...redact import MASK
from ...store.queries import require_over
from ...store.rows import RunRow, same_setting
from ...store.store import Store


def _refuse_masked(names: Sequence[str]) -> None:
    if names:
        raise EvalkitError(
            f"The run's option {names[0]} was stored as {MASK}, in whole or in part. Give {flag_of(names[0])} again."
        )


@dataclass(frozen=True)
class Earlier:
    """The stored runs that an eval resumes or scores again, with the options that they were made with."""

    action: str  # resume or rescore
    runs: list[RunRow]
    whole: bool  # a name was given, and not one run's id
    stored: dict[str, Any]  # the invocation's options
    given: dict[str, Any]

    @classmethod
    def find(cls, given: Mapping[str, Any]) -> "Earlier | None":
        """The runs that `resume` or `rescore` names in the options of `eval`, or None if neither is there."""
        actions = [name for name in ("resume", "rescore") if given.get(name) is not None]
        if not actions:
            return None
        if len(actions) > 1:
            raise EvalkitError("--resume and --rescore do not go together. Give one, and then the other.")
        from ...results.selection import Finder  # with NumPy, which a new eval need not wait for

        values = dict(given)
        which = str(values.pop(actions[0]))
        database = local_database(values.get("db"))
        if file := Finder(database).file_in(which):
            raise EvalkitError(
                f"--{actions[0]} writes to the run, so it must be in your own database. Give that file as --db, or "
                f"first copy its runs with `evalkit import {shlex.quote(file[0])}`."
            )
        try:
            with Store(database) as store:
                runs = store.runs(which)
                stored = store.invocation(runs[0].invocation_id).config or {}
        except EvalkitError:
            if not is_postgres(str(values.get("db"))):
                raise
            raise EvalkitError(
                f"--{actions[0]} works on {database}, which has no run {which!r}. First bring it there, with "
                f"`evalkit export {shlex.quote(which)} --db THE_SAME_URL --output {shlex.quote(database)}`."
            ) from None
        if runs[0].invocation_id != runs[-1].invocation_id:
            raise EvalkitError(f"{which} names several commands. Give one at a time.")
        if runs[0].kind != "eval":
            raise EvalkitError(f"Run {runs[0].id} is not an eval. `evalkit runs` lists the runs.")
        require_over(runs)
        return cls(actions[0], runs, not which.isdigit(), stored, values)

    @property
    def invocation_id(self) -> int:
        return self.runs[0].invocation_id

    def run_at(self, step: int, repeat: int) -> RunRow | None:
        return next((run for run in self.runs if (run.step, run.repeat) == (step, repeat)), None)

    def options(self, *, secrets_needed: bool = True) -> dict[str, Any]:
        """Return the options that were given, over the stored ones. Any with a masked secret is left out."""
        masked = self._masked()
        if secrets_needed and self.action == "resume":
            # The server's own are needed only if samples are left to send; see `require_server_secrets`.
            _refuse_masked([name for name in masked if name not in TargetSettings.declared()])
        kept = {name: value for name, value in without_role(self.stored, "local").items() if name not in masked}
        return overlay(kept, self.given)

    def require_server_secrets(self) -> None:
        _refuse_masked(self._masked())

    def _masked(self) -> list[str]:
        """Return the stored options that lost a secret, and that were not given again."""
        stored = without_role(self.stored, "local")
        return [name for name, value in stored.items() if is_masked(name, value) and name not in self.given]

    def require_same(self, config: Config[EvalSettings], but: Collection[str] = ()) -> None:
        free = names_with("resumable").union(but, *(tracker.declared() for tracker in config.trackers.values()))
        lengths = ("output_tokens", "max_tokens")
        for name in sorted(self.given.keys() - free):
            before, now = self.stored.get(name), config.redacted.get(name)
            if name in lengths:
                before = self.stored.get(lengths[0]) or self.stored.get(lengths[1])
            if name == "task":
                before, now = (list(map(task_name, task_words({name: words}))) for words in (before, now))
            if name == "parallel" and not config.settings.rate:
                before = before or [1]
            if not same_setting(before, now):
                was, asked = ("not set" if v is None else json.dumps(v, ensure_ascii=False)[:80] for v in (before, now))
                raise EvalkitError(
                    f"The settings differ: {flag_of(name)} was {was} in run {self.runs[0].id}, and is now {asked}. "
                    f"Leave it out of --{self.action}, or start a new run."
                )
