"""Reasons to doubt a run's results. Each is a sentence with the evidence and the fix, under its function's name."""

from ..run import RunWarning
from . import load, prompts, replies
from .evidence import Evidence

_CHECKS = (  # in the order in which they are shown
    *(load.client_bound, replies.buffered_stream, prompts.prompt_truncated),
    *(replies.other_model, replies.replayed, replies.looping),
    *(load.failures, load.resent, load.level_not_reached, load.not_built_up, load.target_changed, load.few_samples),
    *(load.only_ended, load.queue_growing, load.abandoned_slow),
    *(prompts.prompt_length_mismatch, replies.short_output, replies.long_output),
    *(prompts.prompts_reused, prompts.cache_hits, prompts.cache_miscounted, prompts.cache_not_reported),
    *(replies.tokens_estimated, replies.usage_mismatch, replies.summarized_reasoning, replies.hidden_output),
    *(replies.cumulative_stream, replies.no_finish_reason, replies.unusual_endings),
    *(replies.n_ignored, replies.mask_ignored),
    *(replies.cut_off, replies.no_answer, replies.unscored, replies.slow_scoring, replies.identical_samples),
)


def find(evidence: Evidence) -> list[RunWarning]:
    """Return all of a run's warnings."""
    return [RunWarning(check.__name__, message) for check in _CHECKS if (message := check(evidence))]


def blockers(evidence: Evidence) -> list[str]:
    """Return the codes of the warnings under which a run passes no SLO."""
    holds = {
        "prompt_truncated": prompts.truncated(evidence).any(),
        "cache_hits": prompts.has_excess_cache_hits(evidence),
        "replayed": replies.replayed(evidence),
        "other_model": replies.other_model(evidence),
        "not_built_up": load.not_built_up(evidence),
        "level_not_reached": load.has_too_few_requests(evidence) or load.left_open(evidence),
    }
    return [code for code, is_so in holds.items() if is_so]
