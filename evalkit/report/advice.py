"""What to try against a cause of slowness, by the server's own flags where the server is known."""

from ..analysis.run import Run, SlowWaits

# By engine: the most sequences, the KV cache's size, and the prompt tokens of a step.
_FLAGS = {
    "vllm": ("--max-num-seqs", "--gpu-memory-utilization", "--max-num-batched-tokens"),
    "sglang": ("--max-running-requests", "--mem-fraction-static", "--chunked-prefill-size"),
    "llama.cpp": ("--parallel", "--ctx-size", "--batch-size"),
    "ollama": ("OLLAMA_NUM_PARALLEL", "OLLAMA_CONTEXT_LENGTH", "num_batch option"),
    "evalkit": ("--slots", "--kv-cache-tokens", "--prefill-chunk"),
}
_IN_WORDS = ("room for more sequences", "a larger KV cache", "smaller prefill chunks", "fewer sequences at once")
_LONG_PROMPT = 2  # times the median
_FAR_BEYOND = 3


def _changes(engine: str) -> tuple[str, ...]:
    """Return how to get more sequences, a larger KV cache, smaller prefill chunks, and fewer sequences."""
    if engine not in _FLAGS:
        return _IN_WORDS
    sequences, cache, chunk = _FLAGS[engine]
    return f"a higher {sequences}", f"a higher {cache}", f"a lower {chunk}", f"a lower {sequences}"


def advice(run: Run, wait: str, waits: SlowWaits) -> str:
    """Return what to try against the first cause of a run's slow TTFTs or gaps."""
    assert run.explanation
    more_sequences, more_cache, smaller_chunks, fewer_sequences = _changes(run.versions.get("engine", ""))
    limit, usual_prompt = run.explanation.limit, run.prompt_tokens.p50 if run.prompt_tokens else 0
    missed = {outcome.slo.metric for outcome in (run.slo.by_slo if run.slo else ()) if outcome.name in waits.slos}
    match waits.cause:
        case "queue" if not limit:
            return f"Try another replica; or {more_sequences} or {more_cache}, whichever the server's log shows full."
        case "queue" if limit and limit.kind == "sequences":
            otherwise = f" If the server's limit is above {limit.value:,}, try {more_cache}." * limit.is_ambiguous
            return f"Try {more_sequences}, or another replica.{otherwise}"
        case "queue" | "preemption":
            return f"Try {more_cache}, or another replica."
        case "prefill":
            return "Try shorter prompts, a cache for the prefixes that they share, or faster hardware."
        case "other_prefill" if wait == "itl" and missed <= {"itl", "max_itl"}:
            # A prompt in many steps makes many gaps long, which shows in p99 if its few steps were beyond that.
            is_rare = run.itl and run.itl.max > _FAR_BEYOND * run.itl.p99
            return f"Try {smaller_chunks}{', which shortens the longest gaps but may raise p99' if is_rare else ''}."
        case "other_prefill" if (waits.prompt_tokens or 0) > _LONG_PROMPT * usual_prompt:
            return "Try a replica of their own for the long prompts, or a cache for the prefixes that they share."
        case "other_prefill":  # smaller chunks would only spread the same work over more steps
            return "Try another replica, or a cache for the prefixes that the prompts share."
        case "batch" if waits.slos and (waits.streaming or 0) > 1:
            return f"Try another replica, or {fewer_sequences}, which trades TTFT for quicker steps."
        case "batch" if waits.slos:
            return "Try a smaller or a quantized model, speculative decoding, or faster hardware."
        case "stall":
            return "Look in the server's log for compiling, garbage collection, swapping or a throttled container."
        case "client":
            return "Give evalkit an idle machine, more --workers, or a higher --parallel if that limits a rate."
        case "unexplained" if run.explanation.source == "inference" and run.kind != "imported":
            own_times = ", or start it with --enable-per-request-metrics" * (run.versions.get("engine") == "vllm")
            return f"Run it again beside the server, with --server-metrics{own_times}."
    return ""
