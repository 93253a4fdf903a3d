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
_IN_WORDS = ("limit on sequences", "size for the KV cache", "limit on the prompt tokens of a step")
_LONG_PROMPT = 2  # times the median


def advice(run: Run, wait: str, waits: SlowWaits) -> str:
    """Return what to try against the first cause of a run's slow TTFTs or gaps."""
    assert run.explanation
    sequences, cache, chunk = _FLAGS.get(run.versions.get("engine", ""), _IN_WORDS)
    limit, usual_prompt = run.explanation.limit, run.prompt_tokens.p50 if run.prompt_tokens else 0
    missed = {outcome.slo.metric for outcome in (run.slo.by_slo if run.slo else ()) if outcome.name in waits.slos}
    more_cache = f"Try a higher {cache}, a quantized KV cache, or another replica."
    match waits.cause:
        case "queue" if limit and limit.kind == "kv_cache":
            return more_cache
        case "queue" if limit:
            otherwise = f" If that is above {limit.value:,} already, try a higher {cache}." * limit.is_ambiguous
            return f"Try a higher {sequences}, or another replica.{otherwise}"
        case "queue":
            return f"Try another replica, or see whether the server's {sequences} or {cache} is reached."
        case "preemption":
            return more_cache
        case "prefill":
            return "Try shorter prompts, a cache for the prefixes that they share, or faster hardware."
        case "other_prefill" if wait == "itl" and missed <= {"itl", "max_itl"}:
            return f"Try a lower {chunk}."
        case "other_prefill" if (waits.prompt_tokens or 0) > _LONG_PROMPT * usual_prompt:
            return "Try a replica of their own for the long prompts, or a cache for the prefixes that they share."
        case "other_prefill":  # smaller chunks would only spread the same work over more steps
            return "Try another replica, or a cache for the prefixes that the prompts share."
        case "batch" if waits.slos and (waits.streaming or 0) > 1:
            return f"Try another replica, or a lower {sequences}, which trades TTFT for quicker steps."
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
