"""The `Server` line of a run's overview: what the server says of itself, in words."""

from collections.abc import Iterator, Mapping

from ..analysis.run import Run
from .cells import count, number, plural

_Metrics = Mapping[str, Mapping[str, float | None]]

_IN_WORDS = (
    *("requests_running", "requests_waiting", "cache_usage", "preemptions"),
    *("queue_seconds", "queue_requests", "prefill_seconds", "prefill_requests"),
    *("parser_tool_call", "parser_no_tool_call", "parser_error"),
)
# The lines for the throughput, the cache, speculative decoding and the GPUs tell these.
_ON_OTHER_LINES = ("tokens_in", "tokens_out", "prefix_hits", "prefix_queries")
_PREFIXES_ON_OTHER_LINES = ("spec_", "gpu_")


def server_line(run: Run) -> str:
    """Return what a server's metrics page and its replies' own times say of a run. It is empty if they say nothing."""
    metrics = run.server_metrics
    return "; ".join([*_requests(metrics), *_cache(metrics), *_times(run), *_parser(metrics), *_others(metrics)])


def _read(metrics: _Metrics, name: str, stat: str) -> float | None:
    return metrics.get(name, {}).get(stat)


def _requests(metrics: _Metrics) -> Iterator[str]:
    running, waiting = _read(metrics, "requests_running", "max"), _read(metrics, "requests_waiting", "max")
    if running:
        # A short wait can fall between two samples.
        rest = "" if waiting is None else f" and {count(waiting)} waited" if waiting else " and none was seen waiting"
        yield f"up to {plural(round(running), 'request')} ran{rest}"
    elif waiting:
        yield f"up to {plural(round(waiting), 'request')} waited"


def _cache(metrics: _Metrics) -> Iterator[str]:
    if usage := _read(metrics, "cache_usage", "max"):
        yield f"the KV cache was up to {usage:.0%} full" if usage >= 0.01 else "the KV cache was under 1% full"
    if preemptions := _read(metrics, "preemptions", "increase"):
        yield plural(round(preemptions), "preemption")


def _times(run: Run) -> Iterator[str]:
    means = {"queued for": run.mean_server_time("queue"), "was prefilled in": run.mean_server_time("prefill")}
    if stages := [f"{words} {number(mean, 1e3)} ms" for words, mean in means.items() if mean is not None]:
        yield f"a request {' and '.join(stages)} on average"


def _parser(metrics: _Metrics) -> Iterator[str]:
    calls, texts, errors = (
        round(_read(metrics, f"parser_{outcome}", "increase") or 0)
        for outcome in ("tool_call", "no_tool_call", "error")
    )
    if total := calls + texts + errors:
        failed = f" and failed in {errors:,}" if errors else ""
        yield f"the tool parser found a call in {calls:,} of {plural(total, 'run')}{failed}"


def _others(metrics: _Metrics) -> Iterator[str]:
    """Yield the metrics that plugins define, by their own names."""
    for name, stats in metrics.items():
        if name in _IN_WORDS or name in _ON_OTHER_LINES or name.startswith(_PREFIXES_ON_OTHER_LINES):
            continue
        if increase := stats.get("increase"):
            yield f"{name} rose by {count(increase)}"
        elif any(stats.values()):
            yield f"{name} was up to {count(stats['max'])}"
