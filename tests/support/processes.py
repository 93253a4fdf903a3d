"""Running evalkit as a user would, and looking at what it left."""

import io
import os
import sqlite3
import struct
import subprocess
import sys
import time
import urllib.request
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import psutil

from evalkit import cli
from evalkit.plugin import registry
from evalkit.target.launch import free_port
from tests.support import hurried
from tests.support.warm import Forked, Nursery

EVALKIT = str(Path(sys.executable).with_name("evalkit"))
ROOT = Path(__file__).parents[2]
SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
_COMMANDS, _SERVERS = Nursery(hurried.warm_command), Nursery(hurried.warm_server)
_FORKED_OPTIONS = {"stdin", "stdout", "stderr", "env", "process_group", "limits"}


def run(*words, status=0, apart=False, **options):
    """Run a command to its end, and check its exit status.

    evalkit is called in this process, or with `apart` or `limits` in one that is forked from a warm one. With a
    `program`, or other options of Popen, it is started afresh.
    """
    words = list(map(str, words))
    if apart or "limits" in options:
        with started(*words, **options) as process:
            out, err = process.communicate()
        done = subprocess.CompletedProcess(words, process.returncode, out, err)
    elif options.keys() - {"input", "encoding"}:
        command = [options.pop("program", EVALKIT), *words]
        done = subprocess.run(command, capture_output=True, text=True, timeout=280, **options)
    else:
        done = _call(words, **options)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr or "--debug" in words, done.stderr
    return done


def _call(words, input="", encoding="utf-8"):
    out, err = (io.TextIOWrapper(io.BytesIO(), encoding, errors) for errors in ("strict", "backslashreplace"))
    with patch.multiple(sys, stdin=io.StringIO(input), stdout=out, stderr=err), forgetting_plugins():
        try:
            status = cli.main(words)
        except SystemExit as leaving:
            status = leaving.code or 0
    out.seek(0)
    err.seek(0)
    return subprocess.CompletedProcess(words, status, out.read(), err.read())


@contextmanager
def forgetting_plugins():
    """What a plugin's file registers must not reach later commands or tests."""
    before = {kind: dict(plugins) for kind, plugins in registry._registered.items()}
    try:
        yield
    finally:
        for kind, plugins in registry._registered.items():
            for name, plugin in plugins.items():
                if plugin is not before[kind].get(name) and plugin.__module__.startswith(registry._FILE_MODULE):
                    sys.modules.pop(plugin.__module__, None)
        registry._registered.update(before)


@contextmanager
def started(*words, **options):
    """Start a command in a process group of its own, which is ended afterwards.

    evalkit is forked from a warm process, unless there is a `program`, or an option that only Popen takes.
    """
    words = list(map(str, words))
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "process_group": 0} | options
    if options.keys() - _FORKED_OPTIONS:
        process = subprocess.Popen([options.pop("program", EVALKIT), *words], text=True, **options)
    else:
        process = Forked(_SERVERS if words[0] == "serve" else _COMMANDS, "evalkit", words, **options)
    with process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, 9)
            if sys.exception() and process.stderr and not process.stderr.closed:
                os.set_blocking(process.stderr.fileno(), False)
                print(process.stderr.buffer.read())  # which tells why the test failed, if the command did


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)
    return result


def is_healthy(url):
    try:
        with urllib.request.urlopen(f"{url}/health", timeout=5) as reply:
            return reply.status == 200
    except OSError:
        return False


@contextmanager
def served(*words, **options):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    with started(*words, "--port", port, stdout=subprocess.DEVNULL, stderr=None, **options) as process:
        wait_for(lambda: process.poll() is not None or is_healthy(url), 240)
        assert process.poll() is None
        yield url


def descendants(pid):
    with suppress(psutil.NoSuchProcess):
        return [child.pid for child in psutil.Process(pid).children(recursive=True)]
    return []


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def query(sql, db=None):
    with closing(sqlite3.connect(db or os.environ["EVALKIT_DB"], timeout=30)) as connection:
        connection.row_factory = sqlite3.Row
        return [dict(row) for row in connection.execute(sql)]


def current_run():
    """Return the row of the latest run. A scripted server can act on its load, whatever the machine's speed."""
    return query("select * from runs order by id desc limit 1")[0]


def stored(where="1", db=None):
    return query(f"select * from requests where {where} order by run_id, seq", db)


def gaps(row):
    return [gap for (gap,) in struct.iter_unpack("<f", row["inter_token_latencies"] or b"")]
