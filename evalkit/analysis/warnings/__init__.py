"""Reasons to doubt a run's results. Each is a sentence with the evidence and the fix, under its function's name."""

from collections.abc import Sequence

from ...store.rows import RunRow, StallRow
from ..accuracy import Scores
from ..rows import Rows
from ..run import PrefixCache, RunWarning, SloResult
from . import client, load, prompts, replies
from .evidence import Evidence

_CHECKS = (
    *(client.client_bound, replies.buffered_stream, prompts.prompt_truncated),
    *(load.failures, load.resent, load.level_not_reached, load.not_built_up, load.target_changed, load.few_samples),
    *(load.queue_growing, load.abandoned_slow),
    *(prompts.prompt_length_mismatch, replies.short_output, replies.long_output),
    *(prompts.prompts_reused, prompts.cache_hits, prompts.cache_not_reported),
    *(replies.tokens_estimated, replies.usage_mismatch, replies.summarized_reasoning, replies.hidden_output),
    *(replies.cumulative_stream, replies.no_finish_reason, replies.n_ignored, replies.mask_ignored, replies.cut_off),
    *(replies.no_answer, replies.unscored, replies.identical_samples),
)


def find(
    run: RunRow,
    rows: Rows,
    stalls: Sequence[StallRow],
    scores: Scores,
    cache: PrefixCache | None,
    slo: SloResult | None,
) -> list[RunWarning]:
    evidence = Evidence(run, rows, stalls, scores, cache, slo)
    return [RunWarning(check.__name__, message) for check in _CHECKS if (message := check(evidence))]
