"""Gathers the requests of many threads into batches for one."""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from headrace.core.errors import ClosedError, ResourceError

T = TypeVar("T")

_SHORTEST_WAIT_S, _LONGEST_WAIT_S = 0.005, 0.05


@dataclass(eq=False)
class Job(Generic[T]):
    rows: int
    request: T
    answer: Future[None] = field(default_factory=Future)
    queued_at: float = field(default_factory=time.monotonic)


class Batcher(Generic[T]):
    """Calls `run(jobs)` once there are `max_rows` rows or `num_callers` jobs, or after waiting `max_wait_s` for them.

    `run` answers each job. A job is never split, so one above `max_rows` runs alone. Callers that stayed away during
    the last batch are not waited for, so that an idle one costs the others one wait, and not one a step.

    With `max_wait_s=None` it waits as long as the last batch took, which is about what a latecomer's own would cost.
    """

    def __init__(
        self,
        run: Callable[[list[Job[T]]], None],
        max_rows: int,
        num_callers: int | None,
        max_wait_s: float | None,
        max_queued: int,
    ) -> None:
        self._run = run
        self._max_rows, self._max_wait_s, self._max_queued = max_rows, max_wait_s, max_queued
        self._num_callers = num_callers
        self._expected = num_callers or max_queued
        self._lock = threading.Condition()
        self._queue: deque[Job[T]] = deque()
        self._running: list[Job[T]] = []
        self.closed = False
        self._thread = threading.Thread(target=self._serve, name="headrace-inference", daemon=True)
        self._thread.start()

    def submit(self, rows: int, request: T, timeout_s: float) -> None:
        job = Job(rows, request)
        with self._lock:
            if not self._lock.wait_for(lambda: self.closed or len(self._queue) < self._max_queued, timeout_s):
                raise ResourceError(f"The server's queue stayed at max_queued_requests for {timeout_s:g} s.")
            if self.closed:
                raise ClosedError("The inference server is shut down.")
            self._queue.append(job)
            self._lock.notify_all()
        try:
            job.answer.exception(timeout_s)
        except TimeoutError:
            raise ResourceError(f"The inference server gave no answer in timeout_s={timeout_s:g}.") from None
        job.answer.result()

    def answer(self, job: Job[T], error: Exception | None = None) -> None:
        with self._lock:
            if not job.answer.done():  # Else the shutdown has failed it.
                job.answer.set_exception(error) if error else job.answer.set_result(None)

    def _full(self) -> bool:
        rows = sum(job.rows for job in self._queue)
        return self.closed or rows >= self._max_rows or len(self._queue) >= min(self._expected, self._max_queued)

    def _serve(self) -> None:
        took_s = 0.0
        while True:
            with self._lock:
                while not self._lock.wait_for(lambda: self._queue or self.closed, 1.0):
                    pass
                if self._queue:
                    adapted = min(max(took_s, _SHORTEST_WAIT_S), _LONGEST_WAIT_S)
                    self._lock.wait_for(self._full, adapted if self._max_wait_s is None else self._max_wait_s)
                if self.closed:
                    return
                jobs = self._running = [self._queue.popleft()]
                rows = jobs[0].rows
                while self._queue and (rows := rows + self._queue[0].rows) <= self._max_rows:
                    jobs.append(self._queue.popleft())
                self._lock.notify_all()
            began = time.monotonic()
            try:
                self._run(jobs)
            except Exception as error:
                for job in jobs:
                    self.answer(job, error)
            took_s = time.monotonic() - began
            with self._lock:
                self._running = []
                if self._num_callers:
                    self._expected = min(len(jobs) + len(self._queue), self._num_callers)

    def close(self, timeout_s: float = 5.0) -> None:
        with self._lock:
            self.closed = True
            for job in (*self._running, *self._queue):
                self.answer(job, ClosedError("The inference server was shut down while this call waited."))
            self._queue.clear()
            self._lock.notify_all()
        self._thread.join(timeout_s)
