"""TLS in memory, so that the socket is still ours to read with its stamps."""

import asyncio
import socket
import ssl
from contextlib import suppress

_READ_SIZE = 2**16


class Tls:
    def __init__(self, context: ssl.SSLContext, host: str) -> None:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._session = context.wrap_bio(self._incoming, self._outgoing, server_hostname=host)
        self.ended = False

    async def shake_hands(self, loop: asyncio.AbstractEventLoop, sock: socket.socket) -> None:
        while True:
            try:
                self._session.do_handshake()
            except ssl.SSLWantReadError:
                await loop.sock_sendall(sock, self._outgoing.read())
                if not (data := await loop.sock_recv(sock, _READ_SIZE)):
                    raise ConnectionError("the server hung up in the TLS handshake") from None
                self._incoming.write(data)
            else:
                return await loop.sock_sendall(sock, self._outgoing.read())

    def encrypt(self, data: bytes) -> bytes:
        self._session.write(data)
        return self._outgoing.read()

    def decrypt(self, data: bytes) -> bytes:
        self._incoming.write(data)
        plain = b""
        with suppress(ssl.SSLWantReadError):
            while self._incoming.pending and not self.ended:
                piece = self._session.read(_READ_SIZE)
                plain += piece
                self.ended = not piece
        return plain
