"""`eval` on the bundled server, against the model's own forward passes."""

import math
from pathlib import Path

import pytest
import torch
import transformers

import evalkit
from evalkit.store.rows import unpack_logprobs
from evalkit_server import Engine
from tests.support.greedy import reference
from tests.support.processes import query, stored
from tests.support.sources import write_rows

pytestmark = pytest.mark.slow
REVIEWS = {
    "positive": ["I loved every minute.", "A wonderful, happy film.", "Great value, works well.", "Superb."],
    "negative": ["Terrible. I hated it.", "It broke, and I am angry.", "Awful, awful food.", "The worst day ever."],
}
TEXT = "The keeper lit the lamp at dusk, and the ships passed safely. Naïve cafés in 東京 close late.\n\n" * 3
QUESTIONS = [
    {"question": "What do plants need to grow?", "choices": ["sunlight and water", "sand", "noise"], "answer": "A"},
    {"question": "Which is a metal?", "choices": ["wood", "a cloud in the sky", "iron"], "answer": "C"},
]


@pytest.fixture(scope="module")
def tokenizer(smol):
    return transformers.AutoTokenizer.from_pretrained(smol)


@pytest.fixture(scope="module")
def folder(tiny, tokenizer):
    """A random model with a real tokenizer and template."""
    tokenizer.save_pretrained(made := tiny(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id))
    return made


def test_constrain_picks_what_a_forward_pass_ranks_highest(host, folder, tokenizer, smol):
    rows = write_rows([{"text": text, "label": label} for label, texts in REVIEWS.items() for text in texts])
    template = "Sentiment of: {question}"
    with Engine(folder, device="cpu", slots=4, max_model_len=128, prefill_chunk=32) as engine:
        usual = {
            "url": str(host(engine).base_url),
            "tokenizer_path": smol,
            "parallel": 4,
            "prompt_template": template,
        }
        (made,) = evalkit.evaluate(task="classify", dataset_path=rows, constrain=True, **usual)
    model = reference(folder)
    ids, best = tokenizer.convert_tokens_to_ids(list(REVIEWS)), []
    for row in stored():
        chat = tokenizer.apply_chat_template(
            [{"role": "user", "content": row["prompt"]}], add_generation_prompt=True, return_tensors="pt"
        )
        with torch.no_grad():
            best.append(list(REVIEWS)[model(**chat).logits[0, -1, ids].argmax()])
    assert [row["prediction"] for row in query("select prediction from scores order by seq")] == best
    assert set(best) == set(REVIEWS)
    assert made.accuracy.cut_off == 0
    assert made.completion_tokens.max == 1


def test_perplexity_and_each_options_likelihood_are_those_of_a_forward_pass(host, folder, tokenizer, smol):
    Path("perplexity.txt").write_text(TEXT)
    write_rows(QUESTIONS, "arc.jsonl")
    with Engine(folder, device="cpu", slots=4, max_model_len=34, prefill_chunk=16) as engine:
        usual = {"url": str(host(engine).base_url), "tokenizer_path": smol, "parallel": 3}
        text, choice = evalkit.evaluate(task=["perplexity", "arc"], dataset_path=".", **usual)
    model = reference(folder)

    def logprob(ids, scored):
        with torch.no_grad():
            every = model(torch.tensor([ids[:-1]])).logits[0].log_softmax(-1)
        return float(every[range(len(ids) - 1), ids[1:]][-scored:].sum())

    ids = [tokenizer.bos_token_id, *tokenizer.encode(TEXT)]
    count, rest = len(ids) - 1, (len(ids) - 1) % 32
    total = sum(logprob(ids[at : at + 33], 32) for at in range(0, count - rest, 32)) + logprob(ids[-33:], rest)
    assert rest
    assert text.perplexity.per_token == pytest.approx(math.exp(-total / count), rel=1e-4)
    assert text.perplexity.bits_per_byte == pytest.approx(-total / len(TEXT.encode()) / math.log(2), rel=1e-4)
    rows = stored(f"run_id = {choice.id}")
    for row in rows:
        whole, given = (tokenizer.encode(part) for part in (row["prompt"] + row["output"], row["prompt"]))
        ours = sum(token.logprob for token in unpack_logprobs(row["logprobs"]))
        assert ours == pytest.approx(logprob(whole, len(whole) - len(given)), rel=1e-4)
    assert (len(rows), choice.accuracy.total) == (6, 2)
    assert {warning.code for warning in text.warnings} == {"few_samples"}
