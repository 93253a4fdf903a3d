"""Runs a command against metronome.c, and returns what it cost and what the server really did.

The server has the first processor to itself, and the command gets the rest.
"""

import ctypes
import functools
import json
import os
import subprocess
import tempfile
import time
import urllib.request
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tests.support.real_servers import nginx

PR_SET_CHILD_SUBREAPER = 36
CPUS = sorted(os.sched_getaffinity(0))
FOLDER = tempfile.TemporaryDirectory()


@dataclass
class Truth:
    cpu: float  # of the command's whole process tree
    began: float
    peak_concurrency: int
    itl_p50: float
    itl_p99: float
    requests: list

    def column(self, name):
        """Of the load: a probe asks for one token."""
        return np.array([request[name] for request in self.requests if request["tokens"] > 1])

    @property
    def tokens_a_second(self):
        """From the first request's arrival to the last token."""
        arrived = self.column("arrived")
        return self.column("tokens").sum() / ((arrived + self.column("latency")).max() - arrived.min())

    @property
    def start_up(self):
        return min(request["arrived"] for request in self.requests) - self.began

    @property
    def load_start_up(self):
        return self.column("arrived").min() - self.began


@functools.cache
def _binary():
    binary = f"{FOLDER.name}/metronome"
    subprocess.run(["cc", "-O2", "-o", binary, Path(__file__).with_name("metronome.c")], check=True)
    return binary


def measure(command, ttft_ms=100, gap_ms=20, meanwhile=None):
    """Each {url} in `command` becomes the server's, and {tls_url} that of nginx before it, on the server's processor.

    `meanwhile` is given the command's process id.
    """
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)  # so that orphaned workers are counted
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    with (
        subprocess.Popen([_binary(), "0", str(ttft_ms), str(gap_ms)], stdout=subprocess.PIPE) as server,
        tempfile.TemporaryFile() as log,
        ExitStack() as stack,
    ):
        try:
            os.sched_setaffinity(server.pid, CPUS[:1])
            url = f"http://127.0.0.1:{int(server.stdout.readline())}"
            if "{tls_url}" in command:
                os.sched_setaffinity(0, CPUS[:1])
                proxy, _ = stack.enter_context(nginx(url, Path(tempfile.mkdtemp(dir=FOLDER.name))))
                os.sched_setaffinity(0, CPUS)
                command = [f"{proxy}/kept/v1" if word == "{tls_url}" else word for word in command]
            began = time.time()
            client = subprocess.Popen(
                [str(word).replace("{url}", url) for word in command],
                stdout=log,
                stderr=log,
                cwd=FOLDER.name,
                env=environment | {"HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1"},
                process_group=0,
                preexec_fn=lambda: os.sched_setaffinity(0, CPUS[1:] or CPUS),
            )
            if meanwhile:
                meanwhile(client.pid)
            cpu = 0.0
            with suppress(ChildProcessError):
                while True:
                    pid, status, usage = os.wait4(-client.pid, 0)
                    cpu += usage.ru_utime + usage.ru_stime
                    if pid == client.pid:
                        client.returncode = os.waitstatus_to_exitcode(status)
            if client.returncode:
                log.seek(0)
                raise RuntimeError(f"{command[0]} failed:\n{log.read().decode()[-2000:]}")
            with urllib.request.urlopen(f"{url}/truth") as reply:
                return Truth(cpu, began, **json.load(reply))
        finally:
            server.kill()
