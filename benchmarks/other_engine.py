"""A simulated inference engine with hidden settings, written apart from evalkit's own model to test its predictions.

By seed modulo 3 it schedules like vLLM, SGLang or TGI. A word is a token, and every reply runs to max_tokens.
"""

import argparse
import asyncio
import json
import math
import random
import time
import uuid
from collections import Counter, OrderedDict, deque
from functools import partial
from itertools import takewhile
from types import SimpleNamespace

from aiohttp import web

MODEL = "other-engine"
SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]
WORDS = [f" {first}{second}".encode() for first in SYLLABLES for second in SYLLABLES]


def draw_settings(seed):
    rng = random.Random(f"other-engine {seed}")

    def between(low, high):
        return math.exp(rng.uniform(math.log(low), math.log(high)))

    s = SimpleNamespace(scheduler=("vllm", "sglang", "tgi")[seed % 3], noise=0.05)
    lone_step = 1 / between(45, 118)
    s.launch_s = lone_step * rng.uniform(0.05, 0.2)
    s.weights_s, s.matmul_token_s = lone_step - s.launch_s, 1 / between(9500, 39000)
    s.roofline_sharpness, s.tile = rng.uniform(1.5, 4), rng.choice([1, 8, 16, 64])
    s.kv_read_token_s = s.weights_s / between(60_000, 300_000)
    s.attention_pair_s = s.matmul_token_s / between(15_000, 50_000)
    s.sample_s = between(15e-6, 120e-6)
    s.eager_s = rng.uniform(0.0005, 0.003)
    s.step_tokens = rng.choice([512, 1024, 2048, 4096, 8192] if s.scheduler == "vllm" else [2048, 4096, 8192])
    s.max_sequences, s.block = rng.randint(16, 96), rng.choice([16, 32])
    s.kv_tokens = int(between(15_100, 150_000)) // s.block * s.block
    s.max_model_len = rng.choice([n for n in (8192, 16384, 32768) if n < s.kv_tokens])
    s.lists_max_model_len = rng.random() < 0.6
    s.prefix_cache = rng.random() < 0.65
    s.reports_cached_tokens = s.prefix_cache and rng.random() < 0.6
    s.reply_reserve = {"vllm": 0, "sglang": rng.uniform(0.3, 0.7), "tgi": 1}[s.scheduler]
    s.front_end_s = rng.uniform(0.002, 0.006)
    s.tokenize_token_s = between(0.3e-6, 1.5e-6)
    return s


class Sequence:
    def __init__(self, tokens, max_tokens, settings):
        self.prompt = self.length = len(tokens)
        self.final_length = self.prompt + max_tokens
        self.computed = 0  # tokens whose KV exists
        self.shared = self.private = 0  # blocks held: the leading ones through the prefix cache, and the rest
        self.decoding = self.abandoned = False
        self.cached_tokens, self.progress = None, asyncio.Event()
        self.hashes, chain = [], 0
        if settings.prefix_cache:
            for end in range(settings.block, self.prompt + 1, settings.block):
                chain = hash((chain, *tokens[end - settings.block : end]))
                self.hashes.append(chain)


class BlockPool:
    """Paged KV memory. Full prompt blocks are shared by hash, and stay until their room is needed."""

    def __init__(self, settings):
        self.block = settings.block
        self.free = settings.kv_tokens // self.block  # includes the evictable blocks
        self.holders, self.evictable = Counter(), OrderedDict()

    def hold(self, key):
        self.free -= key not in self.holders
        self.holders[key] += 1
        self.evictable.pop(key, None)

    def matches(self, seq):
        reusable = seq.hashes[: (seq.length - 1) // self.block]  # the last token is always computed
        return list(takewhile(lambda key: key in self.holders or key in self.evictable, reusable))

    def admit(self, seq, found, tokens, headroom):
        needed = math.ceil(tokens / self.block) - sum(key in self.holders for key in found)
        if needed + headroom // self.block > self.free:
            return False
        for key in found:
            self.hold(key)
        seq.shared, seq.computed = len(found), len(found) * self.block
        if seq.cached_tokens is None:
            seq.cached_tokens = seq.computed
        return self.grow(seq, tokens)

    def grow(self, seq, tokens):
        needed = max(0, math.ceil(tokens / self.block) - seq.shared - seq.private)
        if needed > self.free:
            return False
        self.free -= needed
        seq.private += needed
        while len(self.evictable) > self.free:
            self.evictable.popitem(last=False)
        return True

    def publish(self, seq):
        for key in seq.hashes[seq.shared : seq.computed // self.block]:
            self.free += 1
            self.hold(key)
            seq.shared, seq.private = seq.shared + 1, seq.private - 1

    def release(self, seq):
        self.free += seq.private
        for key in reversed(seq.hashes[: seq.shared]):  # so that a prompt is evicted from its end
            self.holders[key] -= 1
            if not self.holders[key]:
                del self.holders[key]
                self.evictable[key] = None
                self.free += 1
        seq.shared = seq.private = seq.computed = 0
        seq.decoding = False


class Engine:
    def __init__(self, settings):
        self.s, self.pool = settings, BlockPool(settings)
        self.waiting, self.running = deque(), []
        self.arrival = asyncio.Event()

    def continue_running(self, budget, prefill_only=False):
        """The next (sequence, tokens) of those running, oldest first. The newest give way when memory runs out."""
        batch = []
        for seq in self.running:  # preemption only shortens the list from its end
            count = min(seq.length - seq.computed, budget)
            if not count or (prefill_only and seq.decoding):
                continue
            while not self.pool.grow(seq, seq.computed + count):
                victim = self.running.pop()
                self.pool.release(victim)
                self.waiting.appendleft(victim)
                if victim is seq:
                    return batch
            batch.append((seq, count))
            budget -= count
        return batch

    def admit_waiting(self, batch):
        s = self.s
        budget = s.step_tokens - sum(count for _, count in batch)
        while self.waiting and budget > 0 and len(self.running) < s.max_sequences:
            seq = self.waiting[0]
            found = self.pool.matches(seq)
            start = len(found) * s.block
            count = min(seq.length - start, budget)
            tokens, headroom = start + count, 0
            if s.scheduler == "tgi":
                count, tokens = seq.length - start, seq.final_length
                if count > budget and batch:
                    break
            elif s.scheduler == "sglang":
                to_come = sum(other.final_length - other.length for other in (*self.running, seq))
                tokens, headroom = seq.length, int(to_come * s.reply_reserve)
            if not self.pool.admit(seq, found, tokens, headroom if self.running else 0):
                break
            self.running.append(self.waiting.popleft())
            batch.append((seq, count))
            budget -= count
        return batch

    def schedule(self):
        budget, before = self.s.step_tokens, len(self.running)
        if self.s.scheduler == "vllm":
            batch = self.continue_running(budget)
            return batch if len(self.running) < before else self.admit_waiting(batch)
        return self.admit_waiting(self.continue_running(budget, prefill_only=True)) or self.continue_running(budget)

    def step_seconds(self, batch):
        """A rounded roofline for the dense layers, plus attention, sampling and launch costs."""
        s, p = self.s, self.s.roofline_sharpness
        padded = math.ceil(sum(count for _, count in batch) / s.tile) * s.tile
        dense = (s.weights_s**p + (padded * s.matmul_token_s) ** p) ** (1 / p)
        attention = sum(
            max((seq.computed + count) * s.kv_read_token_s, count * (seq.computed + count / 2) * s.attention_pair_s)
            for seq, count in batch
        )
        launch = s.launch_s + (0 if all(seq.decoding for seq, _ in batch) else s.eager_s)
        return (launch + dense + attention + len(batch) * s.sample_s) * max(0.5, random.gauss(1, s.noise))

    def retire(self):
        for seq in [seq for seq in self.running if seq.abandoned or seq.length == seq.final_length]:
            self.running.remove(seq)
            self.pool.release(seq)

    def advance(self, batch):
        """Ends a step, and yields the sequences that it gave a token."""
        for seq, count in batch:
            seq.computed += count
            if not seq.decoding:
                self.pool.publish(seq)
            if seq.computed == seq.length:
                seq.length += 1
                seq.decoding = True
                yield seq

    async def run(self):
        due = time.monotonic()
        while True:
            self.retire()
            if batch := self.schedule():
                due += self.step_seconds(batch)
                await asyncio.sleep(due - time.monotonic())
            elif not self.waiting:
                self.arrival.clear()
                await self.arrival.wait()
                due = time.monotonic()
            for seq in self.advance(batch):
                seq.progress.set()


def tokenize(messages):
    tokens = []
    for message in messages:
        content = message["content"] or ""
        text = content if isinstance(content, str) else " ".join(part.get("text", "") for part in content)
        tokens += ["<start>", message["role"], *text.split(), "<end>"]
    return [*tokens, "<start>", "assistant"]


def refuse(message):
    return web.json_response({"error": {"message": message, "type": "invalid_request_error"}}, status=400)


async def chat(engine, request):
    s, received = engine.s, time.monotonic()
    try:
        body = await request.json()
        tokens = tokenize(body["messages"])
        max_tokens = body.get("max_completion_tokens", body.get("max_tokens", 256))
    except (ValueError, KeyError, TypeError, AttributeError):
        return refuse("The body must be a JSON object with a list of messages.")
    if not body.get("stream") or not isinstance(max_tokens, int) or max_tokens < 1:
        return refuse("stream must be true, and max_tokens a positive integer.")
    if len(tokens) + max_tokens > s.max_model_len:
        return refuse(f"This model's maximum context length is {s.max_model_len} tokens; the request is longer.")
    seq = Sequence(tokens, max_tokens, s)
    reply = {"id": f"chatcmpl-{uuid.uuid4().hex}", "object": "chat.completion.chunk", "created": int(time.time())}

    def event(delta=None, finish=None, **rest):
        choices = [] if delta is None else [{"index": 0, "delta": delta, "finish_reason": finish}]
        return f"data: {json.dumps({**reply, 'model': MODEL, 'choices': choices, **rest})}\n\n".encode()

    piece, last_piece = event({"content": "%s"}), event({"content": "%s"}, "length")
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
    await asyncio.sleep(received + s.front_end_s + seq.prompt * s.tokenize_token_s - time.monotonic())
    engine.waiting.append(seq)
    engine.arrival.set()
    try:
        await response.prepare(request)
        sent = seq.prompt
        while sent < seq.final_length:
            await seq.progress.wait()
            seq.progress.clear()
            data = event({"role": "assistant", "content": ""}) if sent == seq.prompt else b""
            while sent < seq.length:
                sent += 1
                data += (last_piece if sent == seq.final_length else piece) % random.choice(WORDS)
            await response.write(data)
        usage = {"prompt_tokens": seq.prompt, "completion_tokens": max_tokens, "total_tokens": seq.final_length}
        if s.reports_cached_tokens:
            usage["prompt_tokens_details"] = {"cached_tokens": seq.cached_tokens}
        await response.write_eof(event(usage=usage) + b"data: [DONE]\n\n")
    except ConnectionError:
        pass  # the client left
    finally:
        seq.abandoned = True
        if seq in engine.waiting:
            engine.waiting.remove(seq)
    return response


async def serve(settings, port):
    engine = Engine(settings)
    limit = {"max_model_len": settings.max_model_len} if settings.lists_max_model_len else {}
    card = {"id": MODEL, "object": "model", **limit}

    async def describe(request):
        return web.json_response({"object": "list", "data": [card]} if request.path == "/v1/models" else {})

    app = web.Application(client_max_size=2**26)
    app.add_routes([web.get("/health", describe), web.get("/v1/models", describe)])
    app.router.add_post("/v1/chat/completions", partial(chat, engine))
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port, backlog=1024).start()
    await engine.run()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="draws the hidden settings")
    parser.add_argument("--port", type=int, default=18300)
    parser.add_argument("--reveal", action="store_true", help="print the settings as JSON and exit")
    args = parser.parse_args()
    if args.reveal:
        print(json.dumps(vars(draw_settings(args.seed)), indent=2))
    else:
        asyncio.run(serve(draw_settings(args.seed), args.port))
