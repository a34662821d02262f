"""Gathers the requests of many threads, and of an inbox, into batches for one thread."""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Generic, Protocol, TypeVar

from headrace.core.errors import ClosedError, ResourceError

T = TypeVar("T")

_SHORTEST_WAIT_S, _LONGEST_WAIT_S = 0.005, 0.05
_IDLE_S = 1.0


@dataclass(eq=False, slots=True)
class Job(Generic[T]):
    rows: int
    request: T
    answer: Callable[[Exception | None], None]
    """Is called once, with the error if the job's whole batch failed. It must not wait."""
    queued_at: float = field(default_factory=time.monotonic)


class Inbox(Protocol[T]):
    """Jobs that the batcher's own thread reads, which spares them two hand-overs between threads."""

    def poll(self, timeout_s: float) -> list[Job[T]]: ...

    def wake(self) -> None:
        """Ends the present `poll`, or else the next. Any thread may call it."""

    def close(self) -> None: ...


class Batcher(Generic[T]):
    """Calls `run(jobs)` once there are `max_rows` rows or `num_callers` jobs, or after waiting `max_wait_s` for them.

    A job is never split, so one above `max_rows` runs alone. Callers that stayed away during the last batch are not
    waited for, so that an idle one costs the others one wait, and not one a step.

    With `max_wait_s=None` it waits as long as the last batch took, which is about what a latecomer's own would cost.
    """

    def __init__(
        self,
        run: Callable[[list[Job[T]]], None],
        max_rows: int,
        num_callers: int | None,
        max_wait_s: float | None,
        max_queued: int,
        inbox: Inbox[T] | None = None,
    ) -> None:
        self._run, self._inbox = run, inbox
        self._max_rows, self._max_wait_s, self._max_queued = max_rows, max_wait_s, max_queued
        self._num_callers = num_callers
        self._expected = num_callers or max_queued
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._queue: deque[Job[T]] = deque()
        self._running: list[Job[T]] = []
        self._polling = self.closed = False
        self._thread = threading.Thread(target=self._serve, name="headrace-inference", daemon=True)
        self._thread.start()

    def submit(self, rows: int, request: T, timeout_s: float) -> None:
        outcome: SimpleQueue[Exception | None] = SimpleQueue()
        job = Job(rows, request, outcome.put)
        with self._lock:
            if not self._changed.wait_for(lambda: self.closed or len(self._queue) < self._max_queued, timeout_s):
                raise ResourceError(f"The server's queue stayed at max_queued_requests for {timeout_s:g} s.")
            if self.closed:
                raise ClosedError("The inference server is shut down.")
            self._queue.append(job)
            if len(self._queue) == 1 or self._full():
                self._wake()
        try:
            error = outcome.get(timeout=timeout_s)
        except Empty:
            raise ResourceError(f"The inference server gave no answer in timeout_s={timeout_s:g}.") from None
        if error:
            raise error

    def _wake(self) -> None:
        self._changed.notify_all()
        if self._inbox and self._polling:
            self._polling = False
            self._inbox.wake()

    def _wait(self, timeout_s: float) -> None:
        """Lets go of the lock until more jobs may have come."""
        if self._inbox is None:
            self._changed.wait(timeout_s)
            return
        self._polling = timeout_s > 0
        self._lock.release()
        try:
            jobs = self._inbox.poll(timeout_s)
        finally:
            self._lock.acquire()
        self._polling = False
        self._queue += jobs

    def _full(self) -> bool:
        if self.closed or len(self._queue) >= min(self._expected, self._max_queued):
            return True
        return sum([job.rows for job in self._queue]) >= self._max_rows

    def _gather(self, wait_s: float) -> list[Job[T]]:
        """The next batch. It is empty once closed."""
        while not (self._queue or self.closed):
            self._wait(_IDLE_S)
        deadline = time.monotonic() + wait_s
        while not self._full() and (left := deadline - time.monotonic()) > 0:
            self._wait(left)
        if self.closed:
            return []
        jobs = self._running = [self._queue.popleft()]
        rows = jobs[0].rows
        while self._queue and (rows := rows + self._queue[0].rows) <= self._max_rows:
            jobs.append(self._queue.popleft())
        self._changed.notify_all()
        return jobs

    def _finish(self) -> list[Job[T]]:
        """The jobs to answer: none if the shutdown has failed them."""
        # Before any answer leaves, or a caller that is quick to come back would count twice.
        if self._inbox and not self.closed and len(self._running) + len(self._queue) != self._num_callers:
            self._wait(0)
        jobs, self._running = self._running, []
        if self._num_callers:
            self._expected = min(len(jobs) + len(self._queue), self._num_callers)
        return jobs

    def _serve(self) -> None:
        took_s = 0.0
        while True:
            adapted = min(max(took_s, _SHORTEST_WAIT_S), _LONGEST_WAIT_S)
            with self._lock:
                if not (jobs := self._gather(adapted if self._max_wait_s is None else self._max_wait_s)):
                    return
            began, failure = time.monotonic(), None
            try:
                self._run(jobs)
            except Exception as error:
                failure = error
            took_s = time.monotonic() - began
            with self._lock:
                jobs = self._finish()
            for job in jobs:
                job.answer(failure)

    def close(self, timeout_s: float = 5.0) -> None:
        with self._lock:
            self.closed = True
            jobs, self._running = [*self._running, *self._queue], []
            self._queue.clear()
            self._wake()
        for job in jobs:
            job.answer(ClosedError("The inference server was shut down while this call waited."))
        self._thread.join(timeout_s)
        if self._inbox:
            self._inbox.close()
