"""Reads a server's own queue and prefill times for one request, from each of the shapes that they come in."""

from typing import Any

from evalkit.plugin import Reply

from .json_events import Event


def _seconds(milliseconds: Any) -> float | None:
    return milliseconds / 1e3 if type(milliseconds) in (int, float) and abs(milliseconds) < 1e12 else None


def read_metrics(reply: Reply, metrics: Any) -> None:
    """Report the `metrics` of vLLM and the bundled server. Their time to first token starts after the queue."""
    if isinstance(metrics, dict):
        queue, prefill = metrics.get("queue_time_ms"), metrics.get("time_to_first_token_ms")
        # A server that tells no queue time may mean the whole wait by that name.
        reply.server_times(queue=_seconds(queue), prefill=None if queue is None else _seconds(prefill))


def read_timings(reply: Reply, timings: Any) -> None:
    """Report llama.cpp's `timings`, which have no queue time, with the counts of its speculative decoding."""
    if isinstance(timings, dict):
        reply.server_times(prefill=_seconds(timings.get("prompt_ms")))
        reply.usage(drafted=timings.get("draft_n"), accepted=timings.get("draft_n_accepted"))


def read_meta_info(reply: Reply, meta: Event) -> None:
    """Report SGLang's times. Its queue time is left out after a preemption, since it then covers the later waits."""
    scheduled, prefilled = meta.get("forward_entry_time"), meta.get("prefill_finished_time")
    if isinstance(scheduled, float):  # without it, a queue time of 0 is only a default
        reply.server_times(
            queue=None if meta.get("num_retractions") else meta.get("queue_time"),
            prefill=prefilled - scheduled if isinstance(prefilled, float) else None,
        )
