"""Copies a command from the file that it measured into to PostgreSQL, as the command ends."""

import shlex
import time
from contextlib import suppress
from typing import Any, Self

from .. import postgres_url
from ..config.output import local_database
from ..errors import EvalkitError, need
from ..report.terminal import Terminal
from ..store.queries import abandon
from ..store.store import Store
from .signals import Signals

_PING_SECONDS = 5


def check_destination(url: str, source: Store, terminal: Terminal) -> None:
    """Refuse a database that the final copy would fail on, as for a wrong password, by copying no runs to it.

    One that is down only gets a note. It may be back by the end, and the runs are kept in the file either way.
    """
    from ..results.sharing import copy_runs

    if _is_down(url):
        terminal.note(f"{postgres_url.shown(url)} does not answer. The load goes on, and the copy may fail.")
    else:
        copy_runs(source, [], url, terminal.note, ())


def _is_down(url: str) -> bool:
    psycopg = need("psycopg", "postgres")
    with suppress(psycopg.Error):  # the store says what is wrong with the URL
        address = psycopg.conninfo.make_conninfo(postgres_url.shown(url), connect_timeout=_PING_SECONDS)
        return psycopg.pq.PGconn.ping(address.encode()) in (psycopg.pq.Ping.NO_RESPONSE, psycopg.pq.Ping.REJECT)
    return False


class FinalCopy:
    """Copies the chosen command on leaving, for whatever reason. Once it is chosen, one signal cannot stop that."""

    def __init__(self, url: str, terminal: Terminal) -> None:
        self._url, self._file, self._terminal = url, local_database(url), terminal
        self._invocation_id: int | None = None
        self._run_ids: list[int] = []
        self._signals = Signals()

    def __enter__(self) -> Self:
        self._signals.__enter__()
        return self

    def choose(self, invocation_id: int) -> None:
        self._invocation_id, self._signals.defer = invocation_id, True

    def __exit__(self, _: Any, failure: BaseException | None, __: Any) -> None:
        try:
            if self._invocation_id is not None:
                self._copy(self._invocation_id)
        except KeyboardInterrupt:
            self._terminal.message(self._not_copied("The copy was interrupted."))
            raise
        except EvalkitError as error:
            if not isinstance(failure, Exception):
                raise EvalkitError(self._not_copied(str(error))) from None
            self._terminal.message(self._not_copied(str(error)))  # the command's own error follows
        finally:
            self._signals.__exit__()

    def _copy(self, invocation_id: int) -> None:
        from ..results.sharing import copy_runs, describe_copy  # with NumPy, which the first request need not wait for

        with Store(self._file) as source:
            if any(run.status == "running" for run in source.runs_of(invocation_id)):
                abandon(time.time())  # a full disk kept its end from being stored
            runs = source.runs_of(invocation_id)
            self._run_ids = [run.id for run in runs]
            added, updated, _ = copy_runs(source, runs, self._url, self._terminal.note, [invocation_id])
        if runs:
            self._terminal.message(describe_copy(added, updated, 0, "Copied", f" to {postgres_url.shown(self._url)}"))

    def _not_copied(self, why: str) -> str:
        if not self._run_ids:
            return f"Nothing was copied from {self._file}. {why}"
        url = postgres_url.shown(self._url)
        is_shown_whole = "?" not in url  # the values of a query are masked
        words = ["evalkit", "export", *map(str, self._run_ids), "--db", self._file, "--output"]
        again = f"{shlex.join(words)} {shlex.quote(url) if is_shown_whole else 'THE_SAME_URL'}"
        return f"The runs were not copied, and are kept in {self._file}. {why} Copy them with: {again}"
