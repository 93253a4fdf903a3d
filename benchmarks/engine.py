"""The bundled engine on a CPU against transformers' own ways to generate, and its prefix cache, in one run.

python -m benchmarks.engine [--model NAME_OR_FOLDER]
"""

import argparse
import random
import statistics
import time

import torch
import transformers

from evalkit_server import Engine

from .verdicts import Verdicts

TOKENS = 32
PREFIX = 1024
BLOCK = 16


def rate(generate, prompts):
    began = time.perf_counter()
    made = generate(prompts)
    assert made == TOKENS * len(prompts), made
    return made / (time.perf_counter() - began)


def prefix_cache(engine, draw, rounds, verdicts):
    def first_token(prefix):
        began = time.perf_counter()
        (result,) = engine.generate(prefix + draw(TOKENS), max_tokens=1, temperature=0)
        return time.perf_counter() - began, result.cached_tokens

    misses, hits = [], []
    for _ in range(rounds):
        prefix = draw(PREFIX)
        misses.append(first_token(prefix))
        hits.append(first_token(prefix))
    miss, hit = (statistics.median(seconds for seconds, _ in pairs) for pairs in (misses, hits))
    print(f"TTFT after a prefix of {PREFIX} tokens: {1e3 * miss:.0f} ms on a miss, {1e3 * hit:.0f} ms on a hit")
    verdicts.at_most("TTFT on a hit against a miss", hit / miss, 0.2)
    verdicts.at_most(
        "tokens of the prefix that a hit computed again", max(PREFIX - cached for _, cached in hits), BLOCK
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    torch.set_num_threads(1)
    model = transformers.AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.float32)
    config = transformers.GenerationConfig(max_new_tokens=TOKENS, do_sample=False, eos_token_id=-1, pad_token_id=0)
    model.generation_config.eos_token_id = None
    engine = Engine(given.model, device="cpu", max_model_len=2048, slots=32, kv_cache_tokens=8192)

    def ours(prompts):
        results = engine.generate(prompts, max_tokens=TOKENS, temperature=0, ignore_eos=True)
        return sum(len(result.token_ids) for result in results)

    def their_batching(prompts):
        name = "page_size" if hasattr(transformers.ContinuousBatchingConfig, "page_size") else "block_size"  # if older
        sizes = transformers.ContinuousBatchingConfig(**{name: 64}, num_blocks=64, max_batch_tokens=256)
        results = model.generate_batch(prompts, config, sizes, warmup=False)
        return sum(len(result.generated_tokens) for result in results.values())

    def one_at_a_time(prompts):
        rows = [torch.tensor([prompt]) for prompt in prompts]
        return sum(model.generate(row, max_new_tokens=TOKENS, do_sample=False).shape[1] - TOKENS for row in rows)

    def static_batch(prompts):
        rows = torch.tensor(prompts)
        made = model.generate(rows, attention_mask=torch.ones_like(rows), max_new_tokens=TOKENS, do_sample=False)
        return made[:, TOKENS:].numel()

    def draw(count):
        return [chance.randrange(100, 10_000) for _ in range(count)]

    chance = random.Random(0)
    ways = [(ours, 8), (their_batching, 8), (ours, 32), (their_batching, 32), (static_batch, 32), (one_at_a_time, 4)]
    rates = {way: [] for way in ways}
    for generate in (ours, their_batching, static_batch, one_at_a_time):
        rate(generate, [[5] * TOKENS])
    for _ in range(given.rounds):
        for generate, count in ways:
            prompts = [draw(TOKENS) for _ in range(count)]
            rates[generate, count].append(rate(generate, prompts))
    median = {way: statistics.median(values) for way, values in rates.items()}
    for (generate, count), value in median.items():
        print(f"{generate.__name__} at {count} requests: {value:.1f} tokens/s")
    verdicts = Verdicts()
    verdicts.at_least("against transformers' batching at 8", median[ours, 8] / median[their_batching, 8], 1.0)
    verdicts.at_least("against transformers' batching at 32", median[ours, 32] / median[their_batching, 32], 1.3)
    verdicts.at_least("against one at a time at 32", median[ours, 32] / median[one_at_a_time, 4], 5)
    print(f"     against one static batch at 32, the ceiling: {median[ours, 32] / median[static_batch, 32]:.3g}")
    prefix_cache(engine, draw, given.rounds, verdicts)
    verdicts.exit()


if __name__ == "__main__":
    main()
