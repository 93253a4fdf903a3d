"""Whether a searched rate holds on real servers, in a run three times as long as the one that confirmed it.

python -m benchmarks.holding [llama.cpp] [bundled]
"""

import sys
import tempfile
import time
from pathlib import Path

from huggingface_hub import snapshot_download

import evalkit
from tests.support import real_servers
from tests.support.processes import ROOT, SMOL, run, served

from .verdicts import Verdicts

# Short requests, so that one core serves enough of them.
WORKLOAD = {"input_tokens": 34, "output_tokens": 6}
SLO = ["ttft<=2s", "tpot<=600ms"]


def smol_in_8_bits(folder):
    weights = snapshot_download(SMOL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    run(ROOT / "tests/support/to_gguf.py", weights, whole := folder / "f32.gguf", program=sys.executable)
    run("--allow-requantize", whole, folder / "q8.gguf", "Q8_0", program=real_servers.program("llama-quantize"))
    return folder / "q8.gguf"


def llama_cpp(folder):
    return real_servers.llama_cpp(smol_in_8_bits(folder), "--log-disable", slots=8)


def bundled(_):
    return served("serve", "--model", SMOL, "--threads", 1)


SERVERS = {"llama.cpp": llama_cpp, "bundled": bundled}


def check(verdicts, name):
    with tempfile.TemporaryDirectory() as folder, SERVERS[name](Path(folder)) as url:
        usual = {"url": url, "slo": SLO, "db": Path(folder, "evalkit.db"), "quiet": True, **WORKLOAD}
        began, runs = time.monotonic(), evalkit.perf(search="rate", **usual)
        tried = ", ".join(f"{own.rate:g} ({own.slo.met} of {own.slo.judged})" for own in runs)
        print(f"     {name}, in {(time.monotonic() - began) / 60:.0f} minutes: {tried}")
        verdicts.holds(f"{name}: the search is confirmed", runs.search.confirmed, runs.search.message)
        if runs.search.best:
            confirming = next(own for own in runs if own.id == runs.search.best_run)
            (longer,) = evalkit.perf(rate=confirming.rate, number=3 * confirming.requests.sent, **usual)
            shown = f"{longer.slo.met} of {longer.slo.judged} met it, in {longer.duration:.0f} s"
            verdicts.holds(f"{name}: {confirming.rate:g} requests/s holds", longer.slo.passed, shown)


def main():
    verdicts = Verdicts()
    for name in sys.argv[1:] or SERVERS:
        check(verdicts, name)
    verdicts.exit()


if __name__ == "__main__":
    main()
