import numpy as np
import pytest

from evalkit.analysis import rows as rows_module
from evalkit.analysis.timeline import spikes, windows
from evalkit.store.rows import ServerSampleRow
from tests.support.simulated import request, simulated, stored, unexplained


def soak(seconds=600, streams=8, stall=None, slow=lambda start: 0.0):
    """Replies of 50 tokens, 20 ms apart. `stall` is when the server stands still, and for how long."""
    made = []
    for stream in range(streams):
        start = stream / streams
        while start < seconds:
            times = start + 0.1 + slow(start) + 0.02 * np.arange(50)
            if stall and start < stall[0]:
                times = np.where(times > stall[0], times + stall[1], times)
            made.append(request(start, times[0] - start, times[-1] - start, np.diff(times), completion_tokens=50))
            start = times[-1]
    return sorted(made, key=lambda row: row["start_time"])


@pytest.mark.parametrize("seed", range(8))
def test_each_window_equals_a_plain_count(seed, monkeypatch):
    monkeypatch.setattr(rows_module, "_GAPS_AT_ONCE", 64)
    random, made = np.random.default_rng(seed), []
    for start in np.append(0, np.sort(random.uniform(0, 40, 150))):
        ttft, gaps = random.uniform(0.01, 2), random.uniform(0.01, 0.4, random.integers(0, 30)).astype(np.float32)
        made.append(request(start, ttft, ttft + gaps.sum(dtype=float), gaps, completion_tokens=len(gaps) + 1))
    found = windows(stored(made).rows)
    began, gaps = [], []
    for row in made:
        own = np.frombuffer(row["inter_token_latencies"], "<f4").astype(float)
        began += list(row["start_time"] + row["ttft"] + own.cumsum() - own)
        gaps += list(own)
    lengths = np.diff(np.append(found.starts, max(row["end_time"] for row in made)))
    for place, (start, length) in enumerate(zip(found.starts, lengths, strict=True)):
        ttfts = [row["ttft"] for row in made if start <= row["start_time"] < start + length]
        own = [gap for at, gap in zip(began, gaps, strict=True) if start <= at < start + length]
        assert found.series["ttft.p50"][place] == pytest.approx(np.median(ttfts or [np.nan]), nan_ok=True)
        assert found.series["itl.p99"][place] == pytest.approx(np.percentile(own or [np.nan], 99), nan_ok=True)
    assert found.series["throughput.output_tokens"] @ lengths == pytest.approx(len(gaps) + len(made))
    assert found.series["in_flight"] @ lengths == pytest.approx(sum(row["latency"] for row in made))


def test_a_counter_is_a_rate():
    samples = [ServerSampleRow(metric="preemptions", kind="counter", time=at, value=3 * at) for at in range(62)]
    found = windows(stored(soak(59)).rows, samples)
    assert found.server["server.preemptions_per_second"] == pytest.approx(3)


@pytest.mark.parametrize("seconds", [60, 600, 3000])
@unexplained()
def test_a_stall_is_named_in_its_window_however_wide_that_is(seconds):
    at = 0.4 * seconds + 0.3
    found = windows(stored(soak(seconds, stall=(at, 3.8))).rows)
    (spike,) = spikes(found)
    assert spike.start - 0.12 <= at < spike.start + found.width + 0.12
    assert spike.end >= at + 3.7
    assert spike.waits[-1].reached == pytest.approx(3.8, abs=0.11)


def test_a_burst_of_errors_is_a_spike():
    failures = [request(30 + n / 20, None, 0.01, (), status="failed") for n in range(20)]
    (spike,) = spikes(windows(stored(sorted(soak(60) + failures, key=lambda row: row["start_time"])).rows))
    assert (spike.start, spike.errors) == (30, 20)


@pytest.mark.parametrize("seed", range(10))
@unexplained()
def test_noise_is_no_spike(seed):
    assert spikes(windows(simulated(np.random.default_rng(seed), slowdown=5, count=1500).rows)) == []


@pytest.mark.parametrize(("begin", "end"), [(8, 99), (18, 99), (30, 99), (6, 32)])
def test_a_slowdown_is_named_however_much_of_the_run_it_fills(begin, end):
    (spike,) = spikes(windows(stored(soak(40, slow=lambda start: 0.6 * (begin <= start < end))).rows))
    assert spike.start == begin
    assert spike.lasted == (end > 40)
    assert spike.waits[0].usual == pytest.approx(0.1)


def test_a_backlog_that_grows_evenly_is_no_spike():
    assert spikes(windows(stored(soak(100, slow=lambda start: start / 50)).rows)) == []
