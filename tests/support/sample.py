"""Makes results/sample.db and the README's pictures from real runs of the bundled server and of llama.cpp."""

import os
import sqlite3
import sys
import tempfile
from contextlib import chdir, closing
from pathlib import Path

from huggingface_hub import snapshot_download

import evalkit
from tests.support.browser import chromium, opened, settled
from tests.support.processes import ROOT, SMOL, run, served
from tests.support.real_servers import program
from tests.support.sources import write_rows
from tests.support.viewing import viewer

SAMPLE = ROOT / "results/sample.db"
KINDS = {
    "animal": "otter heron walrus gecko badger mole crane bat trout llama",
    "fruit": "mango quince lychee plum date guava kiwi fig papaya melon",
    "color": "teal crimson beige indigo mauve ochre cyan maroon khaki magenta",
    "country": "peru chad nepal ghana jordan chile latvia oman fiji mali",
}


def evals():
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        rows = write_rows([{"text": word, "label": kind} for kind, words in KINDS.items() for word in words.split()])
        usual = {"api": "local", "task": "classify", "dataset_path": rows, "constrain": True, "parallel": [1, 8]}
        template = "Which of these is {question}: {labels}? Answer with one word."
        for name, model in {"small": SMOL, "large": SMOL.replace("135M", "360M")}.items():
            evalkit.evaluate(**usual, name=name, model=model, prompt_template=template, max_model_len=256, db=SAMPLE)


def profile():
    """Profile the sweep's server. A machine whose speed drifts fails that now and then, so it has three tries."""
    with served("serve", "--model", SMOL, "--threads", 1, "--slots", 8) as url:
        assert any(evalkit.profile(url=url, name="bundled", db=SAMPLE).verdict == "pass" for _ in range(3))


def llama_server(weights, threads=2):
    flags = ("-m", weights, "-t", threads, "-c", 4096, "--alias", "smol", "--host", "127.0.0.1", "--offline")
    return served(*flags, program="llama-server")


def fidelities():
    for name in ("q8", "q4"):
        with llama_server(f"{name}_0.gguf") as url:
            evalkit.fidelity(url, name=name, db=SAMPLE)


def history():
    """The fifth build has half the threads."""
    workload = {"input_tokens": 48, "output_tokens": 24}
    for build in range(1, 9):
        with llama_server("q8_0.gguf", threads=2 if build < 5 else 1) as url:
            evalkit.perf(**workload, url=url, name="nightly", tag={"build": str(build)}, db=SAMPLE)


def tuning():
    Path("tune.yaml").write_text((ROOT / "docs/guide.md").read_text().split("```yaml\n")[1].partition("```")[0])
    evalkit.tune("tune.yaml", db=SAMPLE)


def on_llama_cpp():
    weights = snapshot_download(SMOL, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns="*/*")
    os.environ["PATH"] += os.pathsep + os.path.dirname(program("llama-server"))
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        run(ROOT / "tests/support/to_gguf.py", weights, "q8_0.gguf", program=sys.executable)
        run("--allow-requantize", "q8_0.gguf", "q4_0.gguf", "Q4_0", program="llama-quantize")
        fidelities()
        history()
        tuning()


def anonymise(path):
    """Without what names the machine, and out of WAL mode, so that reading it leaves no files beside it."""
    with closing(sqlite3.connect(path)) as db:
        db.executescript("""
            update runs set process = null, machine = json_remove(machine, '$.host', '$.system'),
                workers = json_remove(workers, '$[0].host'), config = json_remove(config, '$.db');
            update invocations set config = json_remove(config, '$.db');
            pragma journal_mode = delete;
            vacuum;
        """)


def main():
    SAMPLE.unlink(missing_ok=True)
    usual = {
        "api": "local",
        "model": SMOL,
        "input_tokens": 48,
        "output_tokens": 12,
        "server_metrics": True,
        "db": SAMPLE,
    }
    slots = "--threads 1 --slots {}".format
    evalkit.perf(**usual, name="sweep", parallel=[1, 2, 4, 8, 16], server_args=slots(8), slo="ttft<=3s")
    evalkit.perf(**usual, name="baseline", parallel=8, server_args=slots(8), repeat=3)
    evalkit.perf(**usual, name="candidate", parallel=8, server_args=slots(4), repeat=3)
    profile()
    evals()
    on_llama_cpp()
    anonymise(SAMPLE)
    pictures()


def pictures():
    with tempfile.TemporaryDirectory() as folder:
        run("report", "smol", "--db", SAMPLE, "--output", f"{folder}/report.html")
        size = {"width": 1040, "height": 1215}
        with chromium() as browser, opened(browser, f"{folder}/report.html", viewport=size) as (page, _):
            page.screenshot(path=ROOT / "docs/report.png")
    with viewer("5", "--db", SAMPLE) as address, chromium() as browser:
        page = browser.new_page(viewport={"width": 1100, "height": 1400})
        page.goto(f"{address}/time")
        bottom = (box := settled(page).locator("#timeline").bounding_box())["y"] + box["height"] + 12
        page.screenshot(path=ROOT / "docs/viewer.png", clip={"x": 0, "y": 0, "width": 1100, "height": bottom})


if __name__ == "__main__":
    main()
