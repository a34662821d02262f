"""Moves fragments from a source into the queue of batches, and has the caller wait for them."""

import copy
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from headrace.aggregator.batch_queue import BatchQueue, Queued
from headrace.aggregator.config import AggregatorConfig
from headrace.core.errors import SampleTimeoutError
from headrace.core.fragment import Selection
from headrace.core.interfaces import Demand, Source
from headrace.core.interrupts import held

T = TypeVar("T")

_TICK_S = 0.05
_PACED_TICK_S = 0.002
_JOIN_S = 10.0


class Prefetcher:
    """With actors it works on a thread of its own, so that no call into Ray can hold up the caller.

    In a deterministic run, and without actors, it works only on the batch that the caller is waiting for.
    Call its methods with interrupts `held`.
    """

    def __init__(self, source: Source, queue: BatchQueue, config: AggregatorConfig, has_actors: bool) -> None:
        self.error: BaseException | None = None
        self._source, self._queue, self._config = source, queue, config
        self._ahead = has_actors and not config.deterministic
        self._exhausted = False
        """Whether all that came before the error has been made into batches."""
        self._calls: deque[Callable[[], None]] = deque()
        self._polled = 0.0
        self._driving = threading.RLock()
        self._thread = threading.Thread(target=self._run, name="headrace-prefetch", daemon=True) if has_actors else None

    def start(self) -> None:
        self._queue.depth = self._config.max_queued_batches if self._ahead else 0
        if self._thread:
            self._thread.start()

    def _run(self) -> None:
        queue = self._queue
        while not queue.closed:
            while self._calls:
                self._calls.popleft()()
            if self._step():
                continue
            with queue.lock:
                room = not self._exhausted and len(queue) < queue.depth
                if not (room or queue.closed or self._calls):
                    queue.lock.wait(_TICK_S)

    def _step(self, at_least: int = 0) -> bool:
        """Queues what can be queued, then fetches. Returns whether there is more to do at once."""
        queue = self._queue
        try:
            needs_more = queue.assemble(at_least)
            if self.error:
                return self._fail(self.error) if needs_more else False
            if needs_more:
                self._source.request(demand := queue.demand())
                if demand and self._ahead:
                    return self._paced_poll(demand)
            if needs_more or (self._ahead and self._idle_for_a_tick()):
                queue.absorb(self._source.poll(_TICK_S if needs_more else 0))
            return needs_more
        except Exception as error:
            return self._fail(error)

    def _fail(self, error: BaseException) -> bool:
        """The first call allows one more step, for what came before the error. Returns whether this was the first."""
        with self._queue.lock:
            self.error, self._exhausted = self.error or error, self.error is not None
            self._queue.lock.notify_all()
            return not self._exhausted

    def clear_error(self) -> None:
        self.error, self._exhausted = None, False

    def _paced_poll(self, asked: Demand) -> bool:
        """The caller may allow more at any moment, and cannot wake a thread that waits in the source."""
        queue = self._queue
        if not self._source.is_idle():
            queue.absorb(self._source.poll(_PACED_TICK_S))
            return True
        with queue.lock:
            queue.lock.wait_for(lambda: queue.closed or self._calls or queue.demand() != asked, _TICK_S)
        if self._idle_for_a_tick():
            queue.absorb(self._source.poll(0))
        return True

    def _idle_for_a_tick(self) -> bool:
        """With a full queue nothing is asked for, but faults are still noticed."""
        now = time.monotonic()
        due = now - self._polled > _TICK_S
        self._polled = now if due else self._polled
        return due

    def _check(self) -> None:
        self._queue.check_open()
        self._source.check()

    def _raise_if_failed(self) -> None:
        if self.error and self._exhausted and not len(self._queue):
            # A copy, since the caller's frames in its traceback would keep the stream from being collected.
            raise copy.copy(self.error).with_traceback(self.error.__traceback__) from self.error.__cause__

    def take(self, timeout: float | None, asked_at: float) -> Queued:
        """Counts the next batch as delivered. Call `sample_ahead` afterwards."""
        queue, tried = self._queue, self._thread is not None
        while True:
            held.deliver()
            with queue.lock:
                self._check()
                queue.ledger.backlog.raise_if_overdue()
                if taken := queue.deliver(asked_at):
                    queue.depth *= self._ahead
                    return taken
                if not (queue.wanted and queue.depth):
                    queue.wanted, queue.depth = True, queue.depth or 1
                    queue.lock.notify_all()
                self._raise_if_failed()
                left = _TICK_S if timeout is None else asked_at + timeout - time.monotonic()
                if left <= 0 and tried and not self.error:
                    queue.ledger.note_wait(time.monotonic() - asked_at)
                    raise SampleTimeoutError(f"No train batch was ready in {timeout:g} s. {self._awaited()}")
                if self._thread:
                    queue.lock.wait(_TICK_S if self.error else min(left, _TICK_S))
                    continue
            with self._driving:
                self._step()
                queue.assemble()
            tried = True

    def _awaited(self) -> str:
        outages = [f"storage. {outage.reason}" for outage in self._queue.ledger.backlog.outages.values()]
        return "Waiting for " + (outages[0] if outages else f"{'; '.join(self._source.waiting_for()) or 'no worker'}.")

    def is_ready(self) -> bool:
        """Whether `take` would wait for no worker."""
        if not self._ahead:
            self.call(lambda: self._queue.assemble(1))
        return bool(len(self._queue) or self._queue.unclaimed)

    def sample_ahead(self) -> None:
        """So that the workers sample while the caller learns."""
        if not self._ahead and self.error is None:
            self.call(lambda: self._source.request(self._queue.demand()))

    def example(self) -> Selection:
        """Unrolls of the live stream, to show which columns it has. It waits for some, and delivers none."""
        deadline = time.monotonic() + self._config.worker_start_timeout_s + self._config.sample_timeout_s
        while (example := self._queue.assembler.example) is None:
            held.deliver()
            self._check()
            self._queue.wanted = True
            if self.error:
                raise self.error
            if time.monotonic() > deadline:
                raise SampleTimeoutError(f"No fragment came. {self._awaited()}")
            if self._ahead:
                time.sleep(_TICK_S)
            else:
                self.call(lambda: self._step(1))
        return example

    def call(self, function: Callable[[], T]) -> T:
        """Runs `function` where it may use the source."""
        queue = self._queue
        queue.check_open()
        if not (self._thread and self._thread.is_alive()):
            with self._driving:
                return function()
        future: Future[T] = Future()

        def run() -> None:
            try:
                queue.check_open()
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)

        with queue.lock:
            self._calls.append(run)
            queue.lock.notify_all()
        requests = self._config.max_sample_requests_in_flight_per_worker
        timeout_s = self._config.worker_start_timeout_s + requests * self._config.sample_timeout_s
        deadline = time.monotonic() + timeout_s
        while not wait([future], _TICK_S).done:
            self._check()
            if time.monotonic() > deadline:
                raise SampleTimeoutError(f"The stream's own thread was busy for {timeout_s:g} s. {self._awaited()}")
        return future.result()

    def close(self, why: str = "This aggregator is closed.") -> None:
        with held:
            if not self._queue.close(why):
                return
            if self._thread and self._thread.is_alive():
                self._thread.join(_JOIN_S)
            self._queue.free_memory()
            self._source.close()
