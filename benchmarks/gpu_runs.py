"""Real load tests of the bundled server, with no download.

python -m benchmarks.gpu_runs perf FOLDER RESULTS        one `evalkit perf --api local`, into perf.json
python -m benchmarks.gpu_runs database FOLDER RESULTS    a sweep and a mix of lengths, exported to runs.db
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.processes import served

from .verdicts import Verdicts

REQUESTS, TOKENS_IN, TOKENS_OUT = 256, 512, 128
MODEL = "random-llama"
MIX = {
    "classes": {
        "short": {"weight": 14, "input_tokens": 256, "output_tokens": 64},
        "long": {"weight": 1, "input_tokens": 6000, "output_tokens": 64},
    }
}


def evalkit(*words):
    subprocess.run([sys.executable, "-m", "evalkit", *map(str, words)], check=True)


def perf(folder, results, device, scratch):
    server = ["--api", "local", "--model", folder, "--device", device, "--server-args=--random-weights"]
    load = ["--parallel", 64, "--number", REQUESTS, "--input-tokens", TOKENS_IN, "--output-tokens", TOKENS_OUT]
    evalkit("perf", *server, *load, "--db", scratch / "runs.db", "--json", results / "perf.json")
    (run,) = json.loads((results / "perf.json").read_text())["runs"]
    lengths = [run[name][end] for name in ("prompt_tokens", "completion_tokens") for end in ("min", "max")]
    verdicts = Verdicts()
    verdicts.holds("every request is ok", run["requests"]["ok"] == REQUESTS)
    verdicts.holds("every length is exact", lengths == [TOKENS_IN, TOKENS_IN, TOKENS_OUT, TOKENS_OUT])
    verdicts.exit()


def database(folder, results, device, scratch):
    (scratch / "mix.json").write_text(json.dumps(MIX))
    flags = ["--model", folder, "--served-model-name", MODEL, "--device", device, "--random-weights"]
    with served("-m", "evalkit", "serve", *flags, program=sys.executable) as url:
        common = ["--url", url, "--tokenizer-path", folder, "--db", scratch / "runs.db", "--server-metrics"]
        common += ["--extra-args", '{"ignore_eos": true}']
        sweep = [
            "--parallel",
            1,
            8,
            64,
            256,
            "--number",
            6,
            48,
            256,
            768,
            "--input-tokens",
            128,
            "--output-tokens",
            128,
        ]
        evalkit("perf", *common, "--name", "sweep", *sweep)
        evalkit("perf", *common, "--name", "mixed", "--config", scratch / "mix.json", "--rate", 15, "--number", 225)
    (results / "runs.db").unlink(missing_ok=True)
    evalkit("export", "sweep", "mixed", "--db", scratch / "runs.db", "--output", results / "runs.db")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["perf", "database"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("--device", default="cuda")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        {"perf": perf, "database": database}[given.part](given.folder, given.results, given.device, Path(scratch))


if __name__ == "__main__":
    main()
