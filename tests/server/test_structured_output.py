"""`response_format` and forced tool calls. A random model writes nothing valid unless it is made to."""

import json

import jsonschema
import openai
import pytest
import transformers

from evalkit_server import Engine

pytestmark = pytest.mark.slow
HI = [{"role": "user", "content": "hi"}]


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


WORD, SMALL = {"type": "string", "maxLength": 8}, {"type": "integer", "minimum": -3, "maximum": 120}
TREE = {"$defs": {"node": record(next={"anyOf": [{"type": "null"}, {"$ref": "#/$defs/node"}]})}, "$ref": "#/$defs/node"}
SCHEMAS = [
    record(name=WORD, age=SMALL),
    record(ok={"type": "boolean"}),
    record(colour={"enum": ["red", "grün", "青", 3, None]}),
    record(inner=record(deeper=record(n=SMALL))),
    record(items={"type": "array", "items": SMALL, "minItems": 2, "maxItems": 4}),
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    record(day={"type": "string", "format": "date"}),
    record(price={"type": "number", "minimum": 0, "maximum": 9, "multipleOf": 0.5}),
    record(either={"anyOf": [WORD, SMALL]}),
    record(maybe={"type": ["boolean", "null"]}),
    record(**{'a "quoted"\nkey': {"const": "</think> \\ <tool_call>"}}),
    record(a=SMALL, b=WORD) | {"required": ["b"]},
    record(pair={"type": "array", "prefixItems": [WORD, SMALL], "items": False, "minItems": 2}),
    record(both={"allOf": [SMALL, {"minimum": 100}]}),
    record(kind={"oneOf": [record(cat=SMALL), record(dog=WORD)]}),
    {"type": "array", "items": record(id=SMALL), "minItems": 1, "maxItems": 2},
    {"type": "string", "minLength": 3, "maxLength": 5},
    {"enum": ["yes", "no"]},
    SMALL,
    TREE,
]


def following(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def validate(text, schema):
    jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())


def tool(name, parameters, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def ask(client, **options):
    return client.chat.completions.create(**{"model": "m", "messages": HI, "seed": 0, "max_tokens": 900} | options)


@pytest.mark.parametrize("schema", SCHEMAS)
def test_every_reply_of_a_random_model_validates(client, schema):
    for choice in ask(client, response_format=following(schema), n=4).choices:
        assert choice.finish_reason == "stop"
        validate(choice.message.content, schema)


def test_json_object_in_a_stream_of_completions(client, say):
    say('{"a": [1]} and more')
    chunks = client.completions.create(
        model="m", prompt="x", stream=True, extra_body={"response_format": {"type": "json_object"}}
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == '{"a": [1]}'


def test_a_complete_reply_ends_despite_ignore_eos(client):
    (choice,) = ask(client, response_format=following(SCHEMAS[1]), extra_body={"ignore_eos": True}).choices
    assert choice.finish_reason == "stop"
    validate(choice.message.content, SCHEMAS[1])


@pytest.mark.parametrize("form", ["hermes", "llama3_json"])
@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "größe"}}])
def test_a_forced_call_has_valid_arguments(client, engine, monkeypatch, form, choice):
    monkeypatch.setattr(engine, "tool_format", form)
    schemas = {"weather": SCHEMAS[0], "größe": TREE | {"type": "object"}, "weather_now": None}
    tools = [tool(name, schema) for name, schema in schemas.items()]
    n = 24 if choice == "required" else 8  # enough for a free choice to reach every tool
    replies = ask(client, tools=tools, tool_choice=choice, n=n, temperature=5, logit_bias={256: 30}).choices
    assert {reply.finish_reason for reply in replies} == {"tool_calls"}
    assert {reply.message.content for reply in replies} == {None}
    calls = [call.function for reply in replies for call in reply.message.tool_calls]
    for call in calls:
        validate(call.arguments, schemas[call.name] or record())
    assert {call.name for call in calls} == (set(schemas) if choice == "required" else {"größe"})


CALL = '<tool_call>\n{"name": "f", "arguments": {"ok": true}}\n</tool_call>'


@pytest.mark.parametrize(("parallel", "calls"), [(True, 2), (False, 1)])
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_parallel_tool_calls(client, say, choice, parallel, calls):
    said = f"{CALL}\n{CALL}"
    say(said.removeprefix('<tool_call>\n{"name": "') if choice == "required" else said)
    reply = ask(client, tools=[tool("f", SCHEMAS[1])], tool_choice=choice, parallel_tool_calls=parallel)
    assert len(reply.choices[0].message.tool_calls) == calls


def test_a_strict_tool_is_enforced_once_the_model_calls_it(client, say):
    tools = [tool("f", SCHEMAS[1], strict=True)]
    say("No call.")
    assert ask(client, tools=tools).choices[0].message.content == "No call."
    say("Sure." + CALL.replace("true", "1234"))
    message = ask(client, tools=tools).choices[0].message
    assert message.content.startswith("Sure.")
    validate(message.tool_calls[0].function.arguments, SCHEMAS[1])


def test_a_schema_leaves_the_model_free_to_call_a_tool(client, say):
    say(CALL)
    reply = ask(client, tools=[tool("f", SCHEMAS[1])], response_format=following(SCHEMAS[0]))
    assert reply.choices[0].finish_reason == "tool_calls"


def test_tags_that_are_single_tokens_and_a_template_that_opens_the_thinking(host, tiny):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder := tiny(vocab_size=270))
    tokenizer.add_tokens(["</think>", "<tool_call>", "</tool_call>"], special_tokens=True)
    tokenizer.chat_template += "<think>"
    tokenizer.save_pretrained(folder)
    with Engine(folder, device="cpu", slots=2) as engine:
        client = host(engine)
        message = ask(client, response_format=following(SCHEMAS[1]), logit_bias={257: 2}).choices[0].message
        assert message.reasoning
        validate(message.content, SCHEMAS[1])
        more = {"extra_body": {"return_token_ids": True}, "logit_bias": {256: 100}}
        reply = ask(client, tools=[tool("f", SCHEMAS[1])], tool_choice="required", **more)
    assert reply.choices[0].token_ids[-2:] == [259, 256]
    assert "<think>\n</think>\n\n<tool_call>" in tokenizer.decode(reply.prompt_token_ids)


UNIQUE = record(items={"type": "array", "items": SMALL, "uniqueItems": True, "maxItems": 1})


@pytest.mark.parametrize("schema", [UNIQUE, {"type": "dict"}])
def test_a_loosely_described_tool_is_served_and_logged(client, say, caplog, schema):
    say('f", "arguments": {"items": [1]}}\n</tool_call>')
    message = ask(client, tools=[tool("f", schema)], tool_choice="required").choices[0].message
    assert message.tool_calls[0].function.arguments == '{"items": [1]}'
    assert "enforced only in part" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"response_format": following(UNIQUE)}, "uniqueItems"),
        ({"response_format": following(UNIQUE | {"x-guidance": {"lenient": True}})}, "uniqueItems"),
        ({"response_format": following({"type": "text"})}, "cannot be enforced"),
        ({"response_format": following({"type": "integer", "minimum": 2, "maximum": 1})}, "cannot be enforced"),
        ({"response_format": {"type": "json_schema"}}, "To give a schema"),
        ({"response_format": {"type": "xml"}}, "response_format.type"),
        ({"response_format": {"type": "json_object"}, "extra_body": {"allowed_token_ids": [1]}}, "cannot go with"),
        ({"tools": [tool("f", UNIQUE, strict=True)]}, "uniqueItems"),
    ],
)
def test_what_cannot_be_enforced_is_refused(client, options, message):
    with pytest.raises(openai.BadRequestError, match=message):
        ask(client, **options)


def test_no_reference_is_fetched(client, server):
    with pytest.raises(openai.BadRequestError, match="cannot be enforced"):
        ask(client, response_format=following({"$ref": f"{server.url}/schema.json"}))
    assert server.sockets == []


@pytest.mark.parametrize(
    "bounds", [{"exclusiveMinimum": 0, "maximum": 0.5}, {"exclusiveMaximum": 0, "minimum": -0.5}, {"minimum": 0}]
)
def test_an_exclusive_bound_is_never_written(client, say, bounds):
    schema = record(p={"type": "number", **bounds})
    say('{"p":0}')
    text = ask(client, response_format=following(schema), logit_bias={92: 20}).choices[0].message.content
    validate(text, schema)
    assert (text == '{"p":0}') == (bounds == {"minimum": 0})


def test_a_constant_may_spell_a_special_token(client):
    assert ask(client, response_format=following({"const": "a<end>b"})).choices[0].message.content == '"a<end>b"'
