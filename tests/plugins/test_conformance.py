"""Every built-in API, through the check that outside authors run."""

import json

import pytest

import evalkit
from evalkit.plugin import registry
from tests.support.processes import ROOT
from tests.support.scripted import DONE, ROLE, STOP, event, text, usage

RECORDED = ROOT / "tests/support/llama_cpp"
ERROR = event({"error": {"message": "out of memory"}})
WHOLE_ERROR = json.dumps({"error": {"message": "out of memory"}}).encode()


def sglang(words, ids, total, finish=None):
    about = {"id": "r", "prompt_tokens": 4, "completion_tokens": total, "finish_reason": finish and {"type": finish}}
    return event({"text": words, "output_ids": ids, "meta_info": about})


def transcript():
    deltas = b"".join(event({"type": "transcript.text.delta", "delta": piece}) for piece in ("a", "b"))
    return deltas + event(
        {"type": "transcript.text.done", "text": "ab", "usage": {"input_tokens": 9, "output_tokens": 2}}
    )


VECTORS = json.dumps({"data": [{"embedding": [0.5, 1]}], "usage": {"prompt_tokens": 7}}).encode()
RANKS = json.dumps({"results": [{"index": i, "relevance_score": 0} for i in range(10)], "usage": {"total_tokens": 9}})
CASES = {
    "openai": (ROLE + text("a") + text("b") + STOP + usage(2) + DONE, ERROR, "ab", 5, 2),
    "anthropic": (
        (RECORDED / "messages_stream.txt").read_bytes(),
        b"event: error\n" + event({"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}),
        *("The capital of", 37, 3),
    ),
    "openai_responses": (
        (RECORDED / "responses_stream.txt").read_bytes(),
        event({"type": "response.failed", "response": {"status": "failed", "error": {"message": "no"}}}),
        *("The capital of", 37, 3),
    ),
    "sglang": (sglang("a", [1], 1) + sglang("ab", [1, 2], 2, "length") + DONE, ERROR + DONE, "ab", 4, 2),
    "openai_transcription": (transcript(), ERROR, "ab", 9, 2),
    "openai_translation": (b'{"text": "ab"}', WHOLE_ERROR, "ab", None, None),
    "openai_embedding": (VECTORS, WHOLE_ERROR, None, 7, None),
    "openai_rerank": (RANKS.encode(), WHOLE_ERROR, None, 9, None),
}
FIELDS = ("reply", "error", "output", "prompt_tokens", "completion_tokens")


def test_no_api_is_left_out():
    names = registry.names("api", built_in_only=True)
    assert {name for name in names if not registry.find("api", name).starts_server} == set(CASES)


@pytest.mark.parametrize("api", CASES)
def test_it_conforms(api):
    evalkit.check_api(api, **dict(zip(FIELDS, CASES[api], strict=True)))


CARELESS = """
import json
from evalkit.plugin import *

class Careless(Parser):
    def event(self, data, name):
        self.reply.text(json.loads(data).get("piece", ""))
        self.reply.finish("stop")

@register("careless")
class Mine(Api):
    def request(self, turn, target):
        return Request(f"/go?key={target.key}", b"{}")
    def parser(self, reply):
        return Careless(reply)
"""


def test_a_careless_plugin_is_caught(tmp_path):
    (tmp_path / "careless.py").write_text(CARELESS)
    reply = event({"piece": "a"}) + event({"piece": "b"})
    with pytest.raises(AssertionError) as caught:
        evalkit.check_api("careless", reply=reply, error=ERROR, output="ab", completion_tokens=3, plugin="careless.py")
    for fault in (
        "key is sent in the path",
        "inside a 200 ends as ok",
        "opening ends as ok",
        "2 completion tokens, not 3",
    ):
        assert fault in str(caught.value)
