"""What the engine needs of a source of fragments."""

import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple, Protocol

from headrace.core.interfaces import WeightsChannel
from headrace.core.process.stages import Span
from headrace.core.report import Report


class Demand(NamedTuple):
    """What a lag bound lets a source sample, in fresh steps, those in flight included."""

    allowed: float
    """As many can still be delivered in time."""
    needed: float
    """The caller is waiting for as many. They are sampled whatever is allowed."""
    version: int
    steps_per_version: float
    slack: int = 0
    """Rows of so many versions more are useful."""

    def oldest_useful(self, coming: float) -> int:
        """The oldest version that can still be delivered behind so many steps."""
        broadcasts_to_spare = int(max(self.allowed - coming, 0) // max(self.steps_per_version, 1))
        return max(self.version - broadcasts_to_spare - self.slack, 0)


class Source(Protocol):
    """Where fragments come from. One thread at a time calls these, but any may call `awaited` and `spans`."""

    def request(self, demand: Demand | None) -> None:
        """Asks for as much as the bounds allow."""

    def poll(self, timeout: float) -> Report:
        """What has come in, after waiting up to `timeout` for anything."""

    def awaited(self) -> Mapping[str, int]:
        """By worker that is awaited, the lowest version that it may send; NEVER_STALE if no batch is to wait for it."""

    def settle(self) -> None:
        """Waits until each request in flight has been served. It takes no answer."""

    def spans(self, start: float, end: float) -> Mapping[int, list[Span]]:
        """By worker index, the stages between two values of `time.time()`. It waits for the workers to answer."""

    def close(self) -> None: ...


class Waker:
    """Register it with a selector. Any thread may `wake`, and it is then ready for reading until `clear`."""

    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)
        self._is_set = False

    def fileno(self) -> int:
        return self._reader.fileno()

    def wake(self) -> None:
        if not self._is_set:
            self._is_set = True
            with suppress(OSError):  # It is closed, so nobody waits.
                self._writer.send(b"!")

    def clear(self) -> None:
        """Look for the news after this call, since a `wake` during it may be lost."""
        with suppress(BlockingIOError):
            self._reader.recv(4096)
        self._is_set = False

    def close(self) -> None:
        self._writer.close()
        self._reader.close()


class Supply(NamedTuple):
    """Where an engine's fragments come from, and where its weights go. The engine closes all of it."""

    source: Source
    weights: WeightsChannel
    waker: Waker | None = None
    """It ends the source's `poll`. With one, the engine works on a thread of its own."""
    check_health: Callable[[], None] = lambda: None
    """Raises if what the source runs on is lost."""
