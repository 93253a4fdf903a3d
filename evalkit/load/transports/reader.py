"""The interface of the direct transport's socket readers. There is a native one, and a fallback in Python."""

import socket
from typing import Protocol

# For each read: its bytes, the kernel's wall-clock timestamp or 0, and when it was read.
Reads = tuple[list[bytes], list[float], list[float]]


class Owner(Protocol):
    def catch_up(self) -> None:
        """Take and parse what has been read."""

    def hung_up(self, clean: bool) -> None: ...


class Reader(Protocol):
    name: str

    def add(self, sock: socket.socket, owner: Owner, encrypted: bool) -> None: ...

    def remove(self, sock: socket.socket) -> None: ...

    def take(self, sock: socket.socket) -> Reads: ...

    def stalls(self) -> list[tuple[float, float]] | None:
        """The start and length of each stall since the last call. None if it reads in the event loop's thread."""

    def close(self) -> None: ...


def best_reader() -> Reader:
    """The native reader if it is built, or else the Python one. It must be called in a running event loop."""
    try:
        from .native_reader import NativeReader
    except ImportError:
        from .python_reader import PythonReader

        return PythonReader()
    return NativeReader()
