"""What transformers itself generates, for the engine to be held against."""

import torch
import transformers

from evalkit_server import Engine

GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}
TEXTS = ["A", "The capital of France is", "Once upon a time, " * 9, "def add(a, b):\n    return", "1, 2, 3, " * 4]


def reference(folder, device="cpu"):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(device)
    model.generation_config.eos_token_id = None
    return model


def their_ids(model, prompt, **options):
    given = torch.tensor([prompt], device=model.device)
    made = model.generate(given, attention_mask=torch.ones_like(given), max_new_tokens=12, do_sample=False, **options)
    return made[0, len(prompt) :].tolist()


def check_greedy(folder, device="cpu", **options):
    """Alone, from the prefix cache, and batched."""
    settings = {"device": device, "dtype": "float32", "slots": 5, "prefill_chunk": 16, "kv_cache_tokens": 256}
    with Engine(folder, **settings | options) as engine:
        alone = [engine.generate(text, **GREEDY)[0] for text in TEXTS]
        cached = [engine.generate(text, **GREEDY)[0] for text in TEXTS[::-1]][::-1]
        engine.reset_prefix_cache()
        together = engine.generate(TEXTS, **GREEDY)
    assert cached == alone
    assert together == alone
    model = reference(folder, device)
    assert [result.token_ids for result in alone] == [their_ids(model, r.prompt_token_ids) for r in alone]
    return cached


def check_preempted(folder, device="cpu", **sampling):
    """Four sequences that each grow to three blocks, in a cache of eight."""
    prompts = [[10 + row, 20, 30, 40] for row in range(4)]
    settings = GREEDY | {"max_tokens": 40} | sampling
    with Engine(folder, device=device, dtype="float32", slots=4, prefill_chunk=16, kv_cache_tokens=128) as engine:
        together = engine.generate(prompts, **settings)
        assert engine.load().preemptions > 0
        engine.reset_prefix_cache()
        alone = [engine.generate(prompt, **settings)[0] for prompt in prompts]
    assert [result.token_ids for result in together] == [result.token_ids for result in alone]
    assert [result.text for result in together] == [result.text for result in alone]
    assert [result.cached_tokens for result in together] == [0] * 4
