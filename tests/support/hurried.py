"""What the tests change in evalkit to save time. None of it touches what a run measures or stores."""

import io
import os
import pkgutil
import tempfile
import threading
from contextlib import redirect_stderr, redirect_stdout
from functools import partial

from evalkit.load import retries

# The real waits are tested in simulated time.
SHORT_BACKOFFS = {"_FIRST_WAIT": 0.01, "_RATE_LIMIT_WAITS": (0.01,)}


def _keep_priority(_):
    """A thread that gave way would get hardly any time beside the other tests."""


class _ForAnyEngine(dict):
    """SQLAlchemy's cache of compiled statements, without the first part of each key, which is the engine's dialect."""

    def get(self, key):
        return super().get(key[1:])

    def __setitem__(self, key, compiled):
        super().__setitem__(key[1:], compiled)


def hurry_commands():
    """Keep every thread's priority, and compile each statement once, not for each database."""
    from evalkit.store import sqlite

    sqlite.create_engine = partial(sqlite.create_engine, execution_options={"compiled_cache": _ForAnyEngine()})
    os.nice = _keep_priority


def warm_command():
    """Prepare the process from which commands are forked. A tiny run loads all that they will need."""
    from evalkit.cli import main
    from tests.support.scripted import Scripted

    hurry_commands()
    server = Scripted()
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        assert main(["perf", "--url", server.url, "-n", "1", "--db", f"{folder}/warm.db"]) == 0
    server.stop()
    for thread in set(threading.enumerate()) - {threading.main_thread()}:
        thread.join()  # or a fork could copy a lock that it holds


def warm_worker():
    """Prepare the process from which workers are forked."""
    transports = (f"evalkit.load.transports.{name}" for name in ("direct", "portable"))
    for name in ("evalkit.load.worker", *transports, "evalkit_plugins.apis.openai", "uvloop"):
        pkgutil.resolve_name(name)
    vars(retries).update(SHORT_BACKOFFS)
    os.nice = _keep_priority


def warm_server():
    """Prepare the process from which `evalkit serve` is forked."""
    for name in ("evalkit.cli", "evalkit_server.command", "evalkit_server.routes.app", "uvloop"):
        pkgutil.resolve_name(name)
