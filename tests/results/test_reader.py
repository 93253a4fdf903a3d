"""A run that is read a part at a time gives what the whole of it gives. The runs are the engine model's."""

import json
import os
import sqlite3
from contextlib import closing
from itertools import pairwise
from random import Random

import numpy as np
import pytest

import evalkit
from evalkit.analysis import outline
from evalkit.analysis.causes import CAUSES
from evalkit.analysis.explanation import stretches
from evalkit.analysis.listing import Query
from evalkit.analysis.load_names import id_list
from evalkit.analysis.timeline import windows_at
from evalkit.report.dialogue import messages_in
from evalkit.report.over_time import bars
from evalkit.report.scores import both_ends
from evalkit.results import reader as reading
from evalkit.results.reader import RunReader
from evalkit.results.summaries import data_of, store_summary
from evalkit.store.rows import RequestRow, RunRow
from evalkit.store.store import ImportedRun, Store
from tests.support.causes import PROFILES, rows_of, serve
from tests.support.processes import query, run
from tests.support.simulated import request


def lengths(random):
    return 6000 if random.random() < 0.04 else random.randint(50, 250), random.randint(20, 60)


@pytest.fixture(scope="module")
def made():
    return serve(PROFILES["G"], lengths, seed=1, requests=900, rate=6, stalls=[(500, 3.0)])


def kept(rows, **config):
    """Store some rows as a run with its summary, and return the store."""
    store = Store(os.environ["EVALKIT_DB"], create=True)
    requests = [RequestRow(seq=seq, **row) for seq, row in enumerate(rows)]
    row = RunRow(kind="perf", status="complete", model="m", source_hash="x", config=config)
    store_summary(store, *store.import_runs([ImportedRun(row, requests, None)]))
    return store


@pytest.fixture
def as_large(monkeypatch):
    monkeypatch.setattr(outline, "_MOST_REQUESTS", 100)
    monkeypatch.setattr(outline, "_BLOCK", 10)
    monkeypatch.setattr(stretches, "_SIZE", 8000)


@pytest.fixture(params=["small", "large"])
def size(request):
    if request.param == "large":
        request.getfixturevalue("as_large")
    return request.param


@pytest.fixture
def rows(made):
    """Two replicas take turns of 300 requests, and every 97th request is never sent."""
    rows = [row | {"replica": seq // 300 % 2} for seq, row in enumerate(rows_of(made))]
    for seq in range(50, len(rows), 97):
        rows[seq] = {"status": "failed", "error_kind": "connect", "end_time": rows[seq]["start_time"]}
    return rows


def test_only_a_large_run_stores_an_outline_and_is_then_never_read_whole(rows, size, monkeypatch):
    store = kept(rows)
    assert query("select outline is not null as has from runs") == [{"has": size == "large"}]
    if size == "large":
        monkeypatch.delattr(Store, "recorded")
    reader = RunReader(store, 1)
    assert len(reader.view(0, reader.outline.axis.span).drawn)
    assert reader.view(40, 45).is_whole
    assert reader.listed(Query("ttft"), slice(3))


@pytest.mark.usefixtures("as_large")
def test_a_stored_outline_is_the_one_that_was_made(rows):
    store = kept(rows)
    made, read = outline.outline_of(data_of(store, 1)), RunReader(store, 1).outline
    assert len(read.levels) > 1
    assert any(spike.fractions for spike in read.spikes)
    assert read.packed() == made.packed()
    assert (read.cores, read.server, read.spikes) == (made.cores, made.server, made.spikes)


def test_each_zoom_has_the_windows_of_the_whole_run(rows, size):
    reader, random = RunReader(store := kept(rows), 1), Random(0)
    data, origin, span = data_of(store, 1), *reader.outline.axis[:2]
    sent = np.array([(row["start_time"] - origin, row["ttft"]) for row in rows if "ttft" in row])
    failed = np.array([row["end_time"] - origin for row in rows if row["status"] == "failed"])
    views = [(begin := random.uniform(0, span), min(span, begin + 10 ** random.uniform(-1, 2))) for _ in range(12)]
    for begin, end in [(0, span), (0, 3), (span - 3, span), (failed[1] - 2, failed[1] + 2), *views]:
        view = reader.view(begin, end)
        places = view.axis.between(begin, end)
        whole = windows_at(data.rows, (), view.axis, range(view.axis.windows)).part(slice(places.start, places.stop))
        for name, values in whole.series.items():
            assert view.windows.series[name] == pytest.approx(values, abs=1e-4, nan_ok=True), name
        edges = view.axis.edges(places)
        assert edges[0] <= begin < end <= edges[-1]
        for place, (first, last) in enumerate(pairwise(edges)):
            ttfts = sent[(first <= sent[:, 0]) & (sent[:, 0] < last), 1]
            expected = np.percentile(ttfts, 99) if len(ttfts) else np.nan
            assert view.windows.series["ttft.p99"][place] == pytest.approx(expected, nan_ok=True)
            assert view.windows.series["errors"][place] == ((first <= failed) & (failed < last)).sum()
        if view.is_whole:
            under_way = [
                seq
                for seq, row in enumerate(rows)
                if "ttft" in row and row["start_time"] <= origin + end and row["end_time"] >= origin + begin
            ]
            assert view.drawn["seq"].tolist() == under_way


def test_of_too_many_bars_the_slowest_are_drawn(rows, size, monkeypatch):
    monkeypatch.setattr(reading, "MOST_BARS", 50)
    monkeypatch.setattr(reading, "_SLOWEST_BARS", 5)
    reader = RunReader(kept(rows), 1)
    view = reader.view(0, reader.outline.axis.span)
    slowest = (sorted(range(900), key=lambda seq: -rows[seq].get(wait, 0))[:5] for wait in ("ttft", "max_itl"))
    assert (view.is_whole, set(view.drawn["seq"])) == (False, {seq for seqs in slowest for seq in seqs})


def test_lists_have_the_requests_that_sql_finds(rows, size):
    reader = RunReader(kept(rows, slo=["ttft<=300ms", "tpot<=40ms"]), 1)
    begin, end = reader.outline.axis.origin + 30, reader.outline.axis.origin + 70
    cases = {
        f"ttft >= {reader.run.ttft.p99} order by ttft desc": Query("ttft", least=reader.run.ttft.p99),
        "status = 'ok' order by max_itl desc limit 1": Query("max_itl", least=reader.run.itl.max),
        "status = 'failed' order by seq": Query("sent", "failed"),
        "status = 'failed' or ttft > 0.3 or tpot > 0.04 order by seq": Query(
            "sent", "missed", slos=reader.run.slo.by_slo
        ),
        f"start_time between {begin} and {end} order by latency desc": Query("latency", during=(begin, end)),
        f"coalesce(start_time, end_time) <= {end} and end_time >= {begin} order by seq": Query(
            "sent", "all", during=(begin, end)
        ),
    }
    for where, asked in cases.items():
        expected = [row["seq"] for row in query(f"select seq from requests where {where}")]
        assert expected
        assert (reader.listing(asked).seqs, reader.listing(asked).total) == (expected, len(expected)), where
    missed = reader.listing(Query("sent", "missed", slos=reader.run.slo.by_slo))
    assert missed.total == reader.run.slo.judged - reader.run.slo.met


def test_in_a_window_a_request_is_listed_by_the_gaps_that_began_there():
    rows = [
        request(100.0, 1.0, 7.0, [5.0, 0.5, 0.25, 0.25], max_itl=5.0),
        request(100.0, 5.5, 7.0, [0.75, 0.75], max_itl=0.75),
    ]
    reader = RunReader(kept(rows), 1)
    listed = reader.listed(Query("max_itl", during=(105.9, 106.4)), slice(9))
    assert [(one.seq, one.metrics["max_itl"]) for one in listed] == [(1, 0.75), (0, 0.5)]


def test_a_requests_causes_are_those_of_the_explanation(rows, size):
    reader = RunReader(kept(rows), 1)
    frame, waits = evalkit.open_results().causes(), reader.waits(reader.rows(range(0, 900, 7)))
    assert len(waits) > 120
    for seq, of_one in waits.items():
        by_wait = frame[frame.seq == seq].groupby("wait")[list(CAUSES)].sum()
        assert of_one.ttft == pytest.approx(by_wait.loc["ttft"].to_numpy(), abs=1e-6)
        assert of_one.gaps.sum(axis=1) == pytest.approx(by_wait.loc["itl"].to_numpy(), abs=1e-6)


def test_a_long_gap_has_the_engines_own_cause_and_names_the_prompt_in_its_way(made, size):
    reader = RunReader(kept(rows_of(made)), 1)
    causes, culprits = [], []
    for seq, waits in reader.waits(reader.rows(range(900))).items():
        for place, truth in enumerate(made[seq].gaps):
            if truth.sum() > 0.08:
                causes.append(waits.gap_causes[place] == CAUSES[truth.argmax()])
                if place + 1 in waits.behind:
                    other, (began, ended) = made[waits.behind[place + 1]], made[seq].tokens[place : place + 2]
                    culprits.append(other.admitted < ended and other.tokens[0] > began)
    assert min(len(causes), len(culprits)) > 200
    assert min(np.mean(causes), np.mean(culprits)) >= 0.98


@pytest.mark.usefixtures("as_large")
def test_the_slowest_of_a_fast_server_are_not_taken_for_played_back():
    fast = {"gaps": [0.002] * 20, "output_events": 21, "max_itl": 0.002, "buffered": 0}
    ttfts = [5.0 if seq % 10 == 0 else 0.02 for seq in range(200)]
    reader = RunReader(kept([request(100.0 + seq, ttft, ttft + 0.04, **fast) for seq, ttft in enumerate(ttfts)]), 1)
    assert [one.metrics["max_itl"] for one in reader.listed(Query("ttft"), slice(5))] == [0.002] * 5


def test_show_lists_the_slowest_with_their_causes(made):
    kept(rows := rows_of(made))
    slowest = json.loads(run("show", "--slowest", 3, "--json", "-").stdout)["slowest"]
    for wait, listed in slowest.items():
        assert [one["metrics"][wait] for one in listed] == sorted((row[wait] for row in rows), reverse=True)[:3]
    assert slowest["max_itl"][0]["causes"]["stall"] > 0.9
    console = run("show", "--slowest", 3).stdout
    assert max(map(len, console.splitlines())) <= 80
    assert console.count("Run 1's slowest, by") == 3
    limit = sorted(row["ttft"] for row in rows)[-3] + 1e-5
    missed = json.loads(run("show", "--slowest", 5, "--slo", f"ttft<={limit}s", "--json", "-").stdout)["slowest"]
    assert {one["seq"] for one in missed["latency"]} == {one["seq"] for one in slowest["ttft"][:2]}
    assert "No reply was measured beyond ttft<=99s" in run("show", "--slowest", 5, "--slo", "ttft<=99s").stdout


def test_a_miss_by_the_send_delay_is_ordered_drawn_and_explained_by_it(made, size):
    rows = [row | {"send_delay": {100: 20.0, 200: 30.0}.get(seq, 0.0)} for seq, row in enumerate(rows_of(made))]
    reader = RunReader(kept(rows, slo=["ttft<=10s"]), 1)
    missed = reader.listed(Query("ttft", "missed", slos=reader.run.slo.by_slo), slice(9))
    assert [(one.seq, one.causes["client"] > 0.9) for one in missed] == [(200, True), (100, True)]
    sent = rows[200]["start_time"] - reader.outline.axis.origin
    assert 200 in reader.view(sent - 25, sent - 24).drawn["seq"]


def test_no_request_misses_an_slo_that_cannot_be_judged():
    whole = [request(100.0 + seq, None, 0.5, [], tpot=None) for seq in range(30)]
    reader = RunReader(kept([*whole, request(130.0, None, 0.5, [], status="failed")], slo=["ttft<=1s"]), 1)
    assert reader.listing(Query("sent", "missed", slos=reader.run.slo.by_slo)).seqs == [30]
    assert run("show", "--slowest", 3, "--slo", "latency<=1s").stdout.startswith("FAIL")


def test_gaps_that_outlast_their_request_get_no_cause():
    choices = [request(100.0 + seq, 0.1, 0.3, [0.02] * 30) for seq in range(30)]
    reader = RunReader(kept(choices, n_choices=3), 1)
    drawn = reader.view(0, 29).drawn
    assert "ordinary steps" not in [
        layer.label for layer in bars(drawn, reader.spans(drawn)) if layer.begins.min() > 100.09
    ]
    assert reader.listing(Query("max_itl", during=(100.31, 100.9))).seqs == []
    rates = reader.view(0.1, 0.3).windows.series["throughput.output_tokens"]
    assert rates[1:-1] == pytest.approx(np.mean(rates), rel=0.5)  # its three choices streamed evenly


def test_a_killed_run_says_what_it_lacks_and_fails_nothing_that_it_never_measured():
    store = kept([request(100.0 + seq, 0.5, 0.9, warmup=1) for seq in range(40)], slo=["ttft<=100ms"])
    with closing(sqlite3.connect(store.path)) as db, db:
        db.execute("update runs set status = 'running', updated_at = 0")
    result = evalkit.show()
    assert (result.verdict, result[0].status, result[0].warns("only_ended")) == ("inconclusive", "interrupted", True)
    assert RunReader(store, 1).outline.whole_until == 39


def test_a_running_run_has_no_verdict_and_no_load_where_it_lacks_requests():
    store = kept([request(100.0 + seq, 0.5, 0.9) for seq in range(40)], slo=["ttft<=100ms"])
    with closing(sqlite3.connect(store.path)) as db, db:
        db.execute("delete from requests where seq in (25, 33)")
        db.execute("update runs set status = 'running', updated_at = 1e10")
    assert evalkit.show().verdict == "inconclusive"
    assert "FAIL" not in run("show").stdout
    reader = RunReader(store, 1)
    assert reader.outline.whole_until == 24
    in_flight = reader.view(0, 39).windows.without_load_after(24).series["in_flight"]
    assert in_flight[:24] == pytest.approx(0.9)
    assert np.isnan(in_flight[24:]).all()


def test_a_list_of_ids_names_or_counts_each():
    random = Random(0)
    for _ in range(200):
        ids = random.sample(range(1, 40), random.randint(1, 30))
        named, _, more = id_list(ids).partition(" and ")
        ranges = [[int(end) for end in part.split("-")] for part in named.split(", ")]
        spelled = [number for ends in ranges for number in range(ends[0], ends[-1] + 1)]
        assert len(ranges) <= 6
        assert set(spelled) <= set(ids)
        assert len(spelled) + int(more.removesuffix(" more") or 0) == len(ids)


def test_a_shortened_text_keeps_its_ends_and_repeats_nothing():
    random = Random(0)
    for _ in range(200):
        text = "".join(str(number) + random.choice("  \n") for number in range(random.randint(1, 400)))
        head, _, tail = (short := both_ends(text, 700)).partition(" [...] ")
        assert text.startswith(head)
        assert text.endswith(tail)
        assert len(head) + len(tail) <= min(700, len(text))
        assert short.count("\n") <= 12


def test_messages_that_were_cut_anywhere_are_read_as_far_as_they_go():
    messages = [{"role": "system", "content": 'Say "é"\\\n\x01' * 3}, {"role": "user", "content": "Hi " * 9}]
    text = json.dumps(messages, ensure_ascii=False)
    for end in range(len('[{"role": "system", "content": "'), len(text) + 1):
        said = messages_in(text[:end])
        assert all(m["role"] == one.role and m["content"].startswith(one.text) for m, one in zip(messages, said)), end  # noqa: B905
    assert messages_in("[1, 2]") == [("user", "[1, 2]", ())]
