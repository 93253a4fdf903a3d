"""The `Server` line of a run's overview: what the server says of itself, in words."""

from collections.abc import Iterator

from ..analysis.run import Run
from .cells import count, number, plural

# The metrics that are put into words here, and those that the overview's other lines tell.
_KNOWN = (
    *("requests_running", "requests_waiting", "cache_usage", "preemptions"),
    *("queue_seconds", "queue_requests", "prefill_seconds", "prefill_requests"),
    *("parser_tool_call", "parser_no_tool_call", "parser_error"),
    *("tokens_in", "tokens_out", "prefix_hits", "prefix_queries"),
)
_KNOWN_PREFIXES = ("spec_", "gpu_")


def server_line(run: Run) -> str:
    """Return what a server's metrics page and its replies' own times say of a run. It is empty if they say nothing."""
    return "; ".join(_clauses(run))


def _clauses(run: Run) -> Iterator[str]:
    def peak(name: str) -> float | None:
        return run.server_metrics.get(name, {}).get("max")

    def increase(name: str) -> float:
        return run.server_metrics.get(name, {}).get("increase") or 0

    running, waiting = peak("requests_running"), peak("requests_waiting")
    if running:
        # A short wait can fall between two samples.
        rest = "" if waiting is None else f" and {count(waiting)} waited" if waiting else " and none was seen waiting"
        yield f"up to {plural(round(running), 'request')} ran{rest}"
    elif waiting:
        yield f"up to {plural(round(waiting), 'request')} waited"
    if usage := peak("cache_usage"):
        yield f"the KV cache was up to {usage:.0%} full" if usage >= 0.01 else "the KV cache was under 1% full"
    if preemptions := increase("preemptions"):
        yield plural(round(preemptions), "preemption")
    means = {"queued for": run.mean_server_time("queue"), "was prefilled in": run.mean_server_time("prefill")}
    if stages := [f"{words} {number(mean, 1e3)} ms" for words, mean in means.items() if mean is not None]:
        yield f"a request {' and '.join(stages)} on average"
    calls, texts, errors = (round(increase(f"parser_{end}")) for end in ("tool_call", "no_tool_call", "error"))
    if total := calls + texts + errors:
        failed = f" and failed in {errors:,}" if errors else ""
        yield f"the tool parser found a call in {calls:,} of {plural(total, 'run')}{failed}"
    for name, stats in run.server_metrics.items():  # those that plugins define go by their own names
        if name not in _KNOWN and not name.startswith(_KNOWN_PREFIXES) and any(stats.values()):
            rise = increase(name)
            yield f"{name} rose by {count(rise)}" if rise else f"{name} was up to {count(peak(name))}"
