"""Records a named command that was refused, so that a gate does not take an older run of that name for its result."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from ..config.layers import with_file
from ..config.results import local_database
from ..errors import EvalkitError
from ..redact import Redactor


@contextmanager
def noted_if_refused(options: Callable[[], Mapping[str, Any]], redactor: Redactor) -> Iterator[None]:
    """Stores the name of a command that is refused before the database is opened, and nothing else of it."""
    try:
        yield
    except EvalkitError:
        with suppress(EvalkitError, TypeError):
            _note(_readable(options()), redactor)
        raise


def _readable(given: Mapping[str, Any]) -> Mapping[str, Any]:
    try:
        return with_file(given)
    except EvalkitError:  # the config file may be what was refused
        return given


def _note(given: Mapping[str, Any], redactor: Redactor) -> None:
    path = local_database(given.get("db"))
    starts_runs = not any(given.get(name) for name in ("dry_run", "resume", "rescore"))
    if given.get("name") and starts_runs and os.path.isfile(path):
        from ..store.store import Store

        with Store(path) as store:
            store.add_invocation({"name": redactor.text(str(given["name"]))})
