"""`--resume` and `--rescore`: the runs that they name, and the options that those were made with."""

import json
import os
import shlex
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from ...config.build import Config
from ...config.layers import overlay
from ...config.merging import task_words
from ...config.output import local_database
from ...config.settings import EvalSettings
from ...config.stored import is_masked, names_with, without_role
from ...config.workload import task_name
from ...errors import EvalkitError, NoSuchRunError
from ...plugin.options import flag_of
from ...postgres_url import is_postgres
from ...redact import MASK
from ...store.queries import require_over
from ...store.rows import RunRow, same_setting
from ...store.store import Store


def _stored_runs(action: str, which: str, db: Any) -> tuple[list[RunRow], dict[str, Any]]:
    """Return the runs that a word names in the file that an eval writes, and the options of their command."""
    from ...results.selection import Finder  # with NumPy, which a new eval need not wait for

    database, is_shared = local_database(db), is_postgres(str(db))
    if file := Finder(database).file_in(which):
        raise EvalkitError(
            f"--{action} writes to the run, so it must be in your own database. Give that file as --db, or "
            f"first copy its runs with `evalkit import {shlex.quote(file[0])}`."
        )
    not_here = EvalkitError(
        f"--{action} works on {database}, which has no run {which!r}. First bring it there, with "
        f"`evalkit export {shlex.quote(which)} --db THE_SAME_URL --output {shlex.quote(database)}`."
    )
    if is_shared and not os.path.exists(database):
        raise not_here
    with Store(database) as store:
        try:
            runs = store.runs(which)
        except NoSuchRunError:
            if is_shared:
                raise not_here from None
            raise
        return runs, store.invocation(runs[0].invocation_id).config or {}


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
        """Return the runs that `resume` or `rescore` names in the options of `eval`, or None without either."""
        actions = [name for name in ("resume", "rescore") if given.get(name) is not None]
        if not actions:
            return None
        if len(actions) > 1:
            raise EvalkitError("--resume and --rescore do not go together. Give one, and then the other.")
        values = dict(given)
        which = str(values.pop(actions[0]))
        runs, stored = _stored_runs(actions[0], which, values.get("db"))
        if runs[0].invocation_id != runs[-1].invocation_id:
            raise EvalkitError(f"{which} names several commands. Give one at a time.")
        if runs[0].kind != "eval":
            raise EvalkitError(f"Run {runs[0].id} is not an eval. `evalkit runs` lists the runs.")
        require_over(runs)
        return cls(actions[0], runs, not which.isdigit(), stored, values)

    @property
    def invocation_id(self) -> int:
        return self.runs[0].invocation_id

    def options(self) -> dict[str, Any]:
        """Return the options that were given, over the stored ones. Any with a masked secret is left out."""
        masked = self._masked()
        return overlay({k: v for k, v in without_role(self.stored, "local").items() if k not in masked}, self.given)

    def require_secrets(self, but: Collection[str] = ()) -> None:
        """Refuse to go on without an option that lost a secret when it was stored."""
        if name := next((name for name in self._masked() if name not in but), None):
            raise EvalkitError(
                f"The run's option {name} was stored as {MASK}, in whole or in part. Give {flag_of(name)} again."
            )

    def _masked(self) -> list[str]:
        """Return the stored options that lost a secret, and that were not given again."""
        stored = without_role(self.stored, "local")
        return [name for name, value in stored.items() if is_masked(name, value) and name not in self.given]

    def require_same(self, config: Config[EvalSettings], but: Collection[str] = ()) -> None:
        """Refuse a given option that differs from the stored one, unless it is free to change."""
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
