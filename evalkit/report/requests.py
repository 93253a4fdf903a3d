"""A list of requests as a table."""

from collections.abc import Sequence

from ..analysis.listing import ListedRequest
from ..analysis.metrics import METRICS
from .cells import clip, number, table_of
from .explanation import LABELS
from .presentation import Grid, Linked
from .tables import metric_cell

_HEADINGS = {"max_itl": "Max gap"}
_USUAL = ("ttft", "max_itl", "latency", "prompt_tokens", "completion_tokens")
_TEXTS = ("Main cause", "Status", "Prompt")
_WAITS = {"ttft": "its TTFT", "max_itl": "that gap"}
_NOTABLE_DELAY = 0.01  # seconds


def requests_table(requests: Sequence[ListedRequest], by: str, prompts: Sequence[str] | None = None) -> Grid:
    """Return a table of requests that were listed `by` a metric. With their `prompts`, it is for a wide screen."""
    is_delayed = any((request.metrics["send_delay"] or 0) > _NOTABLE_DELAY for request in requests)
    shown = [METRICS[name] for name in METRICS if name in (*_USUAL, by, "send_delay" * is_delayed) and name != "itl"]
    has_runs = len({request.run for request in requests}) > 1

    def cells(request: ListedRequest, prompt: str) -> dict[tuple[str, str], str]:
        row = {
            ("Run", ""): str(request.run) if has_runs else "-",
            ("Request", ""): Linked(str(request.seq), request.run, request=request.seq),
            ("Sent", "at s"): number(request.sent),
        }
        for metric in shown:
            heading = metric.heading or _HEADINGS.get(metric.name, metric.label.capitalize())
            row[heading, metric.shown_unit] = metric_cell(metric, request.metrics[metric.name])
        cause = max(request.causes, key=request.causes.__getitem__, default="")
        named = cause and f"{LABELS[cause] if prompts else cause} {request.causes[cause]:.0%}"
        row["Main cause", f"of {_WAITS.get(by, 'its time')}"] = named or "-"
        notes = [request.error_kind or request.status] * (request.status != "ok") + ["unmeasured"] * request.warmup
        return row | {("Status", ""): clip(", ".join(notes), 30), ("Prompt", ""): clip(prompt, 42)}

    rows = table_of(list(map(cells, requests, prompts or [""] * len(requests))))
    return Grid(rows, text_columns=[at for at, name in enumerate(rows[0]) if name in _TEXTS])
