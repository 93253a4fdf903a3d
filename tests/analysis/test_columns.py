"""Compact columns and chunked gaps give just what plain arrays do."""

import numpy as np
import pytest

from evalkit.analysis import rows, values
from evalkit.analysis.rows import COLUMNS, Rows
from tests.support.simulated import request


@pytest.mark.parametrize("seed", range(8))
def test_against_numpy(seed, monkeypatch):
    monkeypatch.setattr(values, "_MOST_AT_ONCE", 10)
    monkeypatch.setattr(rows, "_GAPS_AT_ONCE", 500)
    monkeypatch.setattr(rows, "_GAPS_IN_MEMORY", 100)
    random = np.random.default_rng(seed)
    gaps = [(random.lognormal(-4, seed / 2, random.integers(30)) - 0.001).astype("f4") for _ in range(90)]
    # Constant for the first batches, and then exact in float32, and then not.
    counts = [7] * 30 + [None, *range(29)] + [2**40 + n for n in range(30)]
    made = [
        request(1.8e9 + random.random(), gaps=own, prompt_tokens=count, buffered=seq % 7 == 0, label="ab"[seq > 40])
        for seq, (own, count) in enumerate(zip(gaps, counts, strict=True))
    ]
    plain = [tuple(row.get(name) for name in COLUMNS) for row in made]
    table = Rows.of(90, (plain[at : at + 10] for at in range(0, 90, 10)))
    kept = random.random(90) < 0.7
    chosen = table.where(kept)
    for name in ("prompt_tokens", "start_time", "tpot"):
        expected = np.array([row[name] for row in made], float)[kept]
        assert np.array_equal(chosen[name], expected, equal_nan=True)
    assert chosen["label"].tolist() == [row["label"] for row, keep in zip(made, kept, strict=True) if keep]

    pooled = np.concatenate([gaps[seq] for seq in np.flatnonzero(kept) if seq % 7]).astype(float)
    found, percents = chosen.values("itl"), [0, 0.1, 10, 50, 66, 99, 100]
    assert np.array_equal(found.at_ranks(np.arange(len(pooled))), np.sort(pooled))
    assert found.percentiles(percents) == pytest.approx(np.percentile(pooled, percents), rel=1e-12)
    assert found.mean() == pytest.approx(pooled.mean())
    assert found.counts_up_to(np.array([0.01, 0.02])).tolist() == [(pooled <= 0.01).sum(), (pooled <= 0.02).sum()]
