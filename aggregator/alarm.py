"""Wakes a thread that waits on sockets."""

import socket
from contextlib import suppress


class Alarm:
    """Register it with a selector. Any thread may `ring`, and it is then ready for reading until `clear`."""

    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)
        self._is_ringing = False

    def fileno(self) -> int:
        return self._reader.fileno()

    def ring(self) -> None:
        if not self._is_ringing:
            self._is_ringing = True
            with suppress(OSError):  # It is closed, so nobody waits.
                self._writer.send(b"!")

    def clear(self) -> None:
        """Look for the news after this call, since a `ring` during it may be lost."""
        with suppress(BlockingIOError):
            self._reader.recv(4096)
        self._is_ringing = False

    def close(self) -> None:
        self._writer.close()
        self._reader.close()
