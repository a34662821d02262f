"""The local channel: whole messages between two processes on one Linux machine, with no call that waits for the peer.

Its sockets have abstract names, so there is no port and no file. Each end checks that the other runs as the same
user. The one that connects also checks the listener's process id, and proves that it was given the address.

The channel is only ever a shortcut beside Ray calls, and all its users follow one rule. If `listen` or `connect` gives
None, Ray carries the requests. If `receive` raises EOFError, the unanswered requests go again through Ray, which tells
whether the peer has died, and why.
"""

import hmac
import math
import os
import secrets
import select
import socket
import struct
import sys
import threading
import time
from collections import deque
from contextlib import ExitStack, suppress
from typing import NamedTuple

from headrace.core.codec.buffers import BufferPool

_LENGTH = struct.Struct("<Q")
_CREDENTIALS = struct.Struct("iII")
_SECRET_BYTES = 32
_READ_BYTES = 1 << 16
_SEND_BUFFER_BYTES = 4 << 20
_MOST_STRANGERS = 256
_MOST_PIECES = 512
_LONGEST_MESSAGE_BYTES = 1 << 36
_LONGEST_POLL_S = 3600.0  # The system call refuses a timeout of more than some weeks.
_SEND_FLAGS = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL) if sys.platform == "linux" else 0


class ChannelAddress(NamedTuple):
    name: str
    pid: int
    secret: bytes


def _new_socket() -> socket.socket:
    if sys.platform != "linux":
        raise OSError("The local channel needs Linux's abstract sockets.")
    made = socket.socket(socket.AF_UNIX)
    made.setblocking(False)
    return made


def _checked_peer(connected: socket.socket) -> int:
    """Returns its process id."""
    pid, user, _ = _CREDENTIALS.unpack(connected.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    if user != os.geteuid():
        raise PermissionError(f"The channel's other end belongs to user {user}.")
    return int(pid)


class _Poller:
    """Waits until sockets can be read.

    Waking a sleeping CPU takes longer than a small fragment or forward pass does. So if the last wait ended within
    `awake_s`, the next one polls for that long before it sleeps.
    """

    def __init__(self) -> None:
        self.sockets = select.poll()
        self._stays_awake = False

    def wait(self, timeout_s: float, awake_s: float) -> list[tuple[int, int]]:
        if not timeout_s:
            return self.sockets.poll(0)
        began_at = time.monotonic()
        if self._stays_awake:
            awake_s = min(timeout_s, awake_s)
            while time.monotonic() - began_at < awake_s:
                if events := self.sockets.poll(0):
                    return events
                os.sched_yield()  # The peer may be waiting for this CPU.
            timeout_s -= awake_s
        events = self.sockets.poll(1000 * min(timeout_s, _LONGEST_POLL_S))
        self._stays_awake = bool(events) and time.monotonic() - began_at < awake_s
        return events


class Connection:
    """One thread may send while another receives. What is sent and not yet read is for the caller to bound."""

    def __init__(self, connected: socket.socket) -> None:
        connected.setblocking(True)  # For the thread that sends a backlog. All other calls say MSG_DONTWAIT.
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
        self.hung_up = False
        self._socket = connected
        self._backlog: deque[memoryview] = deque()
        self._sending = threading.Lock()
        self._memory = BufferPool(max_buffers=2)
        self._poller = _Poller()
        self._poller.sockets.register(connected, select.POLLIN)
        self._head = b""
        """The start of a message's length, if the last read ended within one."""
        self._body: memoryview | None = None
        """The buffer of a message that has arrived only in part."""
        self._filled = 0
        self.heard_at = -math.inf
        """When a long message last grew."""

    @classmethod
    def to(cls, address: ChannelAddress) -> "Connection":
        """Raises OSError if the listener is out of reach, as it is from another container. It need not be polling."""
        with ExitStack() as on_failure:
            connected = on_failure.enter_context(_new_socket())
            connected.connect(address.name)
            if _checked_peer(connected) != address.pid:
                raise PermissionError("The channel's name leads to another process.")
            connected.sendall(address.secret)
            on_failure.pop_all()
        return cls(connected)

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, *messages: bytes) -> None:
        """What the socket cannot take at once is left to a thread. A lost peer shows only in `receive`."""
        pieces: list[bytes] = []
        size = 0
        for message in messages:
            pieces += _LENGTH.pack(len(message)), message
            size += _LENGTH.size + len(message)
        with self._sending:
            has_thread = bool(self._backlog)
            try:
                sent = 0 if has_thread else self._socket.sendmsg(pieces[:_MOST_PIECES], (), _SEND_FLAGS)
            except BlockingIOError:
                sent = 0
            except OSError:
                self._hang_up()
                return
            if sent == size:
                return
            for piece in pieces:
                if sent < len(piece):
                    self._backlog.append(memoryview(piece)[sent:])
                sent = max(sent - len(piece), 0)
            if not has_thread:
                threading.Thread(target=self._send_backlog, name="headrace-channel", daemon=True).start()

    def _send_backlog(self) -> None:
        while True:
            try:
                self._socket.sendall(self._backlog[0], socket.MSG_NOSIGNAL)
            except OSError:
                self._hang_up()
            with self._sending:
                self._backlog.popleft()
                if not self._backlog:
                    return

    def receive(self, timeout_s: float = 0, awake_s: float = 0) -> list[memoryview]:
        """The messages that are now whole, after waiting up to `timeout_s` for any bytes. `_Poller` explains `awake_s`.

        Raises EOFError once the peer is gone and there are no more.
        """
        messages: list[memoryview] = []
        if timeout_s:
            self._poller.wait(timeout_s, awake_s)
        try:
            while self._read(messages):
                pass
        except BlockingIOError:
            pass
        except (OSError, EOFError) as error:
            if not messages:
                raise EOFError("The local channel was closed.") from error
        return messages

    def _read(self, messages: list[memoryview]) -> bool:
        """Returns whether more may be waiting."""
        body = self._body
        if body is not None:
            count = self._socket.recv_into(body[self._filled :], 0, socket.MSG_DONTWAIT)
            if not count:
                raise EOFError
            self._filled += count
            self.heard_at = time.monotonic()
            if self._filled == len(body):
                messages.append(body)
                self._body = None
            return True
        received = self._socket.recv(_READ_BYTES, socket.MSG_DONTWAIT)
        if not received:
            raise EOFError
        data = memoryview(self._head + received)
        self._head = b""
        if _LENGTH.size <= len(data) < _READ_BYTES and _LENGTH.unpack_from(data)[0] == len(data) - _LENGTH.size:
            messages.append(data[_LENGTH.size :])  # A fast path for the usual read, of exactly one small message.
            return False
        while len(data) >= _LENGTH.size:
            (size,) = _LENGTH.unpack_from(data)
            data = data[_LENGTH.size :]
            if size <= len(data):
                messages.append(data[:size])
            elif size > _LONGEST_MESSAGE_BYTES:  # No later byte can be trusted to start a message.
                self._hang_up()
                raise OSError(f"The peer announced a message of {size} bytes.")
            else:
                self._body = self._memory.take(size).data
                self._filled = len(data)
                self._body[: len(data)] = data
            data = data[size:]
        self._head = bytes(data)
        return len(received) == _READ_BYTES

    def _hang_up(self) -> None:
        """Wakes the sending thread, and reaches the peer even if a forked child holds the socket too."""
        self.hung_up = True
        with suppress(OSError):  # It is down already.
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._hang_up()
        self._socket.close()


class Listener:
    """Takes connections from those who were given its `address`, and hears them all."""

    def __init__(self) -> None:
        """Raises OSError where there can be no channel."""
        self.address = ChannelAddress(f"\0headrace-{secrets.token_hex(16)}", os.getpid(), os.urandom(_SECRET_BYTES))
        self.connections: list[Connection] = []
        self._strangers: list[socket.socket] = []
        """Those that have connected, but have not yet sent the secret."""
        with ExitStack() as on_failure:
            self._socket = on_failure.enter_context(_new_socket())
            self._socket.bind(self.address.name)
            self._socket.listen(socket.SOMAXCONN)
            self._wake_sender, self._wake_receiver = map(on_failure.enter_context, socket.socketpair())
            self._poller = _Poller()
            self._watched: dict[int, Connection | socket.socket] = {}
            self._watch(self._wake_receiver)
            self._watch(self._socket)
            on_failure.pop_all()

    def _watch(self, peer: Connection | socket.socket) -> None:
        self._watched[peer.fileno()] = peer
        self._poller.sockets.register(peer, select.POLLIN)

    def _unwatch(self, peer: Connection | socket.socket) -> None:
        del self._watched[peer.fileno()]
        self._poller.sockets.unregister(peer)

    def poll(self, timeout: float, awake_s: float = 0) -> list[tuple[Connection, memoryview]]:
        """The messages that have come. It waits up to `timeout`, but returns early for a connection made or lost."""
        messages: list[tuple[Connection, memoryview]] = []
        for descriptor, _ in self._poller.wait(timeout, awake_s):
            peer = self._watched.get(descriptor)
            if isinstance(peer, Connection):
                try:
                    for message in peer.receive():
                        messages.append((peer, message))
                except EOFError:
                    self._unwatch(peer)
                    self.connections.remove(peer)
                    peer.close()
            elif peer is self._socket:
                self._accept()
            elif peer is self._wake_receiver:
                self._wake_receiver.recv(_READ_BYTES)
            elif isinstance(peer, socket.socket) and peer in self._strangers:
                self._admit(peer)
        return messages

    def wake(self) -> None:
        """Ends the present `poll`, or else the next. Any thread may call it."""
        with suppress(BlockingIOError):  # Then earlier calls have left enough to end it.
            self._wake_sender.send(b"x", _SEND_FLAGS)

    def _accept(self) -> None:
        stranger, _ = self._socket.accept()
        try:
            _checked_peer(stranger)
        except PermissionError:
            stranger.close()
            return
        self._strangers.append(stranger)
        self._watch(stranger)
        if len(self._strangers) > _MOST_STRANGERS:
            self._release(self._strangers[0]).close()

    def _release(self, stranger: socket.socket) -> socket.socket:
        self._strangers.remove(stranger)
        self._unwatch(stranger)
        return stranger

    def _admit(self, stranger: socket.socket) -> None:
        """The secret is sent in one piece, and so arrives in one."""
        self._release(stranger)
        with suppress(OSError):  # It hung up, and so proved nothing.
            if hmac.compare_digest(stranger.recv(_SECRET_BYTES, socket.MSG_DONTWAIT), self.address.secret):
                self.connections.append(Connection(stranger))
                self._watch(self.connections[-1])
                return
        stranger.close()

    def close(self) -> None:
        self._socket.close()
        self._wake_sender.close()
        self._wake_receiver.close()
        for connection in self.connections:
            connection.close()
        for stranger in self._strangers:
            stranger.close()
        self.connections = []
        self._strangers = []


def listen() -> Listener | None:
    """None where there can be no channel, as off Linux."""
    try:
        return Listener()
    except OSError:
        return None


def connect(address: ChannelAddress | None) -> Connection | None:
    """None if there is no address, or its listener is out of reach, as it is from another container."""
    if address is None:
        return None
    try:
        return Connection.to(address)
    except OSError:
        return None
