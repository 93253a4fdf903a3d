"""What the direct transport needs of a reader. There is a native one, and one in Python for where that is not built."""

import socket
from typing import Protocol

Reads = tuple[
    list[bytes], list[float], list[float]
]  # the bytes of each, its wall-clock stamp or 0, and when it was read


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
        """When reading was held up since the last call, and for how long. None if it stalls whenever the loop does."""

    def close(self) -> None: ...


def best_reader() -> Reader:
    """For the running loop."""
    try:
        from .native_reader import NativeReader
    except ImportError:
        from .python_reader import PythonReader

        return PythonReader()
    return NativeReader()
