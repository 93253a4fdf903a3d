"""TLS through memory buffers, so that evalkit still reads the socket itself and gets the kernel's timestamps."""

import asyncio
import socket
import ssl
from collections.abc import Iterable, Iterator

_READ_SIZE, _RECORD_SIZE = 2**16, 2**14


class Tls:
    def __init__(self, context: ssl.SSLContext, host: str) -> None:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._session = context.wrap_bio(self._incoming, self._outgoing, server_hostname=host)
        self.ended = False

    async def handshake(self, loop: asyncio.AbstractEventLoop, sock: socket.socket) -> None:
        while True:
            try:
                self._session.do_handshake()
            except ssl.SSLWantReadError:
                await loop.sock_sendall(sock, self._outgoing.read())
                if not (data := await loop.sock_recv(sock, _READ_SIZE)):
                    raise ConnectionError("the server closed the connection during the TLS handshake") from None
                self._incoming.write(data)
            else:
                return await loop.sock_sendall(sock, self._outgoing.read())

    def encrypt(self, data: bytes) -> bytes:
        self._session.write(data)
        return self._outgoing.read()

    def decrypt(self, reads: Iterable[bytes]) -> Iterator[bytes]:
        """The plain text that each read completes."""
        incoming, read = self._incoming, self._session.read
        for data in reads:
            incoming.write(data)
            plain = b""
            try:
                while incoming.pending and not self.ended:
                    plain += (piece := read(_RECORD_SIZE))
                    self.ended = not piece
            except ssl.SSLWantReadError:
                pass
            yield plain
