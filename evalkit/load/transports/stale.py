"""When a reused connection closes without a reply, finds out whether the server had read the request."""

import asyncio
import fcntl
import socket
import termios
from contextlib import suppress

# A server that stops writing and then closes, with our request unread, resets the connection only at the second step.
_WAIT_FOR_RESET = (0.001, 0.004, 0.015, 0.03)


def _shows_unread(sock: socket.socket) -> bool:
    try:
        sock.getpeername()
    except OSError:  # it was reset, which is TCP's answer to bytes that nobody will read
        return True
    with suppress(OSError):  # only Linux tells how many bytes are unacknowledged
        return any(fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4)))
    return False


async def went_unread(sock: socket.socket) -> bool:
    """Whether the server closed this connection without reading what was last sent on it."""
    for wait in _WAIT_FOR_RESET:
        if _shows_unread(sock):
            return True
        await asyncio.sleep(wait)
    return _shows_unread(sock)
