import json

import pytest

from evalkit import EvalkitError
from evalkit.plugin import Image, Message, Target, Turn
from evalkit_plugins.apis.openai import OpenAI
from tests.support.processes import stored
from tests.support.replies import with_ids
from tests.support.scripted import STOP, Reply, event


def body(turn=None, path="", **options):
    return json.loads(OpenAI.build(options).request(turn or Turn("hi", 7), Target(path, "m")).body)


@pytest.mark.parametrize(
    ("given", "path"),
    [
        ("", "/v1/chat/completions"),
        ("/", "/v1/chat/completions"),
        ("/v1/", "/v1/chat/completions"),
        ("/team/v1/chat/completions", "/team/v1/chat/completions"),
        ("/v1/completions?a=b", "/v1/completions?a=b"),
    ],
)
def test_any_form_of_url(perf, server, given, path):
    perf(server.url + given, model=None, number=1)
    assert server.seen[0].path == path
    assert ("messages" in server.seen[0].body) == ("chat" in path)


def test_only_standard_fields_are_sent_unasked():
    usual = {"model": "m", "max_tokens": 7, "temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    assert body() == usual | {"messages": [{"role": "user", "content": "hi"}]}
    assert body(path="/v1/completions") == body(apply_chat_template=False) == usual | {"prompt": "hi"}
    assert "stream_options" not in body(stream=False)


def test_the_sampling_flags():
    same = {"top_p": 0.9, "top_k": 4, "stop": ["a"], "stop_token_ids": [2], "ignore_eos": True, "min_tokens": 1}
    same |= {"logprobs": True, "frequency_penalty": 0.1, "return_token_ids": True, "allowed_token_ids": [1, 2]}
    assert body(n_choices=2, **same) == body() | same | {"n": 2}


def test_extra_args_come_last_but_for_a_rows_own_fields():
    extra = {"max_completion_tokens": 3, "temperature": None, "stream_options": {"a": 1}, "user": "flag"}
    sent = body(Turn("hi", 7, fields={"user": "row"}), extra_args=extra)
    assert sent.keys().isdisjoint({"max_tokens", "temperature"})
    assert sent["user"] == "row"
    assert sent["stream_options"] == {"include_usage": True, "a": 1}
    api = OpenAI(extra_args=extra, min_tokens=2, ignore_eos=True)
    assert api.request(Turn("hi", 7), Target("", "m")).min_tokens == 3
    probe = json.loads(api.probe(Turn("hi", 1), Target("", "m")).body)
    assert probe["max_completion_tokens"] == 1
    assert "min_tokens" not in probe


def test_images_go_as_data_urls_and_text_alone_as_a_string():
    turn = Turn([Message("system", ["a"]), Message("user", ["b", Image(b"123")])])
    system, user = body(turn)["messages"]
    assert system["content"] == "a"
    assert user["content"][1]["image_url"] == {"url": "data:image/png;base64,MTIz"}
    with pytest.raises(EvalkitError, match="need chat"):
        body(turn, "/v1/completions")


def test_the_key_comes_from_the_flag_or_the_environment(perf, server, monkeypatch):
    perf(server, number=1)
    monkeypatch.setenv("OPENAI_API_KEY", "from-environment\n")
    perf(server, number=1)
    perf(server, number=1, api_key="from-flag")
    assert [s.headers.get("authorization") for s in server.seen] == [
        None,
        "Bearer from-environment",
        "Bearer from-flag",
    ]


def test_token_ids_are_sent_and_stored(perf, serve, gpt2):
    server = serve(Reply([event({"prompt_token_ids": [8, 9]}), with_ids("a", [1]), with_ids("b", [2, 3]), STOP]))
    perf(server, number=1, prompt="Hello world", tokenize_prompt=True, tokenizer_path=gpt2, return_token_ids=True)
    assert server.seen[0].path == "/v1/completions"
    assert server.prompts == [[15496, 995]]
    (row,) = stored()
    assert row["prompt_token_ids"] == "[8, 9]"
    assert row["token_ids"] == "[1, 2, 3]"
    assert row["tokens_per_event"] == bytes([1, 0, 0, 0, 2, 0, 0, 0])
