"""Runs made of rows that a test chooses."""

import struct
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np

from evalkit.analysis.rows import COLUMNS, Rows
from evalkit.analysis.run_data import RunData
from evalkit.analysis.summary import summarize
from evalkit.load.schedule import Load
from evalkit.run.step import Step
from evalkit.store.rows import RunRow, StallRow
from evalkit.workload.base import WorkloadFacts


def unexplained():
    """A decorator or context in which runs do not say why they were slow, which takes most of a summary's time."""
    return patch("evalkit.analysis.summary.explain", lambda _: None)


def request(start, ttft=0.1, latency=1.0, gaps=(0.02, 0.02), **more):
    usual = {"status": "ok", "warmup": 0, "send_delay": 0.0, "slot_wait": 0.0, "connect_time": 0.0, "tpot": 0.02}
    usual |= {"prompt_tokens": 100, "completion_tokens": 10, "token_source": "usage", "prompt_token_source": "usage"}
    usual |= {"finish_reason": "stop"}
    times = {
        "due_time": start,
        "start_time": start,
        "end_time": start + (latency or 1),
        "ttft": ttft,
        "latency": latency,
    }
    return usual | times | {"inter_token_latencies": struct.pack(f"<{len(gaps)}f", *gaps), "output_events": 5} | more


def stored(requests, stalls=(), **run):
    values = [tuple(map((made | {"seq": seq}).get, COLUMNS)) for seq, made in enumerate(requests)]
    table = Rows.of(len(values), [values] if values else [])
    row = RunRow(**{"clock": "kernel", "status": "complete", "id": 1, "kind": "perf"} | run)
    stalled = [StallRow(worker=worker, time=at, seconds=seconds) for worker, at, seconds in stalls]
    return RunData(summarize(row, table, stalled), table, run.get("config", {}), stalls=stalled)


def summary(requests, stalls=(), **run):
    return stored(requests, stalls, **run).run


def log_normal(random, count, sigma=0.2, correlation=0.5):
    values = random.normal(size=count)
    for index in range(1, count):
        values[index] = correlation * values[index - 1] + (1 - correlation**2) ** 0.5 * values[index]
    return np.exp(sigma * values)


def simulated(random, slowdown=1.0, count=320, streams=8, failing=(), **run):
    """A closed loop whose TTFT and TPOT are log-normal, with sigma 0.2 and a lag-one correlation of 0.5."""
    free, made = [0.0] * streams, []
    times = zip(*((usual * slowdown * log_normal(random, count)).tolist() for usual in (0.1, 0.02)), strict=True)
    for seq, (ttft, tpot) in enumerate(times):
        stream, latency = free.index(min(free)), ttft + 9 * tpot
        status = {"status": "failed", "error_kind": "http"} if seq in failing else {}
        made.append(request(free[stream], ttft, latency, [tpot] * 9, tpot=tpot, **status))
        free[stream] += latency
    return stored(made, **{"concurrency": streams} | run)


def pattern(load=None, index=0, seed=0):
    """A step for a planner that no server follows."""
    facts = WorkloadFacts("none", seed, 0, None, None, None)
    workload = SimpleNamespace(facts=lambda: facts, prompts=lambda _: iter(()), has_conversations=False)
    workload.counter = workload.class_counters = None
    return Step(None, workload, load or Load(1, None, 1, None), index=index)
