"""What it costs to read a large database: a million requests in a run, and 2,000 runs in a list."""

import sqlite3
import subprocess
import tempfile
import time
from contextlib import chdir, closing

import numpy as np

import evalkit
from evalkit.results.summaries import store_summary
from evalkit.store.store import Store
from tests.support.processes import EVALKIT
from tests.support.scripted import Scripted, streaming

from .verdicts import Verdicts

REQUESTS, TOKENS, RUNS = 1_000_000, 64, 2000


def copy_row(db, table, where, changed, rows):
    """Insert a real row many times, with these columns changed."""
    names = [column[1] for column in db.execute(f"pragma table_info({table})")]
    values = ", ".join(f":{name}" if name in changed else name for name in names)
    db.executemany(f"insert into {table} select {values} from {table} where {where}", rows)


def made_up_requests(run_id, count):
    """Eight at a time, each with its own times and gaps."""
    random = np.random.default_rng(run_id)
    for first in range(1, count, 10_000):
        size = min(10_000, count - first)
        gaps = random.lognormal(-4, 0.2, (size, TOKENS - 1)).astype("<f4")
        for seq, own, noise in zip(range(first, count), gaps, random.random(size).tolist(), strict=False):
            start, ttft, streaming_time = time.time() + seq * 0.2, 0.1 + noise / 10, float(own.sum())
            yield {
                "run_id": run_id,
                "seq": seq,
                "conversation": seq,
                "prompt_tokens": 100 + seq % 50,
                "due_time": start - noise / 1e4,
                "start_time": start,
                "end_time": start + ttft + streaming_time,
                "ttft": ttft,
                "time_to_answer": ttft,
                "latency": ttft + streaming_time,
                "tpot": streaming_time / len(own),
                "mean_itl": streaming_time / len(own),
                "max_itl": float(own.max()),
                "send_delay": noise / 1e4,
                "client_lag": noise / 1e5,
                "inter_token_latencies": own.tobytes(),
            }


def make():
    server = Scripted(streaming(0.01, tokens=TOKENS))
    for db in ("large.db", "large.db", "many.db"):
        evalkit.perf(
            url=server.url, db=db, prompt="Hi", number=1, warmup_num=0, parallel=8, slo="itl.p99<=1s", quiet=True
        )
    server.stop()
    changed = next(made_up_requests(1, 2))
    with closing(sqlite3.connect("large.db")) as db, db:
        for run_id in (1, 2):
            copy_row(db, "requests", f"run_id = {run_id} and seq = 0", changed, made_up_requests(run_id, REQUESTS))
    with closing(sqlite3.connect("many.db")) as db, db:
        copy_row(db, "runs", "id = 1", ["id"], ({"id": run_id} for run_id in range(2, RUNS + 1)))
        for run_id in range(2, RUNS + 1):
            copy_row(db, "requests", "run_id = 1", changed, made_up_requests(run_id, 21))


def forget_summaries(path):
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("update runs set summary_version = null")


def cost(command, db):
    """Seconds, and the peak of resident memory in MB."""
    began = time.perf_counter()
    with subprocess.Popen([EVALKIT, *command.split(), "--db", db], stdout=subprocess.DEVNULL) as process:
        peak = 0
        while process.poll() is None:  # from /proc, since a child's rusage starts from this process's own peak
            with open(f"/proc/{process.pid}/status") as status:
                peak = max([peak, *(int(line.split()[1]) for line in status if line.startswith("VmHWM"))])
            time.sleep(0.01)
    assert process.returncode == 0
    return time.perf_counter() - began, peak * 1024 / 1e6


def main():
    verdicts = Verdicts()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        make()
        for command in (
            "show 1",
            "explain 1",
            "report 1",
            "export 1 --table requests -o requests.parquet",
            "compare 1 2",
        ):
            seconds, peak = cost(command, "large.db")
            verdicts.at_most(f"{command}, with no stored summary, in {seconds:.0f} s: MB", peak, 500)
            if command == "explain 1":
                verdicts.at_most(f"{command}: seconds", seconds, 60)
        with Store("large.db") as store:
            store_summary(store, 1)
        print(f"     show 1, with its summary stored: {cost('show 1', 'large.db')[0]:.1f} s")
        with Store("many.db") as store:
            for run in store.runs():
                store_summary(store, run.id)
        stored = cost("runs", "many.db")[0]
        forget_summaries("many.db")
        computed = cost("runs", "many.db")[0]
        verdicts.at_most(
            f"listing {RUNS:,} runs in {stored:.1f} s, against computing each summary", stored / computed, 0.2
        )
    verdicts.exit()


if __name__ == "__main__":
    main()
