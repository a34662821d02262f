"""What the engine needs of a source of fragments."""

import socket
from abc import abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple, Protocol

from headrace.core.process.stages import Span
from headrace.core.report import Report


class Demand(NamedTuple):
    """What a lag bound lets a source sample, in fresh steps, those in flight included."""

    allowed: float
    """The steps that can still be delivered in time."""
    needed: float
    """The steps that the caller is waiting for. They are sampled even if fewer are allowed."""
    version: int
    """The current weights version."""
    steps_per_version: float
    """The steps that the caller usually takes between two broadcasts."""
    slack: int = 0
    """How many versions older than `allowed` implies a row may be. An aggregation actor gets it from the learner."""

    def oldest_useful(self, coming: float) -> int:
        """The oldest version that can still be delivered, if `coming` steps are ahead of it."""
        broadcasts_to_spare = int(max(self.allowed - coming, 0) // max(self.steps_per_version, 1))
        return max(self.version - broadcasts_to_spare - self.slack, 0)


class Source(Protocol):
    """Where fragments come from. One thread at a time calls these, but any may call `awaited` and `spans`."""

    def request(self, demand: Demand | None) -> None:
        """Sends as many requests as the bounds allow. `demand` is None without a lag bound."""

    def poll(self, timeout: float) -> Report:
        """What has come in, after waiting up to `timeout` for anything."""

    def awaited(self) -> Mapping[str, int]:
        """The workers that owe an answer, each with the lowest version that it may send.

        That is NEVER_STALE for a worker that no batch should wait for.
        """

    def spans(self, start: float, end: float) -> Mapping[int, list[Span]]:
        """By worker index, the stages between two values of `time.time()`. It waits for the workers to answer."""

    def close(self) -> None: ...


class RemoteSource(Source):
    """A source whose workers are Ray actors. The engine uses it from a thread of its own."""

    @abstractmethod
    def wake(self) -> None:
        """Ends the wait of a `poll`. Any thread may call it."""

    @abstractmethod
    def check_health(self) -> None:
        """Raises if Ray is lost. Any thread may call it."""

    @abstractmethod
    def settle(self) -> None:
        """Waits until each request in flight has been served. The answers stay for `poll`."""


class Waker:
    """Wakes a thread that waits in a selector. Any thread may `wake`, and it is then readable until `clear`."""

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
        """Check for work after this call and not before, since a `wake` during the call may be lost."""
        with suppress(BlockingIOError):
            self._reader.recv(4096)
        self._is_set = False

    def close(self) -> None:
        self._writer.close()
        self._reader.close()
