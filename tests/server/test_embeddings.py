import numpy as np
import openai
import pytest

import evalkit
from tests.support.hosting import backend_for, hosted
from tests.support.processes import stored

MINI = "sentence-transformers/all-MiniLM-L6-v2"
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("embeddings")]


@pytest.fixture(scope="module")
def url():
    with hosted(backend_for("--model", MINI)) as address:
        yield address


def test_vectors_are_the_mean_of_a_plain_forward_pass(url):
    import transformers

    texts = ["A cat sits on the mat.", "Prices rose sharply in the third quarter of last year, analysts said."]
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(MINI), transformers.AutoModel.from_pretrained(MINI)
    alone = [
        model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0).detach().numpy() for text in texts
    ]
    embed = openai.OpenAI(base_url=f"{url}/v1", api_key="none").embeddings.create
    for options in ({"input": texts}, {"input": tokenizer(texts).input_ids, "encoding_format": "float"}):
        reply = embed(model="m", **options)
        assert reply.usage.prompt_tokens == sum(map(len, tokenizer(texts).input_ids))
        for item, vector in zip(reply.data, alone, strict=True):
            assert np.allclose(item.embedding, vector / np.linalg.norm(vector), atol=1e-5)


@pytest.mark.parametrize(
    "body",
    [
        {"input": []},
        {"input": "a " * 600},
        {"input": [10**6]},
        {"input": "a", "dimensions": 8},
        {"input": "a", "extra_body": {"truncate_prompt_tokens": 1}},
        {"input": "a", "extra_body": {"normalize": False}},
    ],
)
def test_bad_requests(url, body):
    with pytest.raises(openai.BadRequestError):
        openai.OpenAI(base_url=f"{url}/v1", api_key="none").embeddings.create(model="m", **body)


def test_perf_on_it(url):
    (made,) = evalkit.perf(url=url, api="openai_embedding", batch_size=4, input_tokens=32, parallel=2)
    assert {(row["status"], row["prompt_tokens"], row["inputs"]) for row in stored()} == {("ok", 128, 4)}
    assert made.throughput.inputs == pytest.approx(4 * made.throughput.requests)
    with pytest.raises(evalkit.EvalkitError, match="only embeds"):
        evalkit.perf(url=url)
