"""What the probe learns of a server, and what the run then sends."""

import base64
import json
import shutil
from pathlib import Path

import pytest

import evalkit
from evalkit import EvalkitError
from evalkit.errors import suggest
from evalkit.plugin import Message, Turn
from evalkit.workload import tokenizer
from evalkit.workload.token_counter import TokenCounter
from tests.support.processes import stored
from tests.support.scripted import AB, STOP, Reply, error, says, text, usage, whole
from tests.support.sources import write_rows

TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]


def refusing(*fields, say="Unsupported parameter: '{}'.", status=400):
    def answer(seen):
        bad = [field for field in fields if field in seen.body]
        return error(status, say.format(bad[0], body=seen.body)) if bad else Reply([AB])

    return answer


@pytest.mark.parametrize("say", ["Unsupported parameter: '{}'.", "Extra inputs are not permitted: {body}"])
@pytest.mark.parametrize(
    "adapted",
    [{"max_tokens": "max_completion_tokens", "temperature": None}, {"stream_options": None}, {"temperature": None}],
)
def test_only_the_refused_fields_change(serve, adapted, say, capfd):
    server = serve(refusing(*adapted, say=say, status=422))
    (made,) = evalkit.perf(url=server.url, number=1, max_tokens=50)
    usual = {"max_tokens": 50, "temperature": 0, "stream_options": {"include_usage": True}}
    expected = {adapted.get(name, name): value for name, value in usual.items() if adapted.get(name, name)}
    assert {name: server.seen[-1].body.get(name) for name in expected} == expected
    assert made.requests.ok == 1
    assert stored()[0]["max_tokens"] == 50
    assert evalkit.show()[0].adapted == adapted
    assert capfd.readouterr().err.count("The server refuses") == len(adapted)


@pytest.mark.parametrize(
    ("field", "say"),
    [("temperature", "Temperature must be 1."), ("stream_options", "Unknown parameter: include_usage")],
)
def test_a_field_may_be_named_in_another_way(serve, field, say):
    assert evalkit.perf(url=serve(refusing(field, say=say)).url, number=1)[0].adapted == {field: None}


def test_a_value_that_the_user_gave_is_never_dropped(serve):
    with pytest.raises(EvalkitError, match="Change --temperature"):
        evalkit.perf(url=serve(refusing("temperature")).url, temperature=0)


def test_a_cap_of_one_may_be_refused(serve):
    server = serve(
        lambda seen: error(400, "max_tokens must be at least 16") if seen.body["max_tokens"] < 16 else says("a")
    )
    (made,) = evalkit.perf(url=server.url, number=1)
    assert made.requests.ok == 1
    assert made.adapted == {}


def test_teis_reranker_takes_texts(serve):
    def answer(seen):
        if "texts" not in seen.body:
            return Reply([b"Failed to deserialize the JSON body: missing field `texts`"], 422)
        return whole([{"index": index, "score": 0.5} for index in range(len(seen.body["texts"]))])

    assert evalkit.perf(url=serve(answer).url + "/rerank", model="m", api="openai_rerank", number=2)[0].requests.ok == 2


def test_the_probe_carries_the_runs_tools(serve):
    server = serve(
        lambda seen: error(400, "no") if "tool_choice" in seen.body and "tools" not in seen.body else says("a")
    )
    usual = {"url": server.url, "extra_args": {"tool_choice": "required"}}
    assert evalkit.perf(**usual, tools=write_rows(TOOLS, "tools.jsonl"), number=1)[0].requests.ok == 1
    rows = write_rows([{"question": "Q", "tools": TOOLS, "answer": []}])
    assert evalkit.evaluate(**usual, task="tool_call", dataset_path=rows)[0].requests.ok == 1


@pytest.mark.parametrize("turns", [1, 3])
def test_the_default_cap_fits_the_listed_context(serve, turns):
    def answer(seen):
        words, cap = sum(len(m["content"].split()) for m in seen.body["messages"]), seen.body["max_tokens"]
        return error(400, "too long") if words + cap > 512 else Reply([text("w " * cap), STOP, usage(cap, words)])

    server = serve(answer)
    server.pages["/v1/models"] = lambda: whole({"data": [{"id": "m", "max_model_len": 512}]})
    talks = [
        [{"role": "user", "content": "the " * size}, {"role": "assistant", "content": "a"}] * turns for size in (2, 50)
    ]
    usual = {"url": server.url, "model": "m", "dataset_path": write_rows(talks), "multi_turn": True, "number": 2}
    assert evalkit.perf(**usual)[0].requests.ok == 2 * turns
    assert stored()[0]["max_tokens"] > 400 / turns
    assert evalkit.perf(**usual, max_tokens=2048)[0].requests.ok == 0


@pytest.mark.parametrize(("template", "length"), [(0, 128), (9, 80), (70, 80), (70, 128)])
def test_the_servers_template_beats_ours(serve, smol, template, length):
    server = serve(lambda seen: Reply([text("a"), STOP, usage(1, len(seen.prompt.split()) + template)]))
    (made,) = evalkit.perf(url=server.url, tokenizer_path=smol, input_tokens=length, number=3)
    assert made.prompt_tokens.min == length
    assert made.prompt_tokens.max == length


def test_a_server_whose_template_alone_is_too_long_is_still_measured(serve, smol):
    server = serve(lambda seen: Reply([text("a"), STOP, usage(1, len(seen.prompt.split()) + 500)]))
    assert evalkit.perf(url=server.url, tokenizer_path=smol, number=3)[0].warns("prompt_length_mismatch")


def with_templates(smol, **templates):
    shutil.copy(smol / "tokenizer.json", "tokenizer.json")
    listed = [{"name": name, "template": source} for name, source in templates.items()]
    Path("tokenizer_config.json").write_text(json.dumps({"chat_template": listed}))
    return tokenizer.load(".")


def test_chat_template_kwargs_are_honoured(perf, server, smol):
    with_templates(smol, default="{{ messages[0].content }}{% if not enable_thinking %} no no no{% endif %}")
    for thinking in (True, False):
        perf(server, tokenizer_path=".", number=1, extra_args={"chat_template_kwargs": {"enable_thinking": thinking}})
    assert [len(prompt.split()) for prompt in server.prompts] == [128, 125]


def test_tool_history_is_rendered_as_servers_do(smol):
    loop = "{% for m in messages %}{% for c in m.tool_calls %}{{ c.function.arguments | items | first | last }}"
    loaded = with_templates(smol, default="plain", tool_use=loop + "{% endfor %}{% endfor %}")
    call = Message("assistant", None, {"tool_calls": [{"function": {"name": "f", "arguments": '{"city": "Paris"}'}}]})
    assert loaded.decode(TokenCounter(loaded, chat=True).encode(Turn([call], tools=TOOLS))) == "Paris"


def test_a_tekken_file_alone_is_a_tokenizer(gpt2):
    """GPT-2's vocabulary is in the order of its merges, as Tekken's is, so its own tokenizer gives the right ids."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    spellings = list(json.loads((gpt2 / "vocab.json").read_text()))[:-1]
    tokens = [base64.b64encode(bytes(map(byte_of.get, token))).decode() for token in spellings]
    pattern = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
    config = {"pattern": pattern, "default_vocab_size": len(tokens) + 10, "default_num_special_tokens": 10}
    vocabulary = [{"rank": rank, "token_bytes": token} for rank, token in enumerate(tokens)]
    Path("tekken.json").write_text(json.dumps({"config": config, "vocab": vocabulary}))
    ours, sample = tokenizer.load("."), "Naïve tokenizers don't count 汉字 or 1234567,\n\n  unbelievably 🙂"
    assert ours.encode(sample, special_tokens=True) == [1, *(i + 10 for i in tokenizer.load(str(gpt2)).encode(sample))]
    assert ours.decode(ours.encode(sample)) == sample


def test_the_hints_for_tls_on_a_plain_port_and_for_one_choice(serve, server):
    with pytest.raises(EvalkitError, match="Begin the URL with http://"):
        evalkit.perf(url=server.url.replace("http", "https"), model="m")
    with pytest.raises(EvalkitError, match="Leave out --n-choices"):
        evalkit.perf(url=serve(Reply([text("a"), STOP])).url, n_choices=2)
    (made,) = evalkit.perf(url=server.url, n_choices=2, number=2, ignore_eos=True)
    assert made.warns("n_ignored")
    assert not made.warns("short_output")


@pytest.mark.parametrize(
    ("word", "hint"),
    [("--paralel", "--parallel"), ("--dur", "--duration"), ("--gpu", None), ("--nodes", None), ("b", None)],
)
def test_only_close_matches_are_offered(word, hint):
    found = suggest(word, ["--parallel", "--duration", "--url", "--model", "baseline"])
    assert found == (f" Did you mean {hint}?" if hint else "")
