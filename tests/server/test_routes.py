"""Every route, through the official client."""

import json
import urllib.request

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from prometheus_client.parser import text_string_to_metric_families

from evalkit_server import Engine
from tests.support.processes import is_healthy, wait_for

pytestmark = pytest.mark.slow
HI = [{"role": "user", "content": "hi"}]
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
CALL = '{"name": "weather", "arguments": {"city": "Köln </tool_call>"}}'
PARSED = "evalkit:tool_call_parser_invocations_total"


def root(client):
    return str(client.base_url).removesuffix("/v1/")


def post(client, path, **body):
    return client.post(root(client) + path, body=body, cast_to=object)


def samples(client, name):
    with urllib.request.urlopen(f"{root(client)}/metrics") as page:
        return [
            s
            for family in text_string_to_metric_families(page.read().decode())
            for s in family.samples
            if s.name == name
        ]


def outcomes(client):
    return {(s.labels["mode"], s.labels["outcome"]): s.value for s in samples(client, PARSED) if s.value}


def chat(client, streamed, **options):
    """The first choice, put together by the client itself if it is streamed."""
    if not streamed:
        return client.chat.completions.create(model="m", messages=HI, **options).choices[0]
    state = ChatCompletionStreamState()
    for chunk in client.chat.completions.create(model="m", messages=HI, stream=True, **options):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot.choices[0]


def test_chat_streamed_and_whole_agree(client, engine):
    options = {"model": "m", "messages": HI, "seed": 1, "n": 2, "max_tokens": 99, "max_completion_tokens": 9}
    options |= {"logprobs": True, "top_logprobs": 2, "extra_body": {"return_token_ids": True, "ignore_eos": True}}
    engine.reset_prefix_cache()
    whole = client.chat.completions.create(**options)
    engine.reset_prefix_cache()
    chunks = list(client.chat.completions.create(**options, stream=True, stream_options={"include_usage": True}))
    assert whole.prompt_token_ids == chunks[0].prompt_token_ids == engine.encode("<user>hi<assistant>")
    assert whole.usage == chunks[-1].usage
    assert whole.usage.prompt_tokens == 19
    assert whole.usage.completion_tokens == 18
    for choice, result in zip(
        whole.choices, engine.generate(HI, seed=1, n=2, max_tokens=9, ignore_eos=True), strict=True
    ):
        role, *parts = [c for chunk in chunks for c in chunk.choices if c.index == choice.index]
        assert role.delta.role == "assistant"
        assert parts[-1].finish_reason == "length"
        assert choice.finish_reason == "length"
        assert "".join(part.delta.content or "" for part in parts) == choice.message.content == result.text
        assert [i for part in parts for i in part.token_ids] == choice.token_ids == result.token_ids
        assert [len(item.top_logprobs) for item in choice.logprobs.content] == [2] * 9


def test_completions_streamed_and_whole_agree(client):
    options = {"model": "m", "prompt": [[1, 2], [3]], "temperature": 0, "logprobs": 1}
    options["extra_body"] = {"return_token_ids": True, "allowed_token_ids": [64, 65]}
    whole, chunks = client.completions.create(**options), list(client.completions.create(**options, stream=True))
    assert whole.usage.prompt_tokens == 3
    assert whole.usage.completion_tokens == 32
    for choice, prompt in zip(whole.choices, options["prompt"], strict=True):
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert choice.prompt_token_ids == parts[0].prompt_token_ids == prompt
        assert "".join(part.text for part in parts) == choice.text == "".join(choice.logprobs.tokens)
        assert [part.token_ids[0] for part in parts] == choice.token_ids
        assert set(choice.text) <= set("ab")
    assert [s.value for s in samples(client, "evalkit:generation_tokens_total")] == [64]
    assert [s.value for s in samples(client, "evalkit:time_to_first_token_seconds_count")] == [2]


def test_models_and_tokens(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve("m").id] == ["m"]
    tokens = post(client, "/tokenize", prompt="né")
    assert tokens["count"] == 3
    assert post(client, "/detokenize", tokens=tokens["tokens"]) == {"prompt": "né"}
    assert post(client, "/tokenize", messages=HI)["count"] == 19
    assert post(client, "/tokenize", messages=HI, add_generation_prompt=False)["count"] == 8


@pytest.mark.parametrize("streamed", [False, True])
class TestParsing:
    def test_reasoning(self, client, say, streamed):
        say("<think>hm</think>\n\nYes")
        message = chat(client, streamed).message
        assert message.reasoning == "hm"
        assert message.reasoning_content == "hm"
        assert message.content == "Yes"
        assert outcomes(client) == {}

    @pytest.mark.parametrize(
        ("form", "said", "content"),
        [
            ("hermes", f"Sure.<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>", "Sure."),
            ("llama3_json", f"{CALL}; {CALL}".replace("arguments", "parameters"), None),
        ],
    )
    def test_tool_calls(self, client, engine, say, monkeypatch, streamed, form, said, content):
        monkeypatch.setattr(engine, "tool_format", form)
        say(said)
        choice = chat(client, streamed, tools=TOOLS)
        calls = [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls]
        assert calls == [("weather", {"city": "Köln </tool_call>"})] * 2
        assert choice.finish_reason == "tool_calls"
        assert (choice.message.content or None) == content
        if streamed:
            assert sum(outcomes(client).values()) == len(said.encode()) + 1
        else:
            assert outcomes(client) == {("non_streaming", "tool_call"): 1}
        assert chat(client, streamed, tools=TOOLS, tool_choice="none").message.content == said

    @pytest.mark.parametrize(
        ("form", "said", "errors"),
        [
            ("hermes", "<tool_call>{oops}</tool_call> sorry", 1),
            ("hermes", '<tool_call>{"name": "weather", "argu', 1),
            ("hermes", "a <tool is no call <", 0),
            ("llama3_json", '{"name": "weather", "parameters": oops', 1),
            ("llama3_json", '{"name": "Alice", "age": 30}', 0),
            ("hermes", '<tool_call>{"name": "weather", "arguments": {"a": 1e999}}</tool_call>', 1),
            ("llama3_json", '{"answer": 4}', 0),
        ],
    )
    def test_what_is_no_call_is_content(self, client, engine, say, monkeypatch, streamed, form, said, errors):
        monkeypatch.setattr(engine, "tool_format", form)
        say(said)
        choice = chat(client, streamed, tools=TOOLS)
        assert choice.message.content == said
        assert choice.message.tool_calls is None
        assert choice.finish_reason == "stop"
        assert outcomes(client).get(("streaming" if streamed else "non_streaming", "error"), 0) == errors

    def test_a_named_choice_opens_the_call(self, client, say, streamed):
        say(" {}}\n</tool_call>")
        choice = chat(client, streamed, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "weather"}})
        assert choice.message.tool_calls[0].function.name == "weather"
        assert (choice.message.content or None) is None


def test_tools_reach_a_template_that_knows_none(client):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"a": 1}'}}
    history = [
        *HI,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "rain"},
    ]
    tokens = post(client, "/tokenize", messages=history, tools=TOOLS)["tokens"]
    prompt = post(client, "/detokenize", tokens=tokens)["prompt"]
    assert all(part in prompt for part in ('"parameters": {"type"', '"arguments": {"a": 1}', "<tool_response>\nrain"))


def test_every_label_set_starts_at_zero_and_servers_do_not_collide(host, engine):
    used, unused = host(engine), host(engine)
    chat(used, False, tools=TOOLS, max_tokens=1, n=3)
    assert sum(outcomes(used).values()) == 3
    assert [sample.value for sample in samples(unused, PARSED)] == [0] * 2 * 3 * 3
    assert samples(unused, PARSED)[0].labels.keys() == {"model_name", "mode", "outcome", "request_type"}


def image(url):
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]


@pytest.mark.parametrize(
    ("change", "status", "message"),
    [
        ({"model": "other"}, 404, "no model"),
        ({"temperature": -1}, 400, "temperature"),
        ({"max_tokens": "9"}, 400, "max_tokens"),
        ({"max_tokens": 2048}, 400, "exceed the context"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "user", "content": "x" * 3000}]}, 400, "exceed the context"),
        ({"allowed_token_ids": []}, 400, "allowed_token_ids"),
        ({"allowed_token_ids": [257]}, 400, "outside the vocabulary"),
        ({"stop_token_ids": [10**30]}, 400, "stop_token_ids"),
        ({"tool_choice": "required"}, 400, "among the tools"),
        ({"guided_choice": ["a"]}, 400, "does not support"),
        ({"use_beam_search": True}, 400, "does not support"),
        ({"bad_words": ["a"]}, 400, "does not support"),
        ({"truncate_prompt_tokens": 4}, 400, "does not support"),
        ({"skip_special_tokens": False}, 400, "does not support"),
        ({"echo": True}, 400, "does not support"),
        ({"logit_bias": {"257": 1}}, 400, "outside the vocabulary"),
        ({"logit_bias": {"a": 1}}, 400, "logit_bias"),
        ({"logit_bias": {"1": 101}}, 400, "logit_bias"),
        ({"min_p": 2}, 400, "min_p"),
        ({"prompt_logprobs": 21}, 400, "prompt_logprobs"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, 400, "plain variables"),
        ({"messages": image("picture.png")}, 400, "opens no file"),
        ({"messages": image("data:image/png;base64,AAAA")}, 400, "cannot be read"),
        ({"user": "x" * 2**25}, 413, "over the limit"),
    ],
    ids=lambda value: str(value)[:30],
)
@pytest.mark.parametrize("streamed", [False, True])
def test_errors(client, change, status, message, streamed):
    with pytest.raises(openai.APIStatusError) as caught:
        post(client, "/v1/chat/completions", **{"model": "m", "messages": HI, "stream": streamed} | change)
    assert caught.value.status_code == status
    assert message in caught.value.body["message"]
    assert caught.value.body.keys() == {"message", "type", "param", "code"}
    assert chat(client, False, max_tokens=1).finish_reason


def test_no_url_is_fetched(client, server):
    with pytest.raises(openai.BadRequestError):
        client.chat.completions.create(model="m", messages=image(f"{server.url}/a.png"))
    assert server.sockets == []


def test_the_key(host, engine):
    client = host(engine, api_key="right")
    with pytest.raises(openai.AuthenticationError):
        client.models.list()
    assert client.with_options(api_key="right").models.list().data
    assert is_healthy(root(client))


@pytest.mark.parametrize("streamed", [False, True])
def test_a_full_queue_and_a_client_that_leaves(host, tiny, streamed):
    endless = {"model": "m", "prompt": "a", "max_tokens": 90_000, "extra_body": {"ignore_eos": True}}
    folder = tiny(max_position_embeddings=10**5)
    with Engine(folder, max_model_len=10**5, slots=1, max_queue=1, prefill_chunk=4) as engine:
        client = host(engine)
        with client.completions.create(**endless, stream=True), client.completions.create(**endless, stream=True):
            wait_for(lambda: [s.value for s in samples(client, "evalkit:num_requests_waiting")] == [1])
            with pytest.raises(openai.RateLimitError):
                client.completions.create(**endless, stream=streamed)
        wait_for(lambda: engine.load().running == engine.load().waiting == 0)
        with pytest.raises(openai.APITimeoutError):
            client.completions.create(**endless, timeout=0.3)
        wait_for(lambda: engine.load().running == 0)


def test_offsets_follow_the_text_when_a_character_spans_tokens(client, say):
    say("汉a")
    choice = client.completions.create(model="m", prompt="x", logprobs=0).choices[0]
    assert choice.text == "汉a"
    assert choice.logprobs.text_offset == [0, 0, 0, 1, 2]


def test_arguments_that_are_no_text_are_passed_on_as_they_came(client):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"a": "\\ud83d"}'}}
    assert post(client, "/tokenize", messages=[*HI, {"role": "assistant", "tool_calls": [call]}])["count"] > 19


def test_an_unknown_field_is_served_and_logged(client, caplog):
    more = {"a_gateways_own": 1, "user": "someone", "use_beam_search": False}
    assert chat(client, False, max_tokens=1, extra_body=more).finish_reason
    assert [record.args for record in caplog.records if record.name == "evalkit_server"] == [("a_gateways_own",)]


def test_logit_bias_takes_ids_as_text(client):
    assert chat(client, False, max_tokens=3, logit_bias={"64": 100}).message.content == "aaa"
