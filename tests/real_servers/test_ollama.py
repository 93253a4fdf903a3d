"""Ollama, which has a chat template of its own, and cuts a long prompt without a word."""

from pathlib import Path

import pytest

import evalkit
from tests.support import real_servers
from tests.support.processes import stored
from tests.support.sources import write_rows

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("real_servers")]

CONTEXT = 256
LONG = "The quick brown fox jumps over the lazy dog. " * 50


@pytest.fixture(scope="module")
def ollama(gguf, toy_gguf, tmp_path_factory):
    with real_servers.ollama({"smol": gguf, "toy": toy_gguf}, tmp_path_factory.mktemp("ollama"), CONTEXT) as url:
        yield url


@pytest.fixture(params=["with_tokenizer", "without"])
def usual(request, ollama, smol):
    tokenizer = smol if request.param == "with_tokenizer" else None
    return {"url": ollama, "model": "toy", "tokenizer_path": tokenizer, "max_tokens": 4}


def test_prompts_have_the_asked_length_under_its_own_template(usual):
    (made,) = evalkit.perf(**usual | {"model": "smol", "max_tokens": 12}, input_tokens=48, number=3)
    assert [row["prompt_tokens"] for row in stored()] == [48] * (1 + 3)
    assert not made.warns("prompt_truncated")
    assert not made.warns("buffered_stream")


@pytest.mark.parametrize(
    "prompt",
    [LONG, LONG[:1200], "今天的天气很好。" * 24, "x[31]=f(y,4096);" * 40],
    ids=["long", "slightly", "chinese", "code"],
)
def test_a_cut_prompt_from_a_file_is_flagged(usual, prompt):
    (made,) = evalkit.perf(**usual, dataset="line_by_line", dataset_path=write_rows([{"prompt": prompt}]), number=1)
    assert stored()[0]["prompt_tokens"] <= CONTEXT
    assert made.warns("prompt_truncated")


def test_dropped_turns_are_flagged(usual):
    (made,) = evalkit.perf(**usual, multi_turn=True, min_turns=5, max_turns=5, input_tokens=100, number=1)
    assert stored()[-1]["prompt_tokens"] <= CONTEXT
    assert made.warns("prompt_truncated")


@pytest.mark.parametrize("passage", ["", LONG], ids=["whole", "cut"])
def test_an_eval_says_whether_its_prompts_were_cut(usual, passage):
    path = write_rows([{"question": f"{passage}What is the capital of France?", "answer": "Paris"}])
    (made,) = evalkit.evaluate(**usual, task="qa", dataset_path=path)
    assert made.requests.ok == 1
    assert made.warns("prompt_truncated") == bool(passage)


def test_a_reply_at_its_cap_is_cut_off_though_responses_calls_it_completed(usual):
    evalkit.perf(**usual, api="openai_responses", prompt="Count to fifty.", number=1)
    assert stored()[0]["completion_tokens"] == 4
    assert stored()[0]["finish_reason"] == "length"


def test_it_is_caught_ignoring_n(usual):
    (made,) = evalkit.perf(**usual, prompt="Hello", number=1, n_choices=2)
    assert made.warns("n_ignored")


def test_check_fails_context(ollama):
    (found,) = evalkit.check(url=ollama, model="toy", only="context", context_tokens=1000)
    assert (found.result, "read only" in found.evidence) == ("fail", True)
    assert evalkit.show()[0].versions["server"]
    assert evalkit.show()[0].versions["engine"] == "ollama"


def test_check_passes_isolation(ollama):
    (check,) = evalkit.check(url=ollama, model="smol", only="isolation")
    assert check.result == "pass", check.evidence


def test_needle_shows_where_the_prompt_is_cut(ollama, smol):
    lengths = {"input_tokens": [CONTEXT // 2, CONTEXT * 2], "depths": [0, 100], "trials": 2, "max_tokens": 24}
    (made,) = evalkit.evaluate(url=ollama, model="smol", tokenizer_path=smol, task="needle", seed=0, **lengths)
    found = {subset.name: subset.correct for subset in made.accuracy.by_subset}
    assert found["128 tokens @ depth 0%"] > 0
    assert found["512 tokens @ depth 0%"] == 0
    assert found["512 tokens @ depth 100%"] > 0
    assert [row["prompt_tokens"] for row in stored()[:4]] == [128] * 4
    assert made.warns("prompt_truncated")


def test_it_cannot_score_a_prompt_and_is_refused(ollama):
    Path("text.txt").write_text("Some text.")
    with pytest.raises(evalkit.EvalkitError, match="cannot score a prompt"):
        evalkit.evaluate(url=ollama, model="toy", task="perplexity", dataset_path="text.txt")
