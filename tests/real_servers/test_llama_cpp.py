import os
from pathlib import Path

import pytest
from tokenizers import Tokenizer

import evalkit
from evalkit.commands.fidelity import recording
from evalkit.store.store import Store
from tests.support import real_servers
from tests.support.processes import run, stored
from tests.support.sources import write_rows

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("real_servers")]


@pytest.mark.parametrize(("path", "options"), [("", {}), ("/v1/completions", {}), ("", {"tokenize_prompt": True})])
def test_random_prompts_have_the_asked_length(toy_llama, smol, path, options):
    lengths = {"min_prompt_length": 32, "max_prompt_length": 160, "output_tokens": 4, "ignore_eos": True}
    evalkit.perf(url=toy_llama + path, tokenizer_path=smol, number=8, parallel=2, **lengths, **options)
    rows = stored()
    assert len({row["asked_prompt_tokens"] for row in rows}) > 4
    for row in rows:
        assert row["status"] == "ok"
        assert row["prompt_token_source"] == "usage"
        assert row["completion_tokens"] == 4
        assert row["prompt_tokens"] == row["asked_prompt_tokens"]
        assert row["queue_time"] is None
        assert 0 < row["prefill_time"] <= row["latency"]


def test_its_own_speculation_is_measured_and_is_no_buffer_until_nginx_is_before_it(gguf, tmp_path, monkeypatch):
    verse = "The keeper climbed the narrow stairs at dusk, and lit the great lamp above the grey and restless sea. "
    workload = {"prompt": verse * 5, "output_tokens": 64, "ignore_eos": True, "slo": "tpot<=10s"}
    workload |= {"number": 1, "warmup_num": 0, "no_test_connection": True, "model": "smol"}
    with real_servers.llama_cpp(gguf, "--spec-type", "ngram-simple") as url:
        (direct,) = evalkit.perf(url=f"{url}/v1/completions", **workload)
        with real_servers.nginx(url, tmp_path) as (proxy, authority):
            monkeypatch.setenv("SSL_CERT_FILE", str(authority))
            (behind,) = evalkit.perf(url=f"{proxy}/v1/completions", **workload)
    assert direct.speculation.tokens_per_step > 2
    assert direct.speculation.acceptance > 0.5
    assert direct.slo.passed
    assert direct.tpot.mean == pytest.approx((direct.latency.mean - direct.ttft.mean) / 63, rel=0.02)
    assert behind.warns("buffered_stream")
    assert not behind.slo.passed


def test_the_url_alone_is_enough(toy_llama):
    (made,) = evalkit.perf(url=toy_llama, number=3, output_tokens=2)
    assert made.model == "smol"
    assert made.versions["engine"] == "llama.cpp"
    assert made.prompt_tokens.min == 128
    assert made.prompt_tokens.max == 128
    assert not made.warns("cache_hits")


def test_it_is_caught_ignoring_the_mask(toy_llama, smol):
    (made,) = evalkit.perf(
        url=toy_llama, tokenizer_path=smol, prompt="Hello", number=1, max_tokens=8, allowed_token_ids=[40]
    )
    assert made.warns("mask_ignored")


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("api", ["anthropic", "openai_responses"])
def test_its_other_apis(toy_llama, smol, api, stream):
    lengths = {"input_tokens": 64, "output_tokens": 4, "ignore_eos": True}
    evalkit.perf(url=toy_llama, api=api, stream=stream, tokenizer_path=smol, number=3, **lengths)
    evalkit.perf(url=toy_llama, api=api, stream=stream, multi_turn=True, min_turns=2, number=1, **lengths)
    *single, first, second = stored()
    for row in single:
        assert row["status"] == "ok"
        assert row["prompt_tokens"] == 64
        assert row["cached_tokens"] > 0
        assert 0 < row["completion_tokens"] <= 4
        assert row["token_source"] == "usage"
        assert bool(row["ttft"]) == stream
    assert second["cached_tokens"] >= first["prompt_tokens"] - 1


def test_only_turns_and_prefixes_are_cached(toy_gguf, smol):
    # It has its own server and fixed seeds, since a random prompt may share its first word with any earlier one.
    with real_servers.llama_cpp(toy_gguf) as url:
        usual = {"url": url, "tokenizer_path": smol, "input_tokens": 64, "output_tokens": 4, "server_metrics": True}
        (plain,) = evalkit.perf(**usual, seed=1, number=6)
        (talk,) = evalkit.perf(**usual, seed=2, number=2, multi_turn=True, min_turns=3)
        (shared,) = evalkit.perf(**usual, seed=3, number=6, prefix_length=100)
    assert plain.cached_tokens.max <= 24
    assert plain.prefix_cache.allowed == 0
    assert plain.server_metrics["tokens_out"]["increase"] > 0
    first, second, third = talk.by_turn
    assert first.cached_tokens.max <= 24
    assert second.cached_tokens.min >= 64
    assert third.cached_tokens.min >= second.prompt_tokens.min
    assert talk.prefix_cache.cached == pytest.approx(talk.prefix_cache.allowed, abs=0.1)
    assert shared.cached_tokens.p50 == 124
    assert shared.prefix_cache.allowed == 100 / 164  # the warm-up sent the prefix first
    assert not any(made.warns("cache_hits") for made in (plain, talk, shared))


def test_an_eval_loses_nothing_to_the_connections_that_it_closes(toy_llama, transport):
    rows = [{"question": f"What is {n} plus {n}?", "answer": str(2 * n)} for n in range(32)]
    usual = {"url": toy_llama, "parallel": 4, "max_tokens": 3, "transport": transport}
    (made,) = evalkit.evaluate(**usual, task="qa", dataset_path=write_rows(rows), retries=0)
    (timed,) = evalkit.perf(**usual, prompt="Hello", number=32)
    assert [row["error"] for row in stored("status != 'ok'")] == []
    assert made.requests.ok == 32
    assert not timed.warns("resent")


def quantized(model, form):
    run("--allow-requantize", model, f"{form}.gguf", form, 1, program=real_servers.program("llama-quantize"))
    return f"{form}.gguf"


@pytest.mark.usefixtures("unarranged")
def test_fidelity_passes_load_and_fails_4_bit_weights(llama, gguf):
    same = evalkit.fidelity(llama, parallel=[1, 2], number=6, output_tokens=8, name="q8")
    # The rounded weights are widened again, since builds without AVX take three times as long over 4-bit ones.
    with real_servers.llama_cpp(quantized(quantized(gguf, "Q4_0"), "Q8_0")) as url:
        worse = evalkit.fidelity("q8", url)
    assert (same.verdict, worse.verdict) == ("pass", "fail")
    assert worse.kl.low > 10 * same.kl.high
    run("report")
    assert worse.message in Path("report.html").read_text().partition("<h2>Fidelity")[0]


def test_a_reply_is_scored_by_its_ids_only_if_they_are_all_there(llama, smol):
    """It lists a character of several tokens once. The ids that are left would spell another text."""
    Path("prompts.txt").write_text("Name an animal.\nОбъясни, почему небо голубое.\n日本の首都はどこですか？\n")
    evalkit.fidelity(llama, dataset_path="prompts.txt", output_tokens=16)
    with Store(os.environ["EVALKIT_DB"]) as store:
        replies = recording.Recording(store, []).replies(store.runs(1)[0]).values()
    tokenizer = Tokenizer.from_file(f"{smol}/tokenizer.json")
    assert {reply.token_ids is None for reply in replies} == {True, False}
    for reply in replies:
        assert reply.token_ids is None or tokenizer.decode(reply.token_ids) == reply.text


def test_check_finds_only_that_this_template_drops_tools(llama, toy_llama):
    """The toy serves where neither text nor pace matters. It repeats no marker, so Ollama's tests pass `isolation`."""
    pretrained = ["streaming", "usage", "finish_reason", "tools"]
    checks = [*evalkit.check(url=llama, only=pretrained), *evalkit.check(url=toy_llama, skip=pretrained)]
    results = {check.name: check.result for check in checks}
    assert results == dict.fromkeys(results, "pass") | {"tools": "fail", "isolation": "skipped"}
    assert evalkit.show()[0].versions["server"]


def test_a_tuning_rejects_4_bit_weights(toy_gguf):
    flags = "-m {weights} -np 2 -c 1024 -t 1 --host 127.0.0.1 --port {port} --offline --no-webui"
    made = evalkit.tune(
        command=[real_servers.program("llama-server"), *flags.split()],
        grid={"weights": [str(toy_gguf), quantized(toy_gguf, "Q4_0")]},
        max_kl=0.01,
        fidelity={"number": 6, "output_tokens": 8},
        prompt="Hello",
        output_tokens=4,
        parallel=2,
        number=4,
    )
    assert made.tune.best == {"weights": str(toy_gguf)}
    assert made.tune.ranking[1].status == "rejected"
    assert made.tune.ranking[1].kl > 0.02


def test_its_two_slots_are_found_and_named_by_its_own_flag(llama, smol):
    lengths = {"min_prompt_length": 32, "max_prompt_length": 48, "output_tokens": 12, "ignore_eos": True}
    (made,) = evalkit.perf(url=llama, tokenizer_path=smol, number=8, parallel=6, warmup_num=0, **lengths)
    explanation = made.explanation
    assert (explanation.slow["ttft"].cause, explanation.source) == ("queue", "server_times")
    assert (explanation.limit.kind, explanation.limit.value) == ("sequences", 2)
    assert "Try a higher --parallel" in " ".join(run("explain").stdout.split())


def test_it_cannot_score_a_prompt_and_is_refused(toy_llama):
    Path("text.txt").write_text("Some text.")
    done = run("eval", "--url", toy_llama, "--task", "perplexity", "--dataset-path", "text.txt", status=2)
    assert "cannot score a prompt" in done.stderr
