"""TaskPool: the requests in flight, by worker."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import ray

from headrace.core.checks import real_number, whole_number
from headrace.core.errors import OptionError, SampleTimeoutError


class TaskPool:
    """Tracks Ray object refs, and never holds more than `max_in_flight_per_worker` for one worker.

    A request leaves the pool at the moment it is yielded, so a loop may stop anywhere and lose nothing.

        for worker, ref in pool.completed_prefetch(blocking_wait=True):
            use(ray.get(ref))
            pool.add(worker, worker.sample.remote())
    """

    def __init__(self, max_in_flight_per_worker: int | None = None) -> None:
        if max_in_flight_per_worker is not None:
            whole_number("max_in_flight_per_worker", max_in_flight_per_worker)
        self._bound = max_in_flight_per_worker
        self._workers: dict[Any, Hashable] = {}
        self._counts: Counter[Hashable] = Counter()

    @property
    def count(self) -> int:
        """The requests that were added and not yet yielded."""
        return len(self._workers)

    def add(self, worker: Hashable, ref: Any) -> None:
        if ref in self._workers:
            raise OptionError(f"{ref} is in the pool already.")
        if self._bound is not None and self._counts[worker] >= self._bound:
            raise OptionError(f"{worker} has max_in_flight_per_worker={self._bound} requests in flight already.")
        self._workers[ref] = worker
        self._counts[worker] += 1

    def completed(self, blocking_wait: bool = False, timeout: float = 180.0) -> Iterator[tuple[Any, Any]]:
        """Yields `(worker, ref)` for each request that has finished or failed, oldest first.

        With `blocking_wait` it first waits for one, and raises SampleTimeoutError after `timeout` seconds.
        """
        return self._yield(blocking_wait, timeout, fetch=False, max_yield=None)

    def completed_prefetch(
        self, blocking_wait: bool = False, max_yield: int = 999, timeout: float = 180.0
    ) -> Iterator[tuple[Any, Any]]:
        """As `completed`, but only once the result is on this node, and no more than `max_yield`."""
        return self._yield(blocking_wait, timeout, fetch=True, max_yield=whole_number("max_yield", max_yield))

    def _yield(self, blocking: bool, timeout: float, fetch: bool, max_yield: int | None) -> Iterator[tuple[Any, Any]]:
        ready = self._ready(real_number("timeout", timeout) if blocking else 0, fetch)
        if blocking and self._workers and not ready:
            raise SampleTimeoutError(f"No request finished in {timeout} s. Waiting for {list(self._counts)}.")
        for ref in ready[:max_yield]:
            if ref in self._workers:
                yield self._pop(ref), ref

    def _ready(self, timeout: float, fetch: bool = True) -> list[Any]:
        refs = list(self._workers)
        if not refs:
            return []
        ready, _ = ray.wait(refs, num_returns=len(refs), timeout=0, fetch_local=fetch)
        if not ready and timeout:
            ready, _ = ray.wait(refs, timeout=timeout, fetch_local=fetch)
        return ready

    def _pop(self, ref: Any) -> Hashable:
        worker = self._workers.pop(ref)
        self._counts[worker] -= 1
        if not self._counts[worker]:
            del self._counts[worker]
        return worker

    def reset_workers(self, workers: Iterable[Hashable]) -> None:
        """Forgets the requests of every worker but these."""
        kept = set(workers)
        for ref in [ref for ref, worker in self._workers.items() if worker not in kept]:
            self._pop(ref)
