"""Whether `explain` names what is wrong with real servers, and whether its advice helps.

python -m benchmarks.explaining [FILE.db]
"""

import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil
from msgspec.structs import replace

import evalkit
from evalkit.analysis.explanation import explain
from evalkit.analysis.rows import COLUMNS, Rows
from evalkit.report.explanation import headline
from evalkit.results.summaries import data_of
from evalkit.store.store import Store
from tests.support import real_servers
from tests.support.processes import SMOL, served

from .holding import smol_in_8_bits
from .verdicts import Verdicts

VARIED = {"min_prompt_length": 40, "max_prompt_length": 120, "output_tokens": 48}
SOME_LONG = {"chat": {"weight": 14, "input_tokens": 40}, "document": {"weight": 1, "input_tokens": 1200}}


class Trial:
    def __init__(self, db):
        self.db, self.verdicts = db, Verdicts()

    def perf(self, url, name, **options):
        (run,) = evalkit.perf(
            url=url, db=self.db, name=name, quiet=True, ignore_eos=True, tokenizer_path=SMOL, **options
        )
        return run

    def without_own_times(self, run):
        """Returns the explanation from the client's times alone, and the server's mean queue time."""
        hidden = [COLUMNS.index(name) for name in ("queue_time", "prefill_time")]

        def read(count, batches):
            blanked = ([[None if i in hidden else v for i, v in enumerate(row)] for row in batch] for batch in batches)
            return Rows.of(count, blanked)

        with Store(self.db) as store:
            data, rows = data_of(store, run.id), store.recorded(run.id, COLUMNS, read).requests
        ok = data.rows.ok  # llama.cpp tells only its prefill, which begins as the request is admitted
        queued = np.where(np.isnan(ok["queue_time"]), ok["ttft"] - ok["prefill_time"], ok["queue_time"])
        blind = data.subject._replace(rows=rows, run=replace(data.run, queue_time=None, prefill_time=None))
        return explain(blind), float(queued.mean())

    def names(self, run, wait, cause, limit=None):
        print(f"     {run.name}: {headline(run)}")
        inferred, queued = self.without_own_times(run)
        for how, told in (("with", run.explanation), ("without", inferred)):
            is_named = told.slow[wait].cause == cause and (told.limit and told.limit.kind) == (limit and limit[0])
            shown = f"{getattr(told, wait)[cause]:.0%} of the slow {wait}; {told.limit}"
            self.verdicts.holds(f"{run.name}, {how} its own times: {cause} is first", is_named, shown)
            if limit and told.limit:
                self.verdicts.at_most(f"{run.name}: the limit's error", abs(told.limit.value / limit[1] - 1), 0.1)
        if limit:
            error = abs(inferred.queue_time / queued - 1)
            self.verdicts.at_most(f"{run.name}: the inferred queue's error, from {queued:.2f} s", error, 0.15)

    def improves(self, before, after, wait):
        was, now = (getattr(run, wait).p99 for run in (before, after))
        self.verdicts.holds(
            f"{after.name}: {wait} p99 falls", now < was, f"from {was * 1e3:,.0f} to {now * 1e3:,.0f} ms"
        )


def stop_once(url, seconds, done):
    """Stops our own child that serves `url` once, when it has been busy for a while."""
    port = url.rpartition(":")[2]
    (server,) = [child for child in psutil.Process().children(recursive=True) if port in child.cmdline()]
    idle = sum(server.cpu_times()[:2])
    while sum(server.cpu_times()[:2]) < idle + 8 and not done.wait(0.1):
        pass
    server.suspend()
    time.sleep(seconds)
    server.resume()


def on_llama_cpp(trial, model):
    def llama(slots, *flags):
        # On a CPU its flash attention is many times slower for a prompt's last small chunk.
        return real_servers.llama_cpp(model, "--log-disable", "-c", 8192, "-fa", "off", *flags, slots=slots)

    load = {"classes": SOME_LONG, "parallel": 4, "number": 45}
    with llama(4) as url:
        # With short replies, a long prompt is behind more than 1% of the gaps. With longer ones it is not.
        before = {out: trial.perf(url, f"long prompts, {out} out", output_tokens=out, **load) for out in (12, 32)}
        for run in before.values():
            trial.names(run, "itl", "other_prefill")
        stopper = threading.Thread(target=stop_once, args=(url, 5, done := threading.Event()))
        stopper.start()
        stopped = trial.perf(url, "SIGSTOP", input_tokens=40, output_tokens=64, parallel=4, number=16, warmup_num=0)
        done.set()
        stopper.join()
        trial.names(stopped, "itl", "stall")
    with llama(4, "--batch-size", 128) as url:
        after = {out: trial.perf(url, f"--batch-size 128, {out} out", output_tokens=out, **load) for out in before}
    trial.improves(before[12], after[12], "itl")
    trial.improves(before[32], after[32], "max_itl")
    print(f"     its ITL p99 goes from {before[32].itl.p99 * 1e3:,.0f} to {after[32].itl.p99 * 1e3:,.0f} ms")
    load = VARIED | {"parallel": 6, "number": 30}
    with llama(2) as url:
        trial.names(before := trial.perf(url, "two slots", **load), "ttft", "queue", ("sequences", 2))
    with llama(6) as url:
        trial.improves(before, trial.perf(url, "--parallel 6", **load), "ttft")


def on_the_bundled_server(trial):
    def bundled(tokens):
        return served("serve", "--model", SMOL, "--threads", 1, "--kv-cache-tokens", tokens, "--no-prefix-cache")

    load = VARIED | {"parallel": 16, "number": 48}
    with bundled(1024) as url:
        trial.names(before := trial.perf(url, "a small cache", **load), "ttft", "queue", ("kv_cache", 1024))
    with bundled(4096) as url:
        trial.improves(before, trial.perf(url, "--kv-cache-tokens 4096", **load), "ttft")


def main():
    with tempfile.TemporaryDirectory() as folder:
        trial = Trial(sys.argv[1] if sys.argv[1:] else f"{folder}/evalkit.db")
        on_llama_cpp(trial, smol_in_8_bits(Path(folder)))
        on_the_bundled_server(trial)
    trial.verdicts.exit()


if __name__ == "__main__":
    main()
