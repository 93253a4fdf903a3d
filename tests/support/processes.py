"""Running evalkit as a user would, and looking at what it left."""

import os
import sqlite3
import struct
import subprocess
import sys
import time
import urllib.request
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from evalkit.target.launch import free_port

EVALKIT = str(Path(sys.executable).with_name("evalkit"))
ROOT = Path(__file__).parents[2]
SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"


def run(*words, status=0, program=EVALKIT, **options):
    done = subprocess.run([program, *map(str, words)], capture_output=True, text=True, timeout=280, **options)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr or "--debug" in words, done.stderr
    return done


@contextmanager
def started(*words, program=EVALKIT, **options):
    """In a process group of its own, which is ended afterwards."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "process_group": 0} | options
    with subprocess.Popen([program, *map(str, words)], **options) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, 9)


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
def served(*words, program=EVALKIT):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    with started(*words, "--port", port, program=program, stdout=subprocess.DEVNULL, stderr=None) as process:
        wait_for(lambda: process.poll() is not None or is_healthy(url), 240)
        assert process.poll() is None
        yield url


def descendants(pid):
    found = []
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            for child in map(int, listing.read_text().split()):
                found += [child, *descendants(child)]
    return found


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def query(sql, db=None):
    with closing(sqlite3.connect(db or os.environ["EVALKIT_DB"], timeout=30)) as connection:
        connection.row_factory = sqlite3.Row
        return [dict(row) for row in connection.execute(sql)]


def stored(where="1", db=None):
    return query(f"select * from requests where {where} order by run_id, seq", db)


def gaps(row):
    return [gap for (gap,) in struct.iter_unpack("<f", row["inter_token_latencies"] or b"")]
