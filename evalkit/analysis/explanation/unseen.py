"""What a run's rows cannot show of its causes."""

from collections.abc import Mapping

import numpy as np

from .costs import lengths_vary
from .limits import Queueing, are_alike
from .slow import Slow
from .streams import COARSE, first_token_delays
from .stretches import Subject

_DOUBTFUL = 0.25  # of the slow waits' time
_MANY_PROMPTS = 5  # times its own, that a request waits for


def unseen(
    subject: Subject, slow: Slow, fractions: Mapping[str, Mapping[str, float]], limit: Queueing | None, is_told: bool
) -> list[str]:
    """Return the code of each thing that the rows cannot show. `is_told` says that they have the server's times."""
    run, ok, ttft = subject.run, subject.rows.where(slow.counted), fractions["ttft"]
    lacking = {
        "decoding": slow.hides_a_miss,
        "start_times": np.isnan(ok["start_time"]).mean() > 0.5,
        "rounded_times": subject.is_rounded,
        "choices": subject.choices > 1,
        "other_traffic": subject.has_other_traffic,
    }
    unaccounted = max(shares.get("stall", 0) + shares.get("unexplained", 0) for shares in fractions.values())
    is_doubtful = max(unaccounted, 0 if limit else ttft.get("queue", 0)) >= _DOUBTFUL
    hides_a_limit = not fractions["itl"] or (run.tokens_per_chunk or 1) >= COARSE
    hides_a_limit |= are_alike(ok.known("prompt_tokens"), ok.known("completion_tokens"))
    is_behind_many = ttft.get("other_prefill", 0) > max(0.5, _MANY_PROMPTS * ttft.get("prefill", 0))
    cached = max(run.prefix_cache.allowed, run.prefix_cache.cached or 0) if run.prefix_cache else 0
    holds = lacking | {
        "first_tokens": np.isnan(first_token_delays(ok)).mean() > 0.05,
        "gaps": not fractions["itl"] and run.generates,
        "possible_other_traffic": is_doubtful and not any(lacking.values()),
        "possible_limit": hides_a_limit and is_behind_many and not limit,
        "kind_of_limit": limit and limit.is_ambiguous,
        "fixed_delay": ttft.get("prefill", 0) > 0.5 and not is_told and not lengths_vary(ok.known("prompt_tokens")),
        "shared_prefixes": limit and limit.kind == "kv_cache" and cached > 0.1,
    }
    return [code for code, is_so in holds.items() if is_so]
