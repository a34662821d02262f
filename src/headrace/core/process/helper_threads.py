"""Shares jobs that release the GIL, such as large copies, between the calling thread and a few helpers."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

Job = TypeVar("Job")

_MOST_THREADS = 4


class HelperThreads:
    """The helpers start when they are first needed. The calling thread works too, and never waits for one to start."""

    def __init__(self, name: str, num_threads: int | None = None) -> None:
        self.num_threads = num_threads or min(_usable_cores(), _MOST_THREADS)
        """It counts the calling thread."""
        self._executor = ThreadPoolExecutor(max(self.num_threads - 1, 1), name)

    def share(self, work: Callable[[Iterator[Job]], None], jobs: Iterable[Job], num_threads: int) -> None:
        """Calls `work` on so many threads, each with an iterator over some of the jobs. Returns once all are done."""
        waiting = deque(jobs)
        helpers = self._start(num_threads - 1, work, waiting)
        try:
            # The helpers take jobs from the other end, so that threads seldom write to the same pages.
            work(_until_empty(waiting.popleft))
        finally:
            waiting.clear()
            started = [helper for helper in helpers if not helper.cancel()]
            wait(started)
        for helper in started:
            helper.result()

    def _start(self, count: int, work: Callable[[Iterator[Job]], None], waiting: deque[Job]) -> list[Future[None]]:
        helpers = []
        for _ in range(count):
            try:
                helpers.append(self._executor.submit(work, _until_empty(waiting.pop)))
            except RuntimeError:
                # The main thread has ended, or the system has no thread to spare. The calling thread does the work.
                # The failed call may still be queued, and nobody would wait for it, so it must never run.
                self._executor.shutdown(cancel_futures=True)
                break
        return helpers

    def close(self) -> None:
        self._executor.shutdown()


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _until_empty(pop: Callable[[], Job]) -> Iterator[Job]:
    """Other threads pop from the same deque, so its length cannot be checked first."""
    while True:
        try:
            yield pop()
        except IndexError:
            return
