"""A batch of events read the quick way gives just what the events give one by one."""

import asyncio
import json
from random import Random

import pytest

from evalkit.load.exchange import Exchange
from evalkit.load.messages import Network
from evalkit.load.record import Record
from evalkit.plugin import Parser, Target, Turn
from evalkit_plugins.apis.anthropic import Anthropic
from evalkit_plugins.apis.openai import OpenAI
from evalkit_plugins.apis.responses import Responses
from evalkit_plugins.apis.sglang import SGLang

WORDS = [" a", "词", "😀", '","', '"},"x":{"', "\\", "\n", "<think>", "</think>", "mark", '"content":"x"']
ODD = [
    {"content": ""},
    {"content": None},
    {"content": [{"text": "p"}]},
    {"refusal": "no"},
    {"content": "c", "reasoning": "r"},
]


def chat(random, words, thinking):
    field, with_usage, with_ids = (
        random.choice(["reasoning", "reasoning_content"]),
        random.random() < 0.3,
        random.random() < 0.3,
    )
    unitemized = random.choice([0, 0, 0, 3])
    for index, word in enumerate(words):
        delta = {field if index < thinking else "content": word}
        choice = {
            "index": int(random.random() < 0.003),
            "delta": random.choice(ODD) if random.random() < 0.02 else delta,
        }
        if with_ids:
            choice["token_ids"] = [index] * random.choice([1, 1, 1, 1, 2, 0])
        usage = {"prompt_tokens": 5, "completion_tokens": index + 1, "total_tokens": index + 6 + unitemized}
        yield "", {"id": "x", "created": index // 25, "choices": [choice], "usage": usage if with_usage else None}
    yield "", {"choices": [{"delta": {}, "finish_reason": "stop"}]}


def messages(random, words, thinking):
    for index, word in enumerate(words):
        delta = {"thinking" if index < thinking else "text": word if random.random() > 0.02 else ""}
        yield "content_block_delta", {"type": "content_block_delta", "index": int(index >= thinking), "delta": delta}
    yield "message_stop", {"type": "message_stop"}


def responses(random, words, thinking):
    for index, word in enumerate(words):
        kind = f"response.{'reasoning' if index < thinking else 'output'}_text.delta"
        yield kind, {"type": kind, "delta": word}
    yield "response.completed", {"type": "response.completed", "response": {"output": [{"content": [{"text": "all"}]}]}}


def generate(random, words, _):
    cumulative = random.random() < 0.5
    for count in range(1, len(words) + 1):
        first = 0 if cumulative else count - 1
        about = {
            "prompt_tokens": 5,
            "completion_tokens": count,
            "finish_reason": "stop" if count == len(words) else None,
        }
        yield "", {"text": "".join(words[first:count]), "output_ids": list(range(first, count)), "meta_info": about}


def read(api, pieces, together):
    """The record of a reply whose pieces come so many together."""

    async def play():
        record = Record(0, False, 0.0, 0.0)
        exchange = Exchange(api, Network((), "direct"), api.request(Turn("hi", 9), Target("", "m")), record, 0, id)
        exchange.written(0.0, False)
        exchange.head(200, {}, 0.0)
        times = [float(index) for index in range(1, len(pieces) + 1)]
        for start in range(0, len(pieces), together):
            exchange.body(pieces[start : start + together], times[start : start + together], 0.0)
        exchange.closed(times[-1], None)
        return record

    return asyncio.run(play())


@pytest.mark.parametrize(
    ("kind", "stream"), [(OpenAI, chat), (Anthropic, messages), (Responses, responses), (SGLang, generate)]
)
def test_batches_equal_single_events(kind, stream, monkeypatch):
    parser, slow, total = type(kind().parser(None)), [], 0
    event = parser.event
    for seed in range(150):
        random = Random(seed)
        end, style = (
            random.choice(["\n", "\r\n"]),
            {"ensure_ascii": seed % 2, "separators": random.choice([None, (",", ":")])},
        )
        events = stream(random, random.choices(WORDS, k=60), random.choice([0, 20, 60]))
        if seed % 5 == 0:  # an error, in each of the ways that servers mark one, beside what looks like output
            events = list(events)
            events[30][1].update(
                [random.choice([("error", "no"), ("object", "error"), ("type", "error"), ("detail", "no")])]
            )
        pieces = [
            ((f"event: {name}{end}" if name else "") + f"data: {json.dumps(data, **style)}{end}{end}").encode()
            for name, data in events
        ]
        with monkeypatch.context() as patch:
            patch.setattr(parser, "deltas", Parser.deltas)
            expected = read(kind(), pieces, 1)
        with monkeypatch.context() as patch:
            patch.setattr(parser, "event", lambda *given: slow.append(1) or event(*given))
            assert read(kind(), pieces, random.choice([20, 99])) == expected, seed
        total += len(pieces)
    assert len(slow) < total / 4, "most events must take the quick way"
