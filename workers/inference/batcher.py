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

_SHORTEST_WAIT_S = 0.0003
"""After a batch that took less than this, waiting for more callers costs more than running another batch."""
_LONGEST_WAIT_S = 0.05
_IDLE_S = 1.0


@dataclass(eq=False, slots=True)
class Job(Generic[T]):
    rows: int
    request: T
    answer: Callable[[Exception | None], None]
    """Is called once, with the error if the job's whole batch failed. It must not wait."""
    away_s: float = 0.0
    """How long its caller took from its last answer to this job, if that is known."""
    queued_at: float = field(default_factory=time.monotonic)


class Inbox(Protocol[T]):
    """A source of jobs that the batcher's own thread polls. That saves two thread switches for each job."""

    def poll(self, timeout_s: float) -> list[Job[T]]: ...

    def wake(self) -> None:
        """Ends the present `poll`, or else the next. Any thread may call it."""

    def close(self) -> None: ...


class Batcher(Generic[T]):
    """Calls `run(jobs)` once there are `max_rows` rows or all expected callers have come, or after `max_wait_s`.

    A job is never split, so one above `max_rows` runs alone. The expected callers are those that were seen during the
    last batch, so that an idle caller costs the others one wait, and not one at each step.

    With `max_wait_s=None` it waits only while that can pay. A latecomer would cost one more batch, so it waits at most
    as long as the last batch took, and only for callers that last came back within that time.
    """

    def __init__(
        self,
        run: Callable[[list[Job[T]]], None],
        max_rows: int,
        num_callers: int | None,
        max_wait_s: float | None,
        max_queued: int,
        inbox: Inbox[T] | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.closed = False
        self.failure: Exception | None = None
        """The error that ended the batcher's thread. Only the inbox can cause one."""
        self.busy_since: float | None = None
        """When the batch that is running now began."""
        self._run = run
        self._inbox = inbox
        self._clock = clock
        self._max_rows = max_rows
        self._max_wait_s = max_wait_s
        self._max_queued = max_queued
        self._num_callers = num_callers
        self._expected = num_callers or max_queued
        """How many jobs the next batch waits for."""
        self._wait_s = max_wait_s or 0.0
        """How long it waits for them."""
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._queue: deque[Job[T]] = deque()
        self._running: list[Job[T]] = []
        self._polling = False
        """Whether the thread is asleep in the inbox, where `_changed` cannot wake it."""
        self._thread = threading.Thread(target=self._serve, name="headrace-inference", daemon=True)
        self._thread.start()

    def submit(self, rows: int, request: T, timeout_s: float, away_s: float = 0.0) -> None:
        """Returns once the request's batch has run."""
        outcome: SimpleQueue[Exception | None] = SimpleQueue()
        job = Job(rows, request, outcome.put, away_s)
        with self._lock:
            if not self._changed.wait_for(lambda: self.closed or len(self._queue) < self._max_queued, timeout_s):
                raise ResourceError(f"The server's queue stayed at max_queued_requests for {timeout_s:g} s.")
            self.check_open()
            self._queue.append(job)
            if len(self._queue) == 1 or self._is_full():
                self._wake()
        try:
            error = outcome.get(timeout=timeout_s)
        except Empty:
            raise ResourceError(f"The inference server gave no answer in timeout_s={timeout_s:g}.") from None
        if error:
            raise error

    def check_open(self) -> None:
        if self.closed:
            raise ClosedError("The inference server is shut down.")

    def _wake(self) -> None:
        self._changed.notify_all()
        if self._inbox and self._polling:
            self._polling = False
            self._inbox.wake()

    def _wait(self, timeout_s: float) -> None:
        """Releases the lock, and waits until more jobs may have come."""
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

    def _is_full(self) -> bool:
        if self.closed or len(self._queue) >= min(self._expected, self._max_queued):
            return True
        return sum([job.rows for job in self._queue]) >= self._max_rows

    def _gather(self) -> list[Job[T]]:
        """The next batch. It is empty once closed."""
        while not (self._queue or self.closed):
            self._wait(_IDLE_S)
        if self._wait_s:
            deadline = time.monotonic() + self._wait_s
            while not self._is_full() and time.monotonic() < deadline:
                self._wait(max(deadline - time.monotonic(), 0))
        if self.closed:
            return []
        queue = self._queue
        if len(queue) >= self._max_queued:  # Callers may be waiting for room.
            self._changed.notify_all()
        jobs = [queue.popleft()]
        rows = jobs[0].rows
        while queue and rows + queue[0].rows <= self._max_rows:
            rows += queue[0].rows
            jobs.append(queue.popleft())
        self._running = jobs
        return jobs

    def _plan_next_wait(self, took_s: float) -> None:
        """Sets how long the next batch waits, and for how many callers.

        Call it before any answer is sent. Otherwise a caller that comes back quickly would count twice.
        """
        returning = self._running
        if self._max_wait_s is None:
            self._wait_s = 0.0 if took_s < _SHORTEST_WAIT_S else min(took_s, _LONGEST_WAIT_S)
            if not self._wait_s:
                return
            returning = [job for job in returning if job.away_s < self._wait_s]
        elif self._num_callers is None:
            return
        if self._inbox and not self.closed and len(self._running) + len(self._queue) != self._num_callers:
            self._wait(0)  # Count the callers that came during the batch.
        self._expected = min(len(returning) + len(self._queue), self._num_callers or self._max_queued)

    def _serve(self) -> None:
        try:
            self._run_batches()
        except Exception as error:
            self.failure = error

    def _run_batches(self) -> None:
        while True:
            with self._lock:
                jobs = self._gather()
            if not jobs:
                return
            began_at = self._clock()
            self.busy_since = began_at
            failure = None
            try:
                self._run(jobs)
            except Exception as error:
                failure = error
            self.busy_since = None
            with self._lock:
                self._plan_next_wait(self._clock() - began_at)
                jobs = self._running  # It is empty if `close` has answered them meanwhile.
                self._running = []
            for job in jobs:
                job.answer(failure)

    def close(self, timeout_s: float = 5.0) -> None:
        with self._lock:
            self.closed = True
            jobs = [*self._running, *self._queue]
            self._running = []
            self._queue.clear()
            self._wake()
        for job in jobs:
            job.answer(ClosedError("The inference server was shut down while this call waited."))
        self._thread.join(timeout_s)
        if self._inbox:
            self._inbox.close()
