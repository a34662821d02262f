"""Requests over the local channel: the server's end, and a worker's.

A worker has at most one request unanswered, which bounds what either end holds. An answer is a pickle: of what the
request asked for, or of a Refusal.
"""

import pickle
import select
import time
import traceback
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from headrace.cluster.channel import ChannelAddress, Connection, Listener
from headrace.workers.inference.batcher import Job

T = TypeVar("T")

_LONGEST_POLL_S = 3600.0  # The system call takes no more than some weeks.


class Refusal(NamedTuple):
    traceback: str


class LocalInbox(Generic[T]):
    """`read` checks a request, and gives its rows and its job's content. `write` makes the answer once that has run."""

    def __init__(self, read: Callable[[memoryview], tuple[int, T]], write: Callable[[T], bytes]) -> None:
        """Raises OSError where there can be no channel."""
        self._read, self._write = read, write
        self.num_requests = self.num_errors = 0
        with ExitStack() as on_failure:
            self._listener = Listener()
            on_failure.callback(self._listener.close)
            self.address = self._listener.address
            self._waker = Connection.to(self.address)
            on_failure.pop_all()

    def poll(self, timeout_s: float) -> list[Job[T]]:
        jobs = []
        for connection, message in self._listener.poll(min(timeout_s, _LONGEST_POLL_S)):
            if not message:
                continue
            try:
                rows, request = self._read(message)
            except Exception as error:
                self._refuse(connection, error)
            else:
                jobs.append(Job(rows, request, partial(self._answer, connection, request)))
        return jobs

    def _answer(self, connection: Connection, request: T, failure: Exception | None) -> None:
        self.num_requests += 1
        try:
            if failure:
                raise failure
            connection.send(self._write(request))
        except Exception as error:
            self._refuse(connection, error)

    def _refuse(self, connection: Connection, error: Exception) -> None:
        self.num_errors += 1
        connection.send(pickle.dumps(Refusal("".join(traceback.format_exception(error)))))

    def wake(self) -> None:
        self._waker.send(b"")

    def close(self) -> None:
        self._waker.close()
        self._listener.close()


class LocalCaller:
    def __init__(self, address: ChannelAddress) -> None:
        """Raises OSError if the server is out of reach."""
        self._connection = Connection.to(address)
        self.close = weakref.finalize(self, self._connection.close)
        self._readable = select.poll()
        self._readable.register(self._connection, select.POLLIN)

    def call(self, request: bytes, timeout_s: float) -> memoryview:
        """Raises EOFError if the server hangs up, or TimeoutError. After any error, all that is left is to close."""
        deadline = time.monotonic() + timeout_s
        self._connection.send(request)
        while True:
            left = max(deadline - time.monotonic(), 0)
            if self._readable.poll(1000 * min(left, _LONGEST_POLL_S)):
                if answers := self._connection.receive():
                    return answers[0]
            elif not left:
                raise TimeoutError(f"No answer came in {timeout_s:g} s.")
