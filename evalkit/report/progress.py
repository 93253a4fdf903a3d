"""Live figures: one line that is redrawn on a terminal, and a line now and then elsewhere."""

import time
from collections import deque
from collections.abc import Mapping
from typing import Any, Self

from .terminal import Terminal

_REDRAW, _PLAIN_EVERY = 0.2, 5.0


class Progress:
    def __init__(self, terminal: Terminal, label: str, number: int | None, duration: float | None) -> None:
        self._terminal, self._label, self._number, self._duration = terminal, label, number, duration
        self._done = self._failed = self._tokens = 0
        self._recent: deque[float] = deque(maxlen=200)
        self._began = self._measuring_since = time.time()
        self._drawn = 0.0 if terminal.live else self._began

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._terminal.draw("")

    def add(self, row: Mapping[str, Any]) -> None:
        if row["warmup"]:
            return
        self._measuring_since = min(self._measuring_since, row["due_time"]) if self._done else row["due_time"]
        self._done += 1
        self._failed += row["status"] == "failed"
        if row["status"] == "ok":
            self._tokens += row["completion_tokens"] or 0
            if row["ttft"] is not None:
                self._recent.append(row["ttft"])

    def draw(self) -> None:
        now, terminal = time.time(), self._terminal
        if terminal.quiet or now - self._drawn < (_REDRAW if terminal.live else _PLAIN_EVERY):
            return
        self._drawn, elapsed = now, max(now - self._measuring_since, 1e-3)
        parts = [f"{self._done:,}" + (f"/{self._number:,}" if self._number else " done"), f"{now - self._began:.0f} s"]
        parts += [f"{self._failed:,} failed"] * bool(self._failed)
        parts += [f"{self._tokens / elapsed:,.0f} tok/s"] * bool(self._tokens)
        if self._recent:
            parts.append(f"TTFT {sorted(self._recent)[len(self._recent) // 2] * 1e3:,.0f} ms")
        figures = "  ".join(parts)
        if not terminal.live:
            terminal.status(f"{self._label}: {figures}")
            return
        share = max(self._done / (self._number or float("inf")), elapsed / (self._duration or float("inf")))
        width = max(5, min(24, terminal.width - len(self._label) - len(figures) - 6))
        terminal.draw(f"{self._label} [{'#' * round(min(share, 1) * width):-<{width}}] {figures}")
