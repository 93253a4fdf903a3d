"""Ctrl-C, SIGTERM and SIGHUP: the first lets a run save itself, and the second leaves at once."""

import signal
import threading
import time
from types import FrameType
from typing import Any, Self

_DUPLICATE_SECONDS = 0.05  # a wrapper such as `timeout` delivers one signal twice: to us, and to our group


class Signals:
    """Handles the signals that end a command, while its context lasts."""

    def __init__(self) -> None:
        self.defer = False  # until there is something to save, a signal raises straight away
        self._first: float | None = None
        self._before: dict[int, Any] = {}

    @property
    def received(self) -> bool:
        return self._first is not None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            numbers = [signal.SIGINT, signal.SIGTERM]
            if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as under nohup
                numbers.append(signal.SIGHUP)
            self._before = {number: signal.signal(number, self._handle) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def sleep(self, seconds: float) -> None:
        """Sleep for this long, or until a signal comes."""
        end = time.monotonic() + seconds
        while not self.received and (left := end - time.monotonic()) > 0:
            time.sleep(min(left, 0.05))

    def _handle(self, number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        if self._first is None:
            self._first = now
            if self.defer:
                return
        elif now - self._first < _DUPLICATE_SECONDS or number == signal.SIGHUP:
            return  # on a hang-up, the shell and the kernel each send a SIGHUP
        raise KeyboardInterrupt
