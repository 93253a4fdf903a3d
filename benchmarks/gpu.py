"""All that needs a GPU, with no download and within eight minutes.

python -m benchmarks.gpu [--results FOLDER] [--rehearse]
"""

import argparse
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from .verdicts import Verdicts

TESTS = ["tests/server/test_gpu.py", "tests/server/test_kernels.py"]


class Parts:
    """Runs each part in a process of its own, so that it has the whole GPU and its failure stops no other."""

    def __init__(self, results, began):
        self.verdicts, self._results, self._deadline = Verdicts(), results, began

    def run(self, name, seconds, *words):
        """Run a module, with its output going to NAME.txt. It has its seconds, and those that earlier parts left."""
        began, output = time.monotonic(), self._results / f"{name}.txt"
        self._deadline += seconds
        command = [sys.executable, "-u", "-m", *map(str, words)]
        with output.open("w") as file:
            process = subprocess.Popen(command, stdout=file, stderr=subprocess.STDOUT, process_group=0)
        try:
            status = process.wait(self._deadline - began)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            _stop(process)
        print(output.read_text(), end="")
        self.verdicts.holds(name, status == 0, "out of time" if status is None else f"{time.monotonic() - began:.0f} s")


def _stop(process):
    """End a part's processes. An interrupt comes first, so that it can stop the server that it started."""
    with suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGINT)
        process.wait(5)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def main():
    began = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=Path("results/gpu"), help="Default: results/gpu.")
    parser.add_argument("--rehearse", action="store_true", help="On the CPU, with a tiny model, to try this script.")
    given = parser.parse_args()
    if not all(map(find_spec, ("evalkit_server", "torch", "pytest", "pytest_timeout", "xdist"))):
        sys.exit('Install evalkit first: pip install ".[server]" pytest pytest-timeout pytest-xdist')
    import torch

    from . import random_model

    if not (given.rehearse or torch.cuda.is_available()):
        sys.exit(f"torch {torch.__version__} finds no CUDA device. Run this on a machine with a GPU and a CUDA build.")
    results, device = given.results.resolve(), ["--device", "cpu" if given.rehearse else "cuda"]
    results.mkdir(parents=True, exist_ok=True)
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers"))
    machine = "A rehearsal on the CPU" if given.rehearse else torch.cuda.get_device_name()
    (results / "machine.txt").write_text(f"{machine}, Python {platform.python_version()}, {libraries}\n")
    os.environ |= {"HF_HUB_OFFLINE": "1", "TRITON_INTERPRET": str(int(given.rehearse))}
    parts = Parts(results, began)
    with tempfile.TemporaryDirectory() as folder:
        random_model.write(folder, random_model.TINY if given.rehearse else random_model.LLAMA_3_1_8B)
        parts.run("tests", 130, "pytest", "-q", "-n", min(8, os.cpu_count()), "-k", "not compile", *TESTS)
        parts.run("perf", 80, "benchmarks.gpu_runs", "perf", folder, results, *device)
        parts.run("engine", 160, "benchmarks.engine_on_gpu", folder, *device)
        parts.run("database", 100, "benchmarks.gpu_runs", "database", folder, results, *device)
    parts.verdicts.exit()


if __name__ == "__main__":
    main()
