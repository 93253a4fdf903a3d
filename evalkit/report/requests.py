"""A list of requests as a table."""

from collections.abc import Sequence

from ..analysis.listing import ListedRequest, Query
from ..analysis.metrics import METRICS
from .cells import Cells, clip, count, number, table_of
from .explanation import LABELS
from .presentation import Grid, Linked
from .tables import metric_cell

_HEADINGS = {"max_itl": "Max gap"}
_USUAL = ("ttft", "max_itl", "latency", "prompt_tokens", "completion_tokens")
_TEXTS = ("Class", "Main cause", "Status", "Prompt")
_WAITS = {"ttft": "its TTFT", "max_itl": "that gap"}
_NOTABLE_DELAY = 0.01  # seconds


def requests_table(
    requests: Sequence[ListedRequest], query: Query, prompts: Sequence[str] | None = None, *, has_runs: bool = False
) -> Grid:
    """Return a table of the requests that a query listed. With their `prompts`, it is for a wide screen."""
    is_delayed = any((request.metrics["send_delay"] or 0) > _NOTABLE_DELAY for request in requests)
    names = (*_USUAL, query.by, "send_delay" * (is_delayed or query.counts_delay))
    shown = [metric for metric in METRICS.values() if metric.name in names]
    wait = _WAITS.get(query.by, "its time") + " and delay" * query.counts_delay

    def cells(request: ListedRequest, prompt: str) -> Cells:
        row = {
            ("Run", ""): str(request.run) if has_runs else "-",
            ("Request", ""): Linked(str(request.seq), request.run, request=request.seq),
            ("Sent", "at s"): number(request.sent),
            ("Replica", ""): count(request.replica),
            ("Class", ""): clip(request.traffic_class, 20),
        }
        for metric in shown:
            heading = metric.heading or _HEADINGS.get(metric.name, metric.label.capitalize())
            row[heading, metric.shown_unit] = metric_cell(metric, request.metrics[metric.name])
        cause = max(request.causes, key=request.causes.__getitem__, default="")
        named = cause and f"{LABELS[cause] if prompts else cause} {request.causes[cause]:.0%}"
        row["Main cause", f"of {wait}"] = named or "-"
        error = f"HTTP {request.http_status}" if request.error_kind == "http" else request.error_kind
        notes = [error or request.status] * (request.status != "ok") + ["unmeasured"] * request.warmup
        return row | {("Status", ""): clip(", ".join(notes), 30), ("Prompt", ""): clip(prompt, 42)}

    rows = table_of(list(map(cells, requests, prompts or [""] * len(requests))))
    return Grid(rows, text_columns=[at for at, name in enumerate(rows[0]) if name in _TEXTS])
