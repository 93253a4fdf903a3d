"""What to try against a cause of slowness, by the server's own flags where the server is known."""

from ..analysis.causes import SlowWaits
from ..analysis.run import Run

# By engine: the most sequences, the KV cache's size, and the prompt tokens of a step.
_FLAGS = {
    "vllm": ("--max-num-seqs", "--gpu-memory-utilization", "--max-num-batched-tokens"),
    "sglang": ("--max-running-requests", "--mem-fraction-static", "--chunked-prefill-size"),
    "llama.cpp": ("--parallel", "--ctx-size", "--batch-size"),
    "ollama": ("OLLAMA_NUM_PARALLEL", "OLLAMA_CONTEXT_LENGTH", "num_batch option"),
    "evalkit": ("--slots", "--kv-cache-tokens", "--prefill-chunk"),
}
_LONG_PROMPT = 2  # times the median
_FAR_BEYOND = 3  # times ITL's p99, for its longest gap
_SEVERAL = 2  # tokens in a chunk


def advice(run: Run, wait: str, waits: SlowWaits) -> str:
    """Return what to try against the first cause of a run's slow TTFTs or gaps."""
    assert run.explanation
    engine = run.versions.get("engine", "")
    sequences, cache, chunk = _FLAGS.get(engine, (None, None, None))
    more_sequences = f"a higher {sequences} on the server" if sequences else "room for more sequences"
    fewer_sequences = f"a lower {sequences} on the server" if sequences else "fewer sequences at once"
    more_cache = f"a higher {cache}" if cache else "a larger KV cache"
    larger_chunks = f"a higher {chunk}" if chunk else "larger prefill chunks"
    smaller_chunks = f"a lower {chunk}" if chunk else "smaller prefill chunks"
    limit, usual_prompt = run.explanation.limit, run.prompt_tokens.p50 if run.prompt_tokens else 0
    missed = {outcome.slo.metric for outcome in (run.slo.by_slo if run.slo else ()) if outcome.name in waits.slos}
    is_by_choices = "choices" in run.explanation.unseen
    is_cached = run.prefix_cache and (run.prefix_cache.cached or 0) > 0.5
    or_a_cache = "" if is_cached else ", or a prefix cache if the prompts begin alike"
    match waits.cause:
        case "queue" if not limit:
            return f"Try another replica; or {more_sequences} or {more_cache}, whichever the server's log shows full."
        case "queue" if limit and limit.kind == "sequences":
            is_ambiguous = "kind_of_limit" in run.explanation.unseen
            otherwise = f" If the server's limit is above {limit.value:,}, try {more_cache}." * is_ambiguous
            return f"Try {more_sequences}, or another replica.{otherwise}"
        case "queue" | "preemption":
            return f"Try {more_cache}, or another replica."
        case "prefill" | "other_prefill" if waits.by_small_chunks:
            return f"Try {larger_chunks}, since most of that time went to the steps themselves."
        case "prefill":
            return f"Try shorter prompts, or faster hardware{or_a_cache}."
        case "other_prefill" if wait == "itl" and missed <= {"itl", "max_itl"}:
            # A prompt in many steps makes many gaps long, which shows in p99 if its few steps were beyond that.
            costs = "TTFT and ITL p99" if run.itl and run.itl.max > _FAR_BEYOND * run.itl.p99 else "TTFT"
            return f"Try {smaller_chunks}. That shortens the longest gaps, but may raise {costs}."
        case "other_prefill" if (waits.prompt_tokens or 0) > _LONG_PROMPT * usual_prompt:
            return f"Try a replica of their own for the long prompts{or_a_cache}."
        case "other_prefill":  # smaller chunks would only spread the same work over more steps
            return f"Try another replica{or_a_cache}."
        case "batch" if missed & {"itl", "max_itl"} and (run.tokens_per_chunk or 1) >= _SEVERAL:
            return f"Each chunk holds {run.tokens_per_chunk:.0f} tokens, so have the server stream more often."
        case "batch" if waits.slos and (waits.streaming or 0) > 1:
            trade = "" if limit else f", or {fewer_sequences}, which trades TTFT for quicker steps"
            return f"Try another replica{trade}."
        case "batch" if waits.slos:
            return "Try a smaller or a quantized model, speculative decoding, or faster hardware."
        case "stall":
            return "Look in the server's log for compiling, garbage collection, swapping or a throttled container."
        case "client":
            return "Give evalkit an idle machine, more --workers, or a higher --parallel if that limits a rate."
        case "unexplained" if run.explanation.source == "inference" and run.kind != "imported" and not is_by_choices:
            per_request = ", or start it with --enable-per-request-metrics" * (engine == "vllm")
            return f"Run it again beside the server, with --server-metrics{per_request}."
    return ""
