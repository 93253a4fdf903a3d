"""Every reply that was recorded from a real server. The right values were read from the recordings themselves."""

import json
from pathlib import Path

import pytest

import evalkit
from evalkit import EvalkitError
from evalkit.target.scraper import read_page
from evalkit_plugins.apis.json_api import SERVER_METRICS
from evalkit_plugins.apis.openai import OpenAI
from tests.load.test_replies import stamped
from tests.support.processes import ROOT, stored
from tests.support.replies import Case
from tests.support.scripted import Reply
from tests.support.sources import write_rows

FOLDER = ROOT / "tests/support/recorded"
THREE, FOUR = "The capital of", "The capital of France"
PAST_THE_END = "The capital of France is Paris.\nsystem\n"
# The output, and the tokens in and out.
REPLIES = {
    "litellm/chat-logprobs.json": ("The", 37, 1),
    "litellm/chat-stream.sse": (THREE, 37, 3),
    "litellm/completions-stream.sse": (" Paris.", 5, 2),
    "litellm/messages-stream.sse": ("The capital of France is Paris.", 37, 8),
    "llama.cpp/chat-logprobs.json": ("The", 37, 1),
    "llama.cpp/chat-stream.sse": (THREE, 37, 3),
    "llama.cpp/completions-stream.sse": (" Paris.", 5, 2),
    "llama.cpp/messages-stream.sse": (THREE, 37, 3),
    "ollama/chat-logprobs-stream.sse": ("The capital", 16, 2),
    "ollama/chat-logprobs.json": ("The capital", 16, 2),
    "ollama/chat-overlong-truncated.sse": ("", 256, 1),
    "ollama/chat-stream.sse": (FOUR, 16, 4),
    "ollama/chat.json": (FOUR, 16, 4),
    "ollama/completions-logprobs-echo.json": ("Paris", 14, 1),
    "ollama/completions-stream.sse": ("Paris, the", 14, 3),
    "ollama/messages-stream.sse": (FOUR, 16, 4),
    "ollama/responses-stream.sse": ("Here's a Python", 13, 4),
    "vllm/chat-logprobs-masked.json": ("B", 37, 1),
    "vllm/chat-logprobs-stream.sse": ("The capital", 37, 2),
    "vllm/chat-logprobs.json": ("The", 37, 1),
    "vllm/chat-metrics.json": (THREE, 37, 3),
    "vllm/chat-prompt-logprobs.json": ("The", 37, 1),
    "vllm/chat-stream-continuous-usage.sse": (THREE, 37, 3),
    "vllm/chat-stream-ignore-eos-empty-deltas.sse": (PAST_THE_END, 42, 14),
    "vllm/chat-stream-ignore-eos-token-ids.sse": (PAST_THE_END, 42, 14),
    "vllm/chat-stream-metrics.sse": (THREE, 37, 3),
    "vllm/chat-stream-n2.sse": (THREE, 37, 6),
    "vllm/chat-stream-token-ids.sse": (THREE, 37, 3),
    "vllm/chat-stream-tool-call-complete.sse": ("", 34, 40),
    "vllm/chat-stream-tool-call.sse": ("", 37, 20),
    "vllm/chat-stream.sse": (THREE, 37, 3),
    "vllm/chat.json": (THREE, 37, 3),
    "vllm/completions-echo-stream.sse": ("The capital of France is Paris.", 5, 2),
    "vllm/completions-logprobs-echo-max0.json": ("The capital of France is", 5, 1),
    "vllm/completions-logprobs-echo.json": ("The capital of France is Paris", 5, 1),
    "vllm/completions-prompt-logprobs.json": (" Paris", 5, 1),
    "vllm/completions-stream-token-ids.sse": (" Paris.", 5, 2),
    "vllm/embeddings.json": (None, 3, None),
    "vllm/messages-stream.sse": (THREE, 37, 3),
    "vllm/rerank.json": (None, 14, None),
    "vllm/responses-metrics.json": (THREE, 37, 3),
    "vllm/responses-stream-metrics.sse": (THREE, 37, 3),
    "vllm/responses-stream.sse": ("I'm counting", 34, 3),
    "vllm/transcription-stream-usage.sse": (" (bell ringing)", 104, 5),
    "vllm/transcription-stream.sse": (" (bell ringing)", None, 4),
    "vllm/transcription.json": (" (bell ringing)", None, None),
}
# The status, and a part of the message and of the cure.
ERRORS = {
    "litellm/error-no-key.json": (500, "Internal Server Error", "without a key. Give --api-key or OPENAI_API_KEY"),
    "litellm/error-overlong.json": (400, "ContextWindowExceededError", "longer context"),
    "litellm/error-unknown-model.json": (400, "Invalid model name", "Give --model one of: other"),
    "llama.cpp/error-overlong.json": (400, "2231 tokens", "longer context"),
    "nginx/error-400-http-to-https-port.html": (400, "HTTPS port", "https://"),
    "nginx/error-504.html": (504, "Gateway Time-out", "proxy_read_timeout"),
    "ollama/error-completions-logprobs-true.json": (400, "logprobs", "--dry-run"),
    "ollama/error-token-ids-prompt.json": (400, "cannot unmarshal", "Leave out --tokenize-prompt"),
    "ollama/error-tools.json": (400, "does not support tools", "a model that takes tools"),
    "ollama/error-unknown-model.json": (404, "not found", "Give --model one of: other"),
    "ollama/tokenize-404.txt": (404, "page not found", "Check the path"),
    "vllm/error-allowed-token-ids.json": (200, "out-of-vocab", "--allowed-token-ids"),
    "vllm/error-embeddings-overlong.json": (400, "tokens", "longer context"),
    "vllm/error-messages-overlong.json": (400, "512 tokens", "longer context"),
    "vllm/error-overlong.json": (400, "512 tokens", "longer context"),
    "vllm/error-prompt-logprobs-stream.json": (400, "prompt_logprobs", "--dry-run"),
    "vllm/error-responses-overlong.json": (400, "512", "longer context"),
    "vllm/error-top-logprobs-21.json": (400, "21", "--dry-run"),
    "vllm/error-unknown-model.json": (404, "does not exist", "Give --model one of: other"),
}
LISTINGS = {
    "litellm/models.json": ("smol", None),
    "llama.cpp/models.json": ("smol", None),
    "ollama/models.json": ("smol:latest", None),
    "vllm/models.json": ("HuggingFaceTB/SmolLM2-135M-Instruct", 512),
}
PAGES = {
    "litellm/metrics.txt": {},
    "ollama/metrics-404.txt": {},
    "llama.cpp/metrics.txt": {"requests_running": 0, "requests_waiting": 0, "tokens_in": 284, "tokens_out": 607},
    "vllm/metrics-after-load.txt": {
        "prefix_queries": 7191,
        "prefix_hits": 1152,
        "preemptions": 0,
        "tokens_in": 7248,
        "tokens_out": 1163,
        "queue_seconds": 0.11537710100128606,
        "queue_requests": 121,
        "prefill_seconds": 173.3383765809981,
        "prefill_requests": 121,
    },
}
OTHER_ROUTES = ["ollama/version.json", "vllm/tokenize.json", "vllm/version.json"]
TIMED = ["nginx/arrival-times.json", "nginx/chat-stream-buffered-tls.sse"]
OPTIONS = {
    "messages": {"api": "anthropic"},
    "responses": {"api": "openai_responses"},
    "transcription": {"api": "openai_transcription"},
    "embeddings": {"api": "openai_embedding", "input_tokens": 1},
    "rerank": {"api": "openai_rerank", "input_tokens": 1, "num_documents": 2},
}


def played(name, status=200):
    return Reply([(FOLDER / name).read_bytes()], status)


def events(name):
    return [event + b"\n\n" for event in (FOLDER / name).read_bytes().strip().split(b"\n\n")]


def test_none_is_left_out():
    found = {path.relative_to(FOLDER).as_posix() for path in FOLDER.glob("*/*")}
    assert found == {*REPLIES, *ERRORS, *LISTINGS, *PAGES, *OTHER_ROUTES, *TIMED}


@pytest.mark.parametrize("name", REPLIES)
def test_a_reply(name, perf, serve):
    options = OPTIONS.get(Path(name).stem.partition("-")[0], {"prompt": "Hi"})
    perf(serve(played(name)), number=1, **options)
    (row,) = stored()
    assert row["status"] == "ok"
    assert (row["output"], row["prompt_tokens"], row["completion_tokens"]) == REPLIES[name]
    assert not (row["usage_mismatch"])
    assert not (row["cumulative"])
    assert not (row["summarized"])


@pytest.mark.parametrize("name", ERRORS)
def test_an_error_gets_its_own_cure(name, serve):
    status, said, cure = ERRORS[name]
    server = serve(played(name, status), models=["other"] if "model" in name else ["m:latest"])
    with pytest.raises(EvalkitError) as caught:
        evalkit.perf(url=server.url, model="m")
    message, advice = str(caught.value).splitlines()
    assert said in message
    assert cure in advice


@pytest.mark.parametrize("name", LISTINGS)
def test_a_list_of_models(name):
    (model, context), body = LISTINGS[name], (FOLDER / name).read_bytes()
    assert OpenAI().model_names(body)[0] == model
    assert OpenAI().context_length(body, model) == context


@pytest.mark.parametrize("name", PAGES)
def test_a_metrics_page(name):
    found = {
        SERVER_METRICS[key].name: value
        for (key, _), value in read_page((FOLDER / name).read_text(), SERVER_METRICS).items()
    }
    assert found.items() >= PAGES[name].items()
    assert bool(found) == bool(PAGES[name])


@pytest.mark.parametrize("name", OTHER_ROUTES)
def test_another_routes_reply_is_no_completion(name, perf, serve):
    perf(serve(played(name)), number=1)
    assert stored()[0]["error_kind"] == "protocol"


@pytest.mark.parametrize("path", json.loads((FOLDER / TIMED[0]).read_text()), ids=lambda path: path["path"])
def test_the_recorded_arrivals(path):
    times, sent = path["events_at"], events(TIMED[1])
    steps = [
        step
        for at, before, event in zip(times, [0, *times], sent[-len(times) :], strict=False)
        for step in (at - before, event)
    ]
    row = stamped(Case(Reply(steps), {}))
    assert row["buffered"] == (path["path"] in ("nginx TLS > llama.cpp", "nginx plain > Ollama"))
    assert row["tpot"] is None if row["buffered"] else 0.03 < row["tpot"] < 0.042


def test_tokens_that_a_tool_parser_held_back_are_not_timed(smol):
    from evalkit.workload import tokenizer

    encode = tokenizer.load(str(smol)).encode
    sent, steps = events("vllm/chat-stream-tool-call-complete.sse"), []
    for event in sent[:-2]:  # each comes when its own tokens are made, at 206 ms a token
        calls = json.loads(event[6:])["choices"][0]["delta"].get("tool_calls", [{"function": {}}])
        steps += [0.206 * len(encode(calls[0]["function"].get("arguments", ""))), event]
    for count in (lambda text: len(encode(text)), lambda _: None):
        assert stamped(Case(Reply([*steps, *sent[-2:]]), {}, count=count))["tpot"] == pytest.approx(0.206, rel=0.12)


def test_special_tokens_are_timed_when_their_ids_come():
    steps = [step for event in events("vllm/chat-stream-ignore-eos-token-ids.sse") for step in (0.298, event)]
    assert stamped(Case(Reply(steps), {}))["gaps"] == pytest.approx([0.298] * 13)


def test_what_the_recordings_warn_of(perf, serve):
    assert perf(serve(played("vllm/chat-stream-tool-call.sse")), number=1, prompt="Hi")[0].warns("hidden_output")
    cut = perf(serve(played("ollama/chat-overlong-truncated.sse")), number=1, prompt="word " * 400)[0]
    assert cut.warns("prompt_truncated")


def test_ollamas_responses_are_cut_off_at_the_cap_although_completed(serve):
    url, rows = serve(played("ollama/responses-stream.sse")).url, write_rows([{"question": "Q", "answer": "A"}])
    (made,) = evalkit.evaluate(url=url, api="openai_responses", task="qa", dataset_path=rows, max_tokens=4)
    assert made.accuracy.cut_off == 1
