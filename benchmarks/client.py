"""How true the client's timings are, and what it costs. docs/benchmarks.md gives the method.

python -m benchmarks.client [--vllm-rs PATH] [--evalscope PATH] [NAME ...]
"""

import argparse
import json
import os
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, suppress
from datetime import datetime, timedelta
from pathlib import Path
from statistics import median

import numpy as np
from huggingface_hub import snapshot_download

import evalkit
from tests.support.processes import EVALKIT, ROOT, SMOL, descendants, is_running
from tests.support.scripted import Scripted, faithful

from .timing_server import FOLDER, measure
from .verdicts import Verdicts

DB = f"{FOLDER.name}/bench.db"
HI = ("--prompt", "hi", "--no-test-connection")
verdicts = Verdicts()


def perf(*flags):
    """Without a warm-up, since the server's own record covers every request."""
    return [EVALKIT, "perf", "--url", "{url}", "--model", "metronome", "--db", DB, "--warmup-num", 0, *flags]


def latest():
    return evalkit.show(db=DB)[0]


def tokenizer():
    return snapshot_download(SMOL, allow_patterns=["*.json", "*.txt"], ignore_patterns="*/*")


def errors(truth, run):
    """In milliseconds: TTFT p50 and p99, and ITL p99."""
    p50, p99 = np.percentile(truth.column("ttft"), [50, 99])
    return [
        abs(ours - true) * 1e3
        for ours, true in ((run.ttft.p50, p50), (run.ttft.p99, p99), (run.itl.p99, truth.itl_p99))
    ]


def judge_errors(what, rounds):
    for name, limit, values in zip(
        ("TTFT p50", "TTFT p99", "ITL p99"), (0.2, 2, 1), zip(*rounds, strict=True), strict=True
    ):
        verdicts.at_most(f"{what}: error in {name}, ms", median(values), limit)


def timings(_):
    rounds = []
    for _ in range(3):
        truth = measure(perf(*HI, "--max-tokens", 128, "--parallel", 256, "--number", 512))
        rounds.append(errors(truth, run := latest()))
        verdicts.holds("256 in flight, no warning", truth.peak_concurrency == 256 and not run.warnings)
    judge_errors("256 streams", rounds)


def posix(_):
    """As on another system: the times of reading, in the reader in Python, and through aiohttp as with a proxy."""
    load = (*HI, "--max-tokens", 128, "--parallel", 256, "--number", 512)
    for transport in ("direct", "aiohttp"):
        command, rounds = ["env", f"PYTHONPATH={ROOT}/tests/support/posix", *perf(*load, "--transport", transport)], []
        for _ in range(3):
            rounds.append(errors(measure(command), run := latest()))
            assert run.clock == "loop"
        shown = np.round([np.median(rounds, axis=0), *rounds], 2).tolist()
        print(f"     256 streams without Linux's calls, {transport}: errors in ms {shown[0]}; rounds {shown[1:]}")


def _cost_commands(peers):
    """For each client and kind of stream, the command that sends a number of requests."""
    folder = tokenizer()

    def ours(*flags):
        load = ("--tokenizer-path", folder, "--input-tokens", 64, "--output-tokens", 128, "--parallel", 256)
        return lambda count: perf(*load, "-n", count, *flags)

    commands = {"evalkit": ours()}
    if peers.vllm_rs:
        commands["vllm-rs"] = lambda count: [
            *(peers.vllm_rs, "bench", "serve", "--backend", "openai-chat", "--base-url", "{url}"),
            *("--model", "metronome", "--endpoint", "/v1/chat/completions", "--tokenizer", folder),
            *("--dataset-name", "random", "--disable-tqdm", "--random-input-len", 64, "--random-output-len", 128),
            *("--max-concurrency", 256, "--num-prompts", count),
        ]
    commands["reasoning"] = ours("--extra-args", '{"reasoning_effort": "low"}')
    commands["running usage"] = ours("--extra-args", '{"stream_options": {"continuous_usage_stats": true}}')
    commands["TLS"] = lambda count: ["{tls_url}" if word == "{url}" else word for word in ours("--insecure")(count)]
    if peers.evalscope:
        commands["evalscope"] = lambda count: [
            *(peers.evalscope, "perf", "--url", "{url}/v1/chat/completions", "--model", "metronome"),
            *("--dataset", "random", "--tokenizer-path", folder, "--min-prompt-length", 64, "--max-prompt-length", 64),
            *("--max-tokens", 128, "--parallel", 256, "--number", count, "--no-test-connection"),
        ]
    return commands


def cost(peers):
    commands = _cost_commands(peers)
    rounds = {name: [] for name in commands}
    for index in range(5):
        for name, command in commands.items():
            if index >= {"evalkit": 5, "vllm-rs": 5, "evalscope": 1}.get(name, 3):
                continue
            few, many = measure(command(256)), measure(command(2304))
            chunks = many.column("tokens").sum() - few.column("tokens").sum()
            rounds[name].append(((many.cpu - few.cpu) / chunks * 1e6, few.start_up, few.load_start_up))
            if name not in ("vllm-rs", "evalscope"):
                verdicts.holds(f"{name}: every gap is stored", latest().itl.count == 2304 * 127)
    medians = {name: np.median(values, axis=0) for name, values in rounds.items()}
    for name, (cpu, start_up, load_start_up) in medians.items():
        print(
            f"     {name}: {cpu:.1f} µs a chunk, first request after {start_up:.2f} s, load after {load_start_up:.2f} s"
            f"; rounds {np.round(rounds[name], 2).tolist()}"
        )
    verdicts.at_most(
        "CPU a chunk of reasoning, against plain text", medians["reasoning"][0] / medians["evalkit"][0], 1.1
    )
    if peers.vllm_rs:
        cpu, start_up, _ = medians["evalkit"] / medians["vllm-rs"]
        verdicts.at_most("CPU a chunk, against vllm-rs", cpu, 0.9)
        verdicts.at_most("start-up, against vllm-rs", start_up, 4)


def crowd(_):
    """1,024 streams of random prompts, on the client's one core."""
    load = ("--tokenizer-path", tokenizer(), "--input-tokens", 64, "--output-tokens", 128, "--parallel", 1024)
    allowed, rounds = 1024 * 128 / (0.1 + 127 * 0.02), []
    for _ in range(3):
        truth = measure(perf(*load, "--number", 8 * 1024, "--no-test-connection"))
        rounds.append([*errors(truth, latest())[1:], truth.tokens_a_second / allowed * 100])
    ttft, itl, sent = np.median(rounds, axis=0)
    print(f"     rounds {np.round(rounds, 3).tolist()}")
    verdicts.at_most("1,024 streams: error in TTFT p99, ms", ttft, 0.1)
    verdicts.at_most("1,024 streams: error in ITL p99, ms", itl, 0.5)
    verdicts.at_least("1,024 streams: tokens a second that the server sent, % of what the load allows", sent, 70)


def pause_now_and_then(pid):
    with suppress(ProcessLookupError):
        while time.sleep(2) or is_running(pid):
            os.killpg(pid, signal.SIGSTOP)
            time.sleep(0.2)
            os.killpg(pid, signal.SIGCONT)


def rate(_):
    flags = (*HI, "--max-tokens", 46, "--duration", 10)  # a second each
    open_loop = ("--rate", 200, "--arrival", "constant")
    truth = measure(perf(*flags, *open_loop))
    arrived = truth.column("arrived")
    verdicts.at_most("200 a second: error in the rate, %", abs((len(arrived) - 1) / np.ptp(arrived) - 200) / 2, 1)
    verdicts.holds(
        "in flight, with no warning", truth.peak_concurrency >= 200 and not latest().warnings, truth.peak_concurrency
    )
    for load in (open_loop, ("--parallel", 64)):
        measure(perf(*flags, *load), meanwhile=pause_now_and_then)
        verdicts.holds(f"{load[0]}, stopped for 200 ms every 2 s, is client_bound", latest().warns("client_bound"))


def trace(_):
    random = np.random.default_rng(0)
    times = np.cumsum(random.gamma(0.5, 2 * 20, 1500))  # in milliseconds: bursty, at 50 a second
    rows = (
        {"timestamp": at, "input_length": 600, "output_length": 50, "hash_ids": [n % 8, 8 + n]}
        for n, at in enumerate(times)
    )
    Path(FOLDER.name, "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    truth = measure(perf("--dataset", "mooncake", "--dataset-path", "trace.jsonl", "--tokenizer-path", tokenizer()))
    arrived = np.sort(truth.column("arrived"))
    verdicts.holds("the trace runs to its end", len(arrived) == len(times), len(arrived))
    # Against the run's own zero, so that a constant delay counts too.
    with closing(sqlite3.connect(DB)) as db:
        (zero,) = db.execute("select min(due_time) from requests where run_id = ?", [latest().id]).fetchone()
    late = np.abs((arrived - zero) * 1e3 - (times - times[0]))
    verdicts.at_most(f"a trace's arrivals (p50 {np.median(late):.2f}): error at p99, ms", np.percentile(late, 99), 5)


def _write_logs(rows):
    """At 100 requests a second, in Azure's layout and in Mooncake's."""
    start, table, lines = datetime(2024, 5, 10), Path(FOLDER.name, "log.csv"), Path(FOLDER.name, "log.jsonl")
    with table.open("w") as azure, lines.open("w") as mooncake:
        azure.write("TIMESTAMP,ContextTokens,GeneratedTokens\n")
        for n in range(rows):
            azure.write(f"{start + timedelta(seconds=n / 100):%Y-%m-%d %H:%M:%S.%f}0,{20 + n % 90},{2 + n % 7}\n")
            row = {"timestamp": 10 * n, "input_length": 520 + n % 90, "output_length": 2, "hash_ids": [n % 8, 8 + n]}
            mooncake.write(json.dumps(row) + "\n")
    return table, lines


def long_trace(_):
    for log in _write_logs(10**6):
        truth = measure(perf("--dataset-path", log, "--number", 10, "--no-test-connection"))
        verdicts.at_most(f"a million rows of {log.name}: first request after, s", truth.start_up, 10)
    _judge_memory("long_trace", "--dataset-path", "log.csv", "--speed", 20)


def search(_):
    server = Scripted(lambda seen: faithful(seen, 0.4 if server.in_flight > 11 else 0.2))
    command = [
        EVALKIT,
        "perf",
        "--url",
        server.url,
        "--search",
        "parallel",
        "--slo",
        "ttft<=300ms",
        "--db",
        DB,
        "--json",
        "-",
    ]
    best = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["search"]["best"]
    server.stop()
    verdicts.holds("the search answers 11", best == 11, best)


def streams(_):
    truth = measure(perf(*HI, "--max-tokens", 10, "--parallel", 10_000, "--number", 20_000), ttft_ms=3000, gap_ms=1000)
    run = latest()
    verdicts.holds(
        "one worker holds 10,000 streams", (truth.peak_concurrency, run.requests.ok) == (10_000, 20_000), run.requests
    )


def _judge_memory(name, *flags):
    def resident(pid):
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20

    readings = {}

    def watch(pid):
        with closing(sqlite3.connect(DB, timeout=30)) as db:
            while len(readings) < 2 and is_running(pid):
                time.sleep(0.2)
                with suppress(sqlite3.OperationalError):
                    sql = "select max(seq) from requests where run_id = (select max(id) from runs where name = ?)"
                    sent = db.execute(sql, [name]).fetchone()[0] or 0
                    for mark in (20_000, 200_000):
                        if sent >= mark and mark not in readings:
                            readings[mark] = sum(map(resident, [pid, *descendants(pid)]))

    measure(perf("--name", name, "--number", 205_000, *flags), ttft_ms=1, gap_ms=0.01, meanwhile=watch)
    print(f"     resident: {readings[20_000]:.0f} MiB at 20,000 requests, {readings[200_000]:.0f} MiB at 200,000")
    verdicts.at_most("memory at 200,000 against 20,000", readings[200_000] / readings[20_000], 1.1)


def memory(_):
    _judge_memory("memory", "--input-tokens", 64, "--output-tokens", 51, "--parallel", 256)
    began = time.perf_counter()
    shown = subprocess.run([EVALKIT, "show", "--db", DB, "--json", "-"], capture_output=True, check=True).stdout
    verdicts.at_most(
        f"show on {json.loads(shown)['runs'][0]['itl']['count']:,} gaps, s", time.perf_counter() - began, 10
    )


def big_prompts(_):
    loads = {
        "100,000-token prompts": ("--input-tokens", 100_000, "--tokenizer-path", tokenizer()),
        "megabyte images": ("--dataset", "random_vl", "--image-width", 800, "--image-height", 800),
    }
    for name, flags in loads.items():
        truth = measure(perf(*flags, "--output-tokens", 400, "--rate", 2, "--number", 80, "--no-test-connection"))
        run = latest()
        # The server counts from a request's last byte and evalkit from its first, so TTFT has the upload in it.
        verdicts.at_most(f"{name}: error in ITL p99, ms", errors(truth, run)[2], 1)
        print(
            f"     longest gap {run.itl.max * 1e3:.1f} ms; send delay p99 {run.send_delay.p99 * 1e3:.1f} ms"
            f"; TTFT p50 {run.ttft.p50 * 1e3:.1f} ms"
        )
        verdicts.holds(f"{name}: not client_bound", not run.warns("client_bound"))


def main():
    every = {
        f.__name__: f
        for f in (timings, posix, cost, crowd, rate, trace, long_trace, search, streams, memory, big_prompts)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm-rs", type=os.path.abspath, help="the file vllm/vllm-rs in the vllm wheel")
    parser.add_argument("--evalscope", type=os.path.abspath, help="the evalscope command")
    parser.add_argument("names", nargs="*", help=", ".join(every))
    given = parser.parse_args()
    if sys.platform != "linux":
        parser.error("the timing server needs Linux")
    for name in given.names or every:
        every[name](given)
    verdicts.exit()


if __name__ == "__main__":
    main()
