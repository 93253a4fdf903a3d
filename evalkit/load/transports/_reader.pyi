class Reader:
    """Starts the reading thread."""

    def add(self, descriptor: int, encrypted: bool, /) -> None: ...
    def remove(self, descriptor: int, /) -> None:
        """Discards what is held. The socket may be closed only after this."""

    def take(self, descriptor: int, /) -> tuple[list[bytes], list[float], list[float]]:
        """The reads that are held: the bytes of each, its wall-clock stamp or 0, and when it was read."""

    def fileno(self) -> int:
        """It is readable when `ready` has something."""

    def ready(self) -> list[tuple[int, int]]:
        """The sockets that want attention, each with 0 if it is open, 1 if it was closed, or 2 if it broke."""

    def stalls(self) -> list[tuple[float, float]]:
        """When reading was held up since the last call, and for how many seconds."""

    def close(self) -> None: ...
