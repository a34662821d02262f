"""TaskPool: the requests in flight, by worker."""

from collections.abc import Collection, Hashable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Generic, TypeAlias

import ray
from typing_extensions import TypeVar

from headrace.core.checks import real_number, whole_number
from headrace.core.errors import OptionError, SampleTimeoutError

W = TypeVar("W", bound=Hashable, default=Any)
R = TypeVar("R", bound=Hashable, default=Any)
if TYPE_CHECKING:
    Ref: TypeAlias = ray.ObjectRef[Any]
else:
    Ref = ray.ObjectRef


class TaskPool(Generic[W, R]):
    """Tracks the Ray object refs of requests in flight, by worker, for a sampling loop of your own.

    A request leaves the pool at the moment it is yielded, so a loop may stop anywhere and lose nothing. A worker is any
    hashable value, such as an actor's handle. Use a pool from one thread at a time.

        for worker, ref in pool.completed_prefetch(blocking_wait=True):
            use(ray.get(ref))
            pool.add(worker, worker.sample.remote())

    Args:
        max_in_flight_per_worker: The most requests that `add` accepts for one worker. None sets no bound.
    """

    def __init__(self, max_in_flight_per_worker: int | None = None) -> None:
        if max_in_flight_per_worker is not None:
            whole_number("max_in_flight_per_worker", max_in_flight_per_worker)
        self._bound = max_in_flight_per_worker
        self._workers: dict[R, W] = {}
        self._refs: dict[W, list[R]] = {}

    @property
    def count(self) -> int:
        """How many requests the pool holds: those that were added, and not yet yielded or removed."""
        return len(self._workers)

    def count_of(self, worker: W) -> int:
        """How many requests the pool holds for this worker; 0 for one that it does not know."""
        return len(self._refs.get(worker, ()))

    def workers(self) -> list[W]:
        """The workers that have a request in the pool, the one with the oldest request first."""
        return list(dict.fromkeys(self._workers.values()))

    def requests(self) -> list[R]:
        """The refs in the pool, oldest first."""
        return list(self._workers)

    def requests_of(self, worker: W) -> list[R]:
        """This worker's refs, oldest first."""
        return list(self._refs.get(worker, ()))

    def oldest(self, worker: W) -> R:
        """The ref of the worker's oldest request, which stays in the pool. Raises KeyError if it has none."""
        return self._refs[worker][0]

    def add(self, worker: W, ref: R) -> None:
        """Tracks `ref` as the worker's newest request.

        Raises:
            OptionError: The ref is in the pool already, or the worker has `max_in_flight_per_worker` requests.
        """
        if ref in self._workers:
            raise OptionError(f"{ref} is in the pool already.")
        if self._bound is not None and self.count_of(worker) >= self._bound:
            raise OptionError(f"{worker} has max_in_flight_per_worker={self._bound} requests in flight already.")
        self._workers[ref] = worker
        self._refs.setdefault(worker, []).append(ref)

    def remove(self, ref: R) -> W:
        """Forgets a request without cancelling it, and returns its worker. Raises KeyError for an unknown one."""
        worker = self._workers.pop(ref)
        self._refs[worker].remove(ref)
        if not self._refs[worker]:
            del self._refs[worker]
        return worker

    def completed(self, blocking_wait: bool = False, timeout: float = 180.0) -> Iterator[tuple[W, R]]:
        """Yields `(worker, ref)` for each request that has finished or failed, oldest first, and removes it.

        `ray.get(ref)` gives the result, or raises the request's error. An empty pool yields nothing, and never waits.

        Args:
            blocking_wait: Whether to wait for one request, if none has finished.
            timeout: The longest such wait, in seconds.

        Raises:
            SampleTimeoutError: The wait ran out. The requests stay in the pool.
        """
        return self._yield(blocking_wait, timeout, fetch=False, max_yield=None)

    def completed_prefetch(
        self, blocking_wait: bool = False, max_yield: int = 999, timeout: float = 180.0
    ) -> Iterator[tuple[W, R]]:
        """As `completed`, but it has results fetched to this node, and yields a request only once its result is here.

        It yields at most `max_yield` requests. The others stay in the pool.
        """
        return self._yield(blocking_wait, timeout, fetch=True, max_yield=whole_number("max_yield", max_yield))

    def _yield(self, blocking: bool, timeout: float, fetch: bool, max_yield: int | None) -> Iterator[tuple[W, R]]:
        finished = ready(self._workers, real_number("timeout", timeout) if blocking else 0, fetch)
        if blocking and self._workers and not finished:
            raise SampleTimeoutError(f"No request finished in {timeout} s. Waiting for {list(self._refs)}.")
        for ref in finished[:max_yield]:
            if ref in self._workers:
                yield self.remove(ref), ref

    def reset_workers(self, workers: Iterable[W]) -> None:
        """Forgets the requests of every worker but these, without cancelling them."""
        kept = set(workers)
        for ref in [ref for ref, worker in self._workers.items() if worker not in kept]:
            self.remove(ref)


def ready(refs: Collection[R], timeout: float = 0, fetch: bool = True) -> list[R]:
    """All that have finished or failed; if there is none, the first to do so within `timeout`."""
    if not refs:
        return []
    listed: list[Any] = list(refs)
    found: list[Any]
    found, _ = ray.wait(listed, num_returns=len(refs), timeout=0, fetch_local=fetch)
    if not found and timeout:
        found, _ = ray.wait(listed, timeout=timeout, fetch_local=fetch)
    return found
