"""Live figures: one line that is redrawn on a terminal, and a line now and then elsewhere."""

import time
from collections import deque
from collections.abc import Callable, Mapping
from statistics import median
from typing import Any, Self

from .terminal import Terminal

_REDRAW, _PLAIN_EVERY, _PUBLISH_EVERY = 0.2, 5.0, 1.0


class Progress:
    def __init__(
        self,
        terminal: Terminal,
        label: str,
        number: int | None,
        duration: float | None,
        warmup: float,
        publish: Callable[[dict[str, float]], None],
    ) -> None:
        """`publish` gets the figures of the last second or so."""
        self._terminal, self._label, self._number, self._duration = terminal, label, number, duration
        self._ended = self._done = self._failed = self._tokens = 0
        self._warmup = warmup
        self._recent: deque[float] = deque(maxlen=200)
        self._began = self._measuring_since = time.time()
        self._publish, self._published, self._tokens_then = publish, self._began, 0
        self._drawn = 0.0 if terminal.live else self._began

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._terminal.draw("")

    def add(self, row: Mapping[str, Any], last: bool) -> None:
        """`last` says that the request ends its conversation, which is what the number counts."""
        if row["warmup"]:
            self._warmup -= 1
            return
        self._measuring_since = min(self._measuring_since, row["due_time"]) if self._ended else row["due_time"]
        self._ended += 1
        self._done += last
        self._failed += row["status"] == "failed"
        if row["status"] == "ok":
            self._tokens += row["completion_tokens"] or 0
            if row["ttft"] is not None:
                self._recent.append(row["ttft"])

    def draw(self) -> None:
        now, terminal = time.time(), self._terminal
        if now - self._published >= max(_PUBLISH_EVERY, (now - self._began) / 600):  # ever rarer in a long run
            values = {"seconds": now - self._began, "requests.ended": self._ended, "requests.failed": self._failed}
            values["throughput.output_tokens"] = (self._tokens - self._tokens_then) / (now - self._published)
            self._publish(values | ({"ttft.p50": median(self._recent)} if self._recent else {}))
            self._published, self._tokens_then = now, self._tokens
        if terminal.quiet or now - self._drawn < (_REDRAW if terminal.live else _PLAIN_EVERY):
            return
        self._drawn, elapsed = now, max(now - self._measuring_since, 1e-3)
        parts = [f"{self._done:,}" + (f"/{self._number:,}" if self._number else " done"), f"{now - self._began:.0f} s"]
        parts += ["warming up"] * (self._warmup > 0 and not self._ended)
        parts += [f"{self._failed:,} failed"] * bool(self._failed)
        parts += [f"{self._tokens / elapsed:,.0f} tok/s"] * bool(self._tokens)
        if self._recent:
            parts.append(f"TTFT {median(self._recent) * 1e3:,.0f} ms")
        figures = "  ".join(parts)
        if not terminal.live:
            terminal.status(f"{self._label}: {figures}")
            return
        share = max(self._done / (self._number or float("inf")), elapsed / (self._duration or float("inf")))
        width = max(5, min(24, terminal.width - len(self._label) - len(figures) - 6))
        terminal.draw(f"{self._label} [{'#' * round(min(share, 1) * width):-<{width}}] {figures}")
