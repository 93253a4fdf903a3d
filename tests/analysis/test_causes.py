"""Explanations, held against the engine model's own record of each wait. benchmarks/causes.py has more seeds."""

import numpy as np
import pytest
from msgspec.structs import replace

from evalkit.analysis.causes import CAUSES, Limit
from evalkit.analysis.explanation import costs, stretches
from evalkit.analysis.explanation.waits import by_request
from evalkit.analysis.summary import summarize
from evalkit.report.explanation import finding, headline
from evalkit.store.rows import RunRow, ServerSampleRow
from tests.support.causes import HEALTHY, PAIRS, PLANTED, PROFILES, planted_limit, play, record_of, rows_of, serve
from tests.support.simulated import request, stored

G = PROFILES["G"]


def usual(random):
    return random.randint(50, 250), random.randint(40, 120)


def some_long(random):
    return 8000 if random.random() < 1 / 15 else random.randint(50, 250), random.randint(40, 120)


def explained(rows, **run):
    return stored(sorted(rows, key=lambda row: row["start_time"] or 0), **run).run.explanation


def with_metrics(rows, **readings):
    """Each reading is a kind and a value."""
    at = rows[len(rows) // 2]["start_time"]
    samples = [ServerSampleRow(metric=name, kind=kind, time=at, value=v) for name, (kind, v) in readings.items()]
    return summarize(RunRow(kind="perf", status="complete"), stored(rows).rows, (), samples).explanation


@pytest.mark.parametrize("profile", PROFILES)
@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_cause_is_named_first_with_its_limit(name, profile):
    scene, wait, cause = PLANTED[name]
    explanation = play(scene, PROFILES[profile], 100)[0].run.explanation
    fractions = getattr(explanation, wait)
    assert max(fractions, key=fractions.get) == explanation.slow[wait].cause == cause
    assert list(fractions) == list(CAUSES)
    assert sum(fractions.values()) == pytest.approx(1, abs=0.001)
    if limit := planted_limit(scene):
        assert (explanation.limit.kind, explanation.limit.value) == (limit[0], pytest.approx(limit[1], rel=0.1))
    else:
        assert explanation.limit is None


@pytest.mark.parametrize("seen", [{}, {"gaps": False}, {"tokens_per_chunk": 8}, {"own_times": True}], ids=str)
@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_has_no_limit_and_no_fault(name, seen):
    explanation = play(HEALTHY[name], G, 100, **seen)[0].run.explanation
    assert (explanation.limit, explanation.stalls) == (None, [])
    for fractions in (explanation.ttft, explanation.itl):
        assert sum(fractions.get(cause, 0) for cause in ("queue", "preemption", "stall", "client")) == 0


@pytest.mark.parametrize("own_times", [False, True])
@pytest.mark.parametrize("name", PAIRS)
def test_two_causes_are_divided_as_the_engine_recorded_them(name, own_times):
    data, made = play(PAIRS[name], G, 100, own_times=own_times)
    for wait, truth in record_of(made).items():
        assert getattr(data.run.explanation, wait) == pytest.approx(truth, abs=0.15)
    assert data.run.explanation.source == ("server_times" if own_times else "inference")


@pytest.mark.parametrize("seen", [{}, {"gaps": False}, {"tokens_per_chunk": 8}], ids=str)
@pytest.mark.parametrize("name", ["few slots", "small cache"])
def test_the_queue_and_its_limit_are_inferred_whatever_the_stream_shows(name, seen):
    scene = PLANTED[name][0]
    data, made = play(scene, G, 101, **seen)
    explanation, (kind, value) = data.run.explanation, planted_limit(scene)
    assert explanation.queue_time == pytest.approx(np.mean([one.admitted - one.sent for one in made]), rel=0.05)
    assert (explanation.limit.kind, explanation.limit.value) == (kind, pytest.approx(value, rel=0.1))
    assert ("gaps" in explanation.unseen) == (explanation.itl == {}) == ("gaps" in seen)


@pytest.mark.parametrize("gaps", [True, False])
@pytest.mark.parametrize("load", [{"rate": 12}, {"concurrency": 32}], ids=str)
def test_a_server_that_cannot_read_prompts_fast_enough_is_at_no_limit(load, gaps):
    made = serve(G, lambda random: (random.randint(1000, 3000), random.randint(10, 30)), 0, 150, **load)
    explanation = explained(rows_of(made, gaps=gaps))
    assert (explanation.limit, explanation.slow["ttft"].cause) == (None, "other_prefill")


@pytest.mark.parametrize("load", [{"rate": 8}, {"concurrency": 8}, {"concurrency": 1}], ids=str)
@pytest.mark.parametrize("jitter", [0, 0.3])
def test_a_delay_before_the_server_is_not_guessed_at(load, jitter):
    made = serve(G, usual, 0, 150, delay=lambda random: 0.3 + jitter * random.expovariate(1), **load)
    explanation = explained(rows_of(made))
    assert explanation.ttft["unexplained"] > 0.7
    assert explanation.ttft["queue"] == 0
    assert explanation.limit is None


def test_other_users_who_fill_the_slots_are_no_limit_of_ours_unless_the_server_tells():
    made = serve(replace(G, max_sequences=12), usual, 0, 300, rate=14)[::3]
    hidden = explained(rows_of(made))
    assert (hidden.limit, hidden.slow["ttft"].cause) == (None, "unexplained")
    assert "possible_other_traffic" in hidden.unseen
    told = explained(rows_of(made, own_times=True))
    assert (told.limit, told.source) == (None, "server_times")
    assert told.ttft["queue"] > 0.9
    waited = sum(one.admitted - one.sent for one in made)
    by_metrics = with_metrics(
        rows_of(made),
        queue_seconds=("counter", 3 * waited),
        queue_requests=("counter", 300),
        tokens_out=("counter", 3 * sum(len(one.tokens) for one in made)),
    )
    assert (by_metrics.source, by_metrics.unseen) == ("server_metrics", ["other_traffic"])
    assert by_metrics.ttft["queue"] > 0.8


def test_a_queue_that_the_server_did_not_count_is_not_its_limit():
    rows = rows_of(serve(replace(G, max_sequences=6), usual, 0, 100, rate=10), own_times=True)
    explanation = explained([row | {"queue_time": 0.0} for row in rows])
    assert (explanation.limit, explanation.slow["ttft"].cause, explanation.ttft["queue"]) == (None, "unexplained", 0)


def test_replicas_behind_one_address_do_not_look_like_preemption():
    rows = [row for seed in (0, 1) for row in rows_of(serve(G, some_long, seed, 100, concurrency=6))]
    explanation = explained(rows)
    assert (explanation.slow["itl"].cause, explanation.limit) == ("other_prefill", None)
    assert explanation.itl["preemption"] < 0.02


def test_the_replica_that_holds_the_tail_is_named_with_its_limit():
    rows = rows_of(serve(G, usual, 0, 100, rate=10), replica=0)
    rows += rows_of(serve(replace(G, max_sequences=6), usual, 1, 100, rate=10), replica=1)
    explanation = explained(rows)
    assert (explanation.limit.value, explanation.limited_replica) == (6, 1)
    assert [(h.wait, h.column, h.value, h.of_slow) for h in explanation.holders] == [("ttft", "replica", 1, 1)]


def test_long_prompts_and_their_class_hold_the_tail_of_ttft():
    rows = rows_of(serve(G, some_long, 0, 200, rate=2))
    for row in rows:
        row["traffic_class"] = "documents" if row["prompt_tokens"] == 8000 else "chat"
    explanation = explained(rows)
    held = {holder.column: holder.value for holder in explanation.holders if holder.wait == "ttft"}
    assert held == {"traffic_class": "documents", "prompt_tokens": 8000}
    assert explanation.slow["ttft"].prompt_tokens == explanation.slow["itl"].prompt_tokens == 8000


@pytest.mark.parametrize("fault", ["tokens without an event", "a late packet"])
def test_a_stream_that_only_looks_paused_is_not_preempted(fault):
    rows = rows_of(serve(G, usual, 0, 100, concurrency=8))
    for row in rows[::2]:
        gaps = np.frombuffer(row["inter_token_latencies"], "<f4")
        burst = np.zeros(9 if fault == "a late packet" else 0, "<f4")
        gaps = np.concatenate([gaps[:10], [gaps[10:20].sum()], burst, gaps[20:]]).astype("<f4")
        row |= {"inter_token_latencies": gaps.tobytes(), "output_events": len(gaps) + 1, "max_itl": gaps.max()}
    explanation = explained(rows)
    assert (explanation.itl["preemption"], explanation.itl["stall"], explanation.limit) == (0, 0, None)
    assert max(explanation.itl, key=explanation.itl.get) == ("unexplained" if fault == "a late packet" else "batch")


def test_requests_of_one_size_cannot_tell_slots_from_the_cache_unless_the_server_does():
    rows = rows_of(serve(replace(G, kv_tokens=4000), lambda _: (1100, 40), 0, 40, concurrency=8))
    assert (explained(rows).limit, explained(rows).unseen) == (Limit("sequences", 3), ["kind_of_limit"])
    roomy = with_metrics(rows, cache_usage=("gauge", 0.0))
    assert (roomy.limit, roomy.unseen) == (Limit("sequences", 3), [])
    full = with_metrics(rows, cache_usage=("gauge", 3400 / 4000)).limit
    assert (full.kind, full.value) == ("kv_cache", pytest.approx(4000, rel=0.03))


def test_slow_is_beyond_the_slo_and_counts_the_wait_to_be_sent():
    rows = rows_of(serve(G, some_long, 0, 150, concurrency=8))
    for row in rows[:40]:
        row["send_delay"] = row["slot_wait"] = 5.0
    explanation = explained(rows, config={"slo": ["ttft<=3s", "max_itl<=80ms"]})
    beyond = sum(int((np.frombuffer(row["inter_token_latencies"], "<f4") > 0.08).sum()) for row in rows)
    ttft, itl = explanation.slow["ttft"], explanation.slow["itl"]
    assert (ttft.count, ttft.slos, ttft.cause) == (40, ["ttft<=3s"], "client")
    assert (itl.count, itl.slos, itl.cause) == (beyond, ["max_itl<=80ms"], "other_prefill")
    met = explained(rows, config={"slo": ["ttft<=30s"]}).slow["ttft"]
    assert (met.count, met.slos) == (8, [])


def test_the_headline_has_the_evidence_and_the_servers_own_flag():
    made = serve(G, some_long, 0, 150, concurrency=8)
    run = stored(rows_of(made), versions={"engine": "vllm"}, config={"slo": ["max_itl<=80ms"]}).run
    without = np.percentile([gap.sum() - gap[CAUSES.index("other_prefill")] for one in made for gap in one.gaps], 99)
    waits = run.explanation.slow["itl"]
    assert waits.p99_without_it == pytest.approx(without, rel=0.15)
    assert headline(run) == (
        f"All {waits.count:,} slow gaps waited behind other requests' prompts, of about 8,000 tokens. Without those "
        f"waits ITL p99 is {waits.p99_without_it * 1e3:.1f} ms, not {run.itl.p99 * 1e3:.1f} ms. "
        "Try a lower --max-num-batched-tokens. That shortens the longest gaps, but may raise TTFT."
    )


def test_rows_that_show_little_say_so():
    made = serve(replace(G, max_sequences=4), usual, 0, 40, rate=10)
    unsent = explained(rows_of(made, start_time=None, end_time=None, due_time=None, send_delay=None))
    assert (unsent.ttft["unexplained"], unsent.itl["unexplained"], unsent.unseen) == (1, 1, ["start_times"])
    whole = explained(rows_of(made, gaps=False, ttft=None, tpot=None))
    assert (whole.ttft, whole.itl, whole.slow, whole.unseen) == ({}, {}, {}, ["first_tokens", "gaps"])
    told = explained(rows_of(made, gaps=False, ttft=None, tpot=None, own_times=True))
    assert told.slow["ttft"].cause == "queue"
    assert explained(rows_of(made, status="failed")) is None


@pytest.mark.parametrize("seen", [{}, {"gaps": False}, {"own_times": True}], ids=str)
def test_small_prefill_chunks_are_no_limit_on_sequences(seen):
    made = serve(replace(G, prefill_chunk=64, ms_per_prefill_token=0.08), lambda _: (500, 60), 0, 80, concurrency=24)
    run = stored(rows_of(made, **seen), versions={"engine": "vllm"}).run
    assert (run.explanation.limit, run.explanation.stalls) == (None, [])
    if "gaps" in seen:
        assert "possible_limit" in run.explanation.unseen
    else:
        assert run.explanation.ttft == pytest.approx(record_of(made)["ttft"], abs=0.15)
        assert "Try a higher --max-num-batched-tokens" in finding(run, "ttft")


@pytest.mark.parametrize("gaps", [True, False])
@pytest.mark.parametrize("limits", [{"max_sequences": 64}, {"kv_tokens": 30_000}], ids=str)
def test_a_limit_is_found_on_an_engine_that_admits_in_every_step(limits, gaps):
    profile = replace(PROFILES["Llama"], **limits)
    made = serve(profile, lambda random: (random.randint(100, 400), random.randint(8, 32)), 0, 600, rate=250)
    explanation = explained(rows_of(made, gaps=gaps))
    assert explanation.limit.value == pytest.approx(*limits.values(), rel=0.03)
    assert explanation.ttft["queue"] > 0.85


@pytest.mark.parametrize("limits", [{"max_sequences": 128}, {"kv_tokens": 41_408}], ids=str)
def test_a_limit_is_found_in_a_gpus_overload_without_gaps(limits):
    profile = replace(G, step_ms=25, ms_per_sequence=0.25, ms_per_context_token=0, ms_per_prefill_token=0.17, **limits)
    made = serve(profile, lambda random: (random.randint(300, 1500), random.randint(500, 790)), 0, 200, rate=10)
    explanation = explained(rows_of(made, gaps=False))
    assert explanation.limit.value == pytest.approx(*limits.values(), rel=0.05)
    assert explanation.queue_time == pytest.approx(np.mean([one.admitted - one.sent for one in made]), rel=0.05)


def test_slots_are_found_though_most_steps_read_prompts():
    profile = replace(G, max_sequences=16, ms_per_prefill_token=0.2)
    made = serve(profile, lambda _: (500, 8), 0, 150, concurrency=48)
    explanation = explained(rows_of(made))
    assert (explanation.limit, explanation.slow["ttft"].cause) == (Limit("sequences", 16), "queue")


def test_slots_that_alike_requests_refill_in_every_step_are_left_in_doubt():
    explanation = explained(rows_of(serve(replace(G, max_sequences=16), lambda _: (500, 8), 0, 150, concurrency=48)))
    assert (explanation.limit, explanation.unseen) == (None, ["possible_limit"])


def test_a_miss_after_the_first_token_is_not_put_down_to_the_prompt():
    rows = rows_of(serve(G, usual, 0, 40, concurrency=2), gaps=False, own_times=True, ttft=None, tpot=None)
    run = stored(rows, config={"slo": ["latency<=300ms"]}).run
    assert (run.cause_of_miss, run.explanation.slow["ttft"].slos) == ("unexplained", [])
    assert headline(run).startswith("Requests missed the SLO, but the time was lost after the first token")


def test_a_miss_by_failures_gets_no_cause_from_the_requests_that_succeeded():
    rows = rows_of(serve(G, usual, 0, 40, rate=5))
    run = stored([row | {"status": "failed"} for row in rows[:36]] + rows[36:], config={"slo": ["ttft<=1ms"]}).run
    assert run.cause_of_miss is None
    assert headline(run).startswith("36 of 40 requests failed, and only the others are explained.")


def test_at_a_rate_the_delay_before_sending_counts_without_an_slo():
    rows = rows_of(serve(G, usual, 0, 40, rate=5), send_delay=3.0, slot_wait=3.0)
    assert explained(rows, rate=5).ttft["client"] > 0.95


def test_start_times_in_whole_seconds_invent_no_preemption():
    rows = rows_of(serve(G, some_long, 0, 300, rate=10))
    explanation = explained([row | {"start_time": row["start_time"] // 1} for row in rows], kind="imported")
    assert (explanation.itl["preemption"], explanation.itl["stall"], explanation.limit) == (0, 0, None)
    assert "rounded_times" in explanation.unseen


@pytest.mark.parametrize("gaps", [True, False])
def test_an_excerpt_of_a_log_has_no_stall_at_its_start(gaps):
    rows = rows_of(serve(replace(G, max_sequences=8), usual, 0, 150, rate=16), gaps=gaps)
    explanation = explained(rows[75:], kind="imported")
    assert (explanation.stalls, explanation.limit) == ([], Limit("sequences", 8))


def test_the_replica_that_stalled_is_named():
    rows = rows_of(serve(G, usual, 0, 60, concurrency=4), replica=0)
    rows += rows_of(serve(G, usual, 1, 60, concurrency=4, stalls=[(30, 5)]), replica=1)
    assert ("itl", "replica", 1) in [(h.wait, h.column, h.value) for h in explained(rows).holders]


def steady(start, ttft=0.1, pause=None, **more):
    """A request with round numbers, as in a table that is made by hand. `pause` is the length of its 20th gap."""
    gaps = [pause if pause and index == 20 else 0.02 for index in range(50)]
    return request(1e9 + start, ttft, ttft + sum(gaps), gaps, completion_tokens=51, output_events=51) | more


@pytest.mark.parametrize(("paused", "cause"), [(range(4), "stall"), ([3], "preemption")])
def test_a_pause_is_named_in_a_small_table_of_round_numbers(paused, cause):
    rows = [steady(0, pause=(2.0 if cause == "stall" else 0.5) * (index in paused)) for index in range(4)]
    explanation = explained(rows, kind="imported")
    assert (next(iter(explanation.slow)), explanation.slow["itl"].count) == ("itl", len(paused))
    assert explanation.itl[cause] > 0.95


@pytest.mark.parametrize("apart", [0.15, 2.0])
def test_a_prompt_that_delays_no_stream_has_the_servers_own_time(apart):
    rows = [steady(index * apart, 0.301, queue_time=0.0, prefill_time=0.3) for index in range(40)]
    explanation = explained(rows)
    assert (explanation.limit, explanation.stalls) == (None, [])
    assert explanation.ttft["prefill"] > 0.85


@pytest.mark.parametrize("own_times", [True, False])
def test_slots_are_found_on_a_server_that_does_not_batch(own_times):
    free, rows, random = [0.0, 0.3, 0.7, 1.1], [], np.random.default_rng(0)
    for sent in random.exponential(0.25, 60).cumsum().tolist():
        admitted = max(sent, free.pop(0))
        told = {"queue_time": admitted - sent, "prefill_time": 0.4} if own_times else {}
        rows.append(steady(sent, admitted - sent + 0.4, **told))
        free = sorted([*free, admitted + 1.4])
    explanation = explained(rows)
    assert (explanation.limit, explanation.slow["ttft"].cause, explanation.stalls) == (
        Limit("sequences", 4),
        "queue",
        [],
    )
    assert explanation.queue_time == pytest.approx(np.mean([row["ttft"] - 0.4 for row in rows]), rel=0.1)


def test_uneven_steps_read_no_prompt_before_the_server_says_that_it_began():
    """These are the times of llama.cpp with two slots, on a machine that was busy with other work."""
    measured = [  # sent, first token, prefill time, prompt tokens, and gaps in ms
        (0.00, 0.77, 0.76, 39, [63, 70, 63, 67, 98, 75, 61, 56, 35, 35, 49]),
        (0.00, 0.77, 0.76, 36, [62, 70, 63, 67, 98, 75, 61, 56, 35, 35, 45]),
        (0.00, 2.20, 0.75, 40, [96, 108, 104, 112, 100, 73, 106, 112, 112, 90, 74]),
        (0.00, 2.21, 0.74, 48, [96, 108, 104, 100, 111, 73, 106, 112, 112, 85, 72]),
        (0.00, 4.29, 0.98, 47, [72, 69, 71, 71, 115, 87, 70, 76, 69, 80, 76]),
        (0.00, 4.29, 0.98, 36, [71, 69, 71, 71, 114, 87, 70, 76, 69, 80, 82]),
        (1.44, 5.88, 0.71, 36, [68, 106, 61, 67, 91, 62, 64, 35, 35, 34, 36]),
        (1.45, 5.88, 0.71, 39, [67, 106, 61, 65, 93, 62, 64, 35, 35, 34, 35]),
    ]
    rows = [
        request(1e9 + sent, first - sent, first - sent + sum(gaps) / 1e3, np.array(gaps) / 1e3, completion_tokens=12)
        | {"prefill_time": prefill_time, "prompt_tokens": prompt, "cached_tokens": 24}
        for sent, first, prefill_time, prompt, gaps in measured
    ]
    explanation = explained(rows)
    assert (explanation.slow["ttft"].cause, explanation.limit) == ("queue", Limit("sequences", 2))
    assert explanation.itl["other_prefill"] == 0


def test_a_long_run_is_sampled_and_keeps_its_one_stall(monkeypatch):
    made = serve(replace(G, max_sequences=12), usual, 0, 1500, rate=10, stalls=[(700, 5.0)])
    rows = rows_of(made)
    whole = explained(rows)
    monkeypatch.setattr(stretches, "_SIZE", 3000)
    monkeypatch.setattr(stretches, "_MOST_STRETCHES", 8)
    sampled = explained(rows)
    assert (sampled.unseen[-1], sampled.limit.value, sampled.stalls) == ("sampled", 12, [pytest.approx(5, abs=0.1)])
    for wait in ("ttft", "itl"):
        assert getattr(sampled, wait) == pytest.approx(getattr(whole, wait), abs=0.15)
        assert sampled.slow[wait].count == whole.slow[wait].count


@pytest.mark.parametrize("seed", range(40))
def test_the_causes_of_any_rows_add_up_to_their_waits(seed):
    random, rows = np.random.default_rng(seed), []
    for start in np.sort(random.uniform(0, 10, random.integers(1, 40)).round(seed % 3)).tolist():
        gaps = (random.lognormal(-4, seed % 4, random.integers(0, 30)) * (random.random() > 0.05)).astype("<f4")
        ttft = random.lognormal(-2, 1) * (random.random() > 0.05)
        row = request(1e9 + start, ttft, ttft + float(gaps.sum()), gaps, completion_tokens=len(gaps) + 1)
        row |= {"prompt_tokens": int(random.integers(0, 5000)), "cached_tokens": int(random.integers(0, 300))}
        row |= {"queue_time": ttft * random.random() / 2, "prefill_time": ttft * random.random() / 2}
        row |= {"status": random.choice(["ok"] * 9 + ["failed"]).item(), "end_time": 1e9 + start + row["latency"]}
        lacking = ("prompt_tokens", "completion_tokens", "queue_time", "prefill_time", "ttft", "send_delay")
        rows.append(row | {name: None for name in lacking if random.random() < seed % 5 / 6})
    data = stored([*rows, request(1e9 + 11)], [(0, 1e9 + 3, 1.0)])
    for fractions in (data.run.explanation.ttft, data.run.explanation.itl):
        assert min(fractions.values()) >= 0
        assert sum(fractions.values()) == pytest.approx(1, abs=0.001)
    for part in by_request(data.subject):
        assert all((part[cause] > -1e-6).all() for cause in CAUSES)
        if part["wait"] == "ttft":
            ttft = np.where(data.rows["buffered"] == 1, np.nan, data.rows["ttft"])[part["seq"]]
            assert part["seconds"][~np.isnan(ttft)] == pytest.approx(ttft[~np.isnan(ttft)], abs=1e-5)


@pytest.mark.parametrize("seed", range(5))
def test_a_fit_ignores_outliers_and_has_no_negative_term(seed):
    random = np.random.default_rng(seed)
    terms = np.column_stack([np.ones(300), random.uniform(0, 100, (300, 2))])
    values = terms @ [5, 0.3, -0.001] + 1000 * (random.random(300) < 0.1)
    assert costs.fit(terms, values, 0.5) == pytest.approx([5, 0.3, 0], rel=0.03)


@pytest.mark.parametrize("seed", range(5))
def test_a_server_with_one_slot_and_an_uneven_speed_reads_no_prompt_beside_a_stream(seed):
    """As Ollama on a CPU: it is slower after a pause, and now and then for a whole reply."""
    random, free, rows = np.random.default_rng(seed), 0.0, []
    for sent in random.exponential(1 / 3.6, 150).cumsum().tolist():
        first = max(sent, free) + (random.uniform(0.12, 0.23) if sent > free else random.uniform(0.09, 0.13))
        gaps = 0.009 * random.choice([1, 1, 2]) * random.lognormal(0, 0.2, 7)
        free = first + float(gaps.sum())
        rows.append(request(sent, first - sent, free - sent, gaps, completion_tokens=8, output_events=8))
    explanation = explained(rows)
    assert explanation.limit == Limit("sequences", 1)
    assert explanation.itl["other_prefill"] < 0.05


@pytest.mark.parametrize("told", [False, True])
@pytest.mark.parametrize("pause", [1.0, -0.2], ids=["alone", "queued for the one slot"])
def test_no_wait_goes_to_other_prompts_where_none_can_have_been_read(told, pause):
    """As llama.cpp, whose own time for a prompt leaves out what it does to its cache first."""
    random, free, rows = np.random.default_rng(0), 1.0, []
    for _ in range(60):
        sent, cache, prompt = free + pause * 3, 0.04, random.choice([0.2, 0.2, 0.2, 0.4])
        first, gaps = max(sent, free) + cache + prompt, 0.02 * random.lognormal(0, 0.05, 7)
        free = first + float(gaps.sum())
        times = {"prefill_time": prompt} if told else {}
        rows.append(request(sent, first - sent, free - sent, gaps, completion_tokens=8, output_events=8, **times))
    (ttfts,) = (part for part in by_request(stored(rows).subject) if part["wait"] == "ttft")
    assert (ttfts["other_prefill"] < 1e-6).all()
    assert (ttfts["prefill"] >= 0.2 - 1e-6).all()
