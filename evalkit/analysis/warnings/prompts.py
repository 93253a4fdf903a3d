"""Signs that the server did not read the prompts as they were sent, or had seen them before."""

import numpy as np

from ...redact import MASK
from ..rows import Mask, Rows
from .evidence import Evidence

_SHORT_PROMPT, _SHORT_PROMPT_TOKENS = 64, 16  # a cache does not speed up a greeting
_USUAL_TEMPLATE = 32  # tokens
_SLACK = 24  # tokens; no context is so small that a shortfall of this much is a cut
_WHOLE, _WHOLE_BY_A_DOUBTFUL_TOKENIZER = 0.95, 0.8  # of the fewest tokens that a prompt can have; less is a cut
_CONTEXT_STEP, _LEAST_CONTEXT = 128, 256  # contexts are multiples of the first, and usual ones of the second
_OTHER_LENGTH = 0.005  # of the length that was asked; a count that is further off is another length
_EXCESS_HITS = 0.1  # of the prompt tokens; fewer hits than this flatter nothing much


def _template(e: Evidence) -> int:
    return _USUAL_TEMPLATE if e.run.template_tokens is None else int(e.run.template_tokens)


def truncated(e: Evidence) -> Mask:
    """Return which successful requests had their prompt cut."""
    got, least = e.ok["prompt_tokens"], e.ok["least_prompt_tokens"]
    # Counted in words, the floor is sure. A tokenizer may not be the server's, unless some counts show that it is.
    telling = (least >= 50) & ~(e.ok["turn"] > 0)
    agrees = (telling & (got - _template(e) >= 0.97 * least)).sum() > telling.sum() / 10
    # A later turn's floor builds on the server's own count, which has the template in it.
    template = np.where(e.ok["turn"] > 0, 0, min(e.run.template_tokens or 0, _USUAL_TEMPLATE))
    whole = _WHOLE_BY_A_DOUBTFUL_TOKENIZER if e.run.tokenizer and not agrees else _WHOLE
    cut: Mask = got - template < whole * least - _SLACK
    return cut | _at_a_ceiling(got, least, e.ok["asked_prompt_tokens"]) | _fills_a_context(e, template)


def _fills_a_context(e: Evidence, template: np.ndarray) -> Mask:
    """Find the longest prompts, if they were counted at just a usual context's size, against their text."""
    got, least = e.ok["prompt_tokens"], e.ok["least_prompt_tokens"]
    ceiling = int(got[least > 0].max(initial=0))
    size = round(ceiling / _LEAST_CONTEXT) * _LEAST_CONTEXT
    cut: Mask = (got == ceiling) & (least > 0) & np.isnan(e.ok["asked_prompt_tokens"])
    if not size or abs(ceiling - size) > 1:
        return np.zeros(len(e.ok), bool)
    if e.run.tokenizer:
        cut &= got < least + template - 2
    else:
        cut &= (size.bit_count() == 1) & (got != least) & (got != least + template)
    return cut


def _at_a_ceiling(got: np.ndarray, least: np.ndarray, asked: np.ndarray) -> Mask:
    """Find prompts of different sizes that were all counted alike, and none higher."""
    ceiling = got[least > 0].max(initial=0)
    at_ceiling: Mask = (got == ceiling) & (least > 0) & (got != asked)
    if ceiling < 64 or len(set(least[at_ceiling])) < 3:
        return np.zeros(len(got), bool)
    is_context = (ceiling + 1) % _CONTEXT_STEP <= 2
    return at_ceiling & bool(least[at_ceiling].max() > (1.1 if is_context else 1.5) * least[at_ceiling].min())


def prompt_truncated(e: Evidence) -> str | None:
    """Warn that the server cut prompts short."""
    if not (cut := truncated(e)).any():
        return None
    got, least = e.ok["prompt_tokens"][cut], e.ok["least_prompt_tokens"][cut]
    evidence = f"{got.mean():,.0f} tokens on average, of at least {least.mean():,.0f} sent"
    other = " If it is long enough, check --tokenizer-path." if e.run.tokenizer else ""
    if got.mean() >= least.mean():
        evidence = f"{got.max():,.0f} tokens and never more, as at the end of a context"
        other = other or " If they are just that long, give --tokenizer-path to show it."
    return (
        f"For {e.count(cut)} prompts the server counted {evidence}. It cut them or dropped old turns, so "
        f"the {'score is' if e.is_eval else 'timings are'} not of these prompts. Give the server a longer context "
        f"(in Ollama, num_ctx or OLLAMA_CONTEXT_LENGTH), or shorten them.{other}"
    )


def prompt_length_mismatch(e: Evidence) -> str | None:
    """Warn that the server counted other prompt lengths than were asked."""
    asked, got = e.ok["asked_prompt_tokens"], e.ok["prompt_tokens"]
    wrong = np.abs(got - asked) > asked * _OTHER_LENGTH
    if wrong.sum() <= len(e.ok) / 100:
        return None
    cure = "Check that --tokenizer-path is the server's own" if e.run.tokenizer else "Give the model's --tokenizer-path"
    if truncated(e)[wrong].all():
        cure = "See prompt_truncated"
    elif asked[wrong].max() <= (template := e.run.template_tokens or 0):
        cure = f"That length includes the chat template, which alone takes {template:,}, so ask for more"
    return (
        f"For {e.count(wrong)} prompts the server counted {got[wrong].mean():,.0f} tokens on average, "
        f"not the {asked[wrong].mean():,.0f} asked. {cure}."
    )


def prompts_reused(e: Evidence) -> str | None:
    """Warn that prompts were sent more than once."""
    measured = e.rows.measured
    reused = int(np.nansum(measured["reused"]))
    prompt = e.config.get("prompt", "@")
    short = not prompt.startswith("@") and len(prompt) <= _SHORT_PROMPT
    if prompt.startswith(MASK):  # its text was not stored
        short = measured.known("prompt_tokens").max(initial=0) <= _SHORT_PROMPT_TOKENS + _template(e)
    if not reused or short or e.is_fidelity:
        return None
    if e.is_eval:
        return "The same questions had been asked before, so a prefix cache may flatter TTFT."
    return (
        f"{reused:,} of {len(measured):,} prompts had been sent before, so a prefix cache may flatter TTFT. "
        "Give more prompts, or send fewer requests."
    )


def cache_hits(e: Evidence) -> str | None:
    """Warn of more cache hits than the workload explains, or than there were tokens."""
    if (impossible := e.ok["cached_tokens"] > e.ok["prompt_tokens"]).any():
        return (
            f"For {e.count(impossible)} prompts the server reported more cached tokens than prompt "
            "tokens. Its count may leave them out, so input tokens/s may be too low, and the fraction cached is "
            "unknown. Check its usage, or measure it without the gateway."
        )
    if not (e.cache and has_excess_cache_hits(e)):
        return None
    return (
        f"The server took {e.cache.cached:.0%} of prompt tokens from its cache, more than the template and shared "
        "prefixes explain. That flatters it, so the run passes no SLO or gate. Use prompts that it has not seen (with "
        "synthetic ones, another --seed or none), or restart it."
    )


def cache_miscounted(e: Evidence) -> str | None:
    """Warn that what the server counts as cached cannot be cache hits."""
    if not (e.cache and e.cache.claimed):
        return None
    return (
        f"The server counts {e.cache.claimed:.0%} of prompt tokens as cached, even of text that was never sent before, "
        "which no cache can hold. So that is no count of cache hits, and TTFT is not flattered. With separate prefill "
        "and decode nodes, vLLM counts the transferred prompt so; and metrics count other clients' hits too."
    )


def has_excess_cache_hits(e: Evidence) -> bool:
    """Return whether the server took more from its cache than the workload's shared prefixes explain."""
    if e.is_eval or (len(e.ok.known("tool_call_count")) and not e.run.tokenizer):
        return False  # instructions, examples or tools open every prompt, and their length is unknown
    if e.is_fidelity or e.cache is None or e.cache.cached is None:
        return False
    if (e.ok["cached_tokens"] > e.ok["prompt_tokens"]).any():
        return False  # its counts cannot be trusted
    return e.cache.cached - _explained(e, e.ok) > _EXCESS_HITS


def has_false_cache_count(e: Evidence) -> bool:
    """Return whether the server counts as cached even the prompts that no command can have sent before."""
    if "seed" in e.config or not has_excess_cache_hits(e):
        return False
    if not e.run.prompt_sources:
        return len(e.ok.arrivals.known("asked_prompt_tokens")) == len(e.ok.arrivals)  # all are synthetic
    # The unmeasured requests of a file's run are copies that open with a new mark.
    copies = e.rows.arrivals.where(e.rows.arrivals["warmup"] == 1).with_status("ok")
    nearly_all = copies["cached_tokens"] >= copies["prompt_tokens"] - 1
    return bool(len(copies) and nearly_all.all() and _explained(e, copies) < 1 - _EXCESS_HITS)


def _explained(e: Evidence, ok: Rows) -> float:
    """Return the fraction of prompt tokens that a cache may rightly hold."""
    # Two random prompts may share a first word by chance. A sum, since any user of a prefix may be served first.
    explained = np.nan_to_num(ok["shared_tokens"]) + _template(e) + 2
    is_estimate = np.isnan(ok["asked_prompt_tokens"]) & ~(ok["turn"] > 0)  # from the shared part of its text
    explained += is_estimate * (np.nan_to_num(ok["shared_tokens"]) / 4 + _SLACK)
    if len(ok.known("cached_tokens")):
        explained = explained[~np.isnan(ok["cached_tokens"])]
    return float(explained.sum() / np.nansum(ok["prompt_tokens"]))


def cache_not_reported(e: Evidence) -> str | None:
    """Warn that a cache may have had hits which the server does not report."""
    is_reported = (e.cache and (e.cache.cached is not None or e.cache.claimed)) or len(e.ok.known("cached_tokens"))
    if e.is_eval or is_reported:
        return None
    if e.cache and e.cache.allowed >= _EXCESS_HITS:
        chance = f"A prefix cache could hold {e.cache.allowed:.0%} of the prompt tokens"
    elif "seed" in e.config and len(e.ok.known("asked_prompt_tokens")):
        chance = "--seed repeats the prompts of earlier runs"
    else:
        return None
    return (
        f"{chance}, but the server does not report its cache hits. vLLM needs --enable-prompt-tokens-details and "
        "SGLang --enable-cache-report; or give evalkit --server-metrics."
    )
