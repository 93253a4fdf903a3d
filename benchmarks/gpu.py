"""All that needs a GPU, with no download and within eight minutes.

python -m benchmarks.gpu [--rehearse]
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

from .verdicts import Verdicts

SECONDS = 450
REQUESTS, TOKENS_IN, TOKENS_OUT = 128, 256, 32


class Parts:
    """Runs each in a process of its own, so that it has the whole GPU, and all under one deadline."""

    def __init__(self):
        self.verdicts, self._deadline = Verdicts(), time.monotonic() + SECONDS

    def run(self, what, *words):
        began = time.monotonic()
        with subprocess.Popen([sys.executable, "-m", *map(str, words)], process_group=0) as process:
            try:
                status = process.wait(max(0, self._deadline - began))
            except (subprocess.TimeoutExpired, KeyboardInterrupt):
                os.killpg(process.pid, signal.SIGKILL)
                self.verdicts.holds(what, False, "stopped before its end")
                self.verdicts.exit()
        self.verdicts.holds(what, status == 0, f"{time.monotonic() - began:.0f} s")
        return status == 0


def perf(parts, model, device, folder):
    load = f"--parallel 64 --number {REQUESTS} --input-tokens {TOKENS_IN} --output-tokens {TOKENS_OUT}".split()
    files = ["--db", folder / "runs.db", "--json", folder / "perf.json"]
    server = ["--api", "local", "--model", model, "--device", device]
    if not parts.run("evalkit perf --api local", "evalkit", "perf", *server, *load, *files):
        return
    (run,) = json.loads((folder / "perf.json").read_text())["runs"]
    parts.verdicts.holds("every request is ok", run["requests"]["ok"] == REQUESTS)
    lengths = [run[name][end] for name in ("prompt_tokens", "completion_tokens") for end in ("min", "max")]
    parts.verdicts.holds("every length is exact", lengths == [TOKENS_IN, TOKENS_IN, TOKENS_OUT, TOKENS_OUT])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="On the CPU, with a tiny model, to try this script.")
    rehearse = parser.parse_args().rehearse
    parts = Parts()
    if not find_spec("evalkit_server") or not find_spec("pytest"):
        sys.exit('Install evalkit first: pip install ".[server]" pytest pytest-timeout')
    import torch

    if not (rehearse or torch.cuda.is_available()):
        sys.exit(f"torch {torch.__version__} finds no CUDA device. Run this on a machine with a GPU and a CUDA build.")
    device, dtype = ("cpu", "float32") if rehearse else ("cuda", "bfloat16")
    os.environ["HF_HUB_OFFLINE"] = "1"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = folder / "model"
        parts.run("the gpu tests", "pytest", "-q", "tests/server/test_gpu.py")
        if parts.run("a random model", "benchmarks.random_model", model, *(["--tiny"] if rehearse else [])):
            perf(parts, model, device, folder)
            parts.run(
                "the engine benchmark", "benchmarks.engine", "--model", model, "--device", device, "--dtype", dtype
            )
    parts.verdicts.exit()


if __name__ == "__main__":
    main()
