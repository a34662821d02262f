"""From a source to a bounded queue of decoded batches, in a thread of its own or in the caller's."""

import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TypeVar

from headrace.aggregator.assembly import Assembler, Plan, decode
from headrace.aggregator.config import AggregatorConfig
from headrace.aggregator.ledger import Ledger
from headrace.aggregator.pacing import Pacer
from headrace.core.buffers import BufferPool
from headrace.core.errors import ClosedError, SampleTimeoutError
from headrace.core.fragment import Selection, fresh_steps
from headrace.core.interfaces import Batch, Demand, Source
from headrace.core.nest import Nest
from headrace.core.report import Report
from headrace.replay.admission import Receipt
from headrace.replay.mixer import ReplayMixer

T = TypeVar("T")

_TICK_S = 0.05
_PACED_TICK_S = 0.002
_JOIN_S = 10.0


@dataclass(eq=False)
class _Queued:
    plan: Plan
    batch: Batch | None = None
    """None while it is being decoded."""


class Prefetcher:
    """`lock` guards the assembler, the queue and the ledger. Waiting for Ray and decoding happen outside it.

    A queued batch keeps its plan, because a broadcast may make its rows too old before it is delivered.
    """

    def __init__(
        self,
        source: Source,
        config: AggregatorConfig,
        mixer: ReplayMixer | None,
        ledger: Ledger,
        version: int,
        threaded: bool,
        on_receipt: Callable[[Receipt], None] | None,
    ) -> None:
        self.lock = threading.Condition()
        self._source = source
        self.ledger = ledger
        self.version = version
        self.assembler = Assembler(config.train_batch_size, mixer, self._drop)
        self.connector_updates: list[Mapping[str, Nest]] = []
        self.error: BaseException | None = None
        self.closed = False
        self._why_closed = ""
        self._config, self._on_receipt = config, on_receipt
        self._queue: deque[_Queued] = deque()
        self._memory = BufferPool()
        self._calls: deque[Callable[[], None]] = deque()
        self._pacer: Pacer | None = None
        self._wanted = False
        """Whether the caller has asked for a batch that it has not yet got."""
        self._polled = 0.0
        self._driving = threading.RLock()
        self._thread = threading.Thread(target=self._run, name="headrace-prefetch", daemon=True) if threaded else None

    def start(self, expected_steps_per_version: int) -> None:
        if (bound := self._config.max_policy_lag) is not None:
            self._pacer = Pacer(bound, expected_steps_per_version, self.ledger.counts["num_steps_delivered"])
        if self._thread:
            self._thread.start()

    def advance(self, version: int) -> None:
        """Call it with the lock held, once that version is published."""
        self.version = version
        if self._pacer:
            self._pacer.note_broadcast(self.ledger.counts["num_steps_delivered"])
            oldest = self._oldest_allowed()
            if self.assembler.holds_older_than(oldest) or any(q.plan.has_older_than(oldest) for q in self._queue):
                self.unplan()
            self.lock.notify_all()

    def _demand(self) -> Demand | None:
        if self._pacer is None:
            return None
        with self.lock:
            needed = self.assembler.fresh_steps_needed if self._wanted and not self._queue else 0
            return self._pacer.demand(self.version, self.ledger.counts["num_steps_delivered"], self._held(), needed)

    def _held(self) -> int:
        return self.assembler.fresh_steps + sum([fresh_steps(queued.plan.selections) for queued in self._queue])

    def _drop(self, selection: Selection) -> None:
        self.ledger.drop_stale(selection, self.version)
        self._settle([selection], delivered=False)

    def _settle(self, selections: Sequence[Selection], delivered: bool) -> None:
        if self._on_receipt:
            for selection in selections:
                if not selection.replayed:
                    self._on_receipt(Receipt.of(selection, delivered))

    def _oldest_allowed(self) -> int:
        bound = self._config.max_policy_lag
        return 0 if bound is None else self.version - bound

    def _run(self) -> None:
        while not self.closed:
            while self._calls:
                self._calls.popleft()()
            if self._step(self._config.max_queued_batches):
                continue
            with self.lock:
                room = self.error is None and len(self._queue) < self._config.max_queued_batches
                if not (room or self.closed or self._calls):
                    self.lock.wait(_TICK_S)

    def _step(self, wanted: int) -> bool:
        """Queues what can be queued, then fetches. Returns whether it was short of fragments."""
        try:
            hungry = self._assemble(wanted) and self.error is None
            if hungry:
                self._source.request(demand := self._demand())
                if demand and self._thread:
                    return self._paced_poll(demand)
            if hungry or (self._thread and self.error is None and self._idle_for_a_tick()):
                self.absorb(self._source.poll(_TICK_S if hungry else 0))
            return hungry
        except Exception as error:
            with self.lock:
                self.error = self.error or error
                self.lock.notify_all()
            return False

    def _paced_poll(self, asked: Demand) -> bool:
        """The caller may allow more at any moment, and cannot wake a thread that waits in the source."""
        if not self._source.is_idle():
            self.absorb(self._source.poll(_PACED_TICK_S))
            return True
        with self.lock:
            self.lock.wait_for(lambda: self.closed or self._calls or self._demand() != asked, _TICK_S)
        if self._idle_for_a_tick():
            self.absorb(self._source.poll(0))
        return True

    def _idle_for_a_tick(self) -> bool:
        """With a full queue nothing is asked for, but faults are still noticed."""
        now = time.monotonic()
        due = now - self._polled > _TICK_S
        self._polled = now if due else self._polled
        return due

    def _assemble(self, wanted: int) -> bool:
        while True:
            with self.lock:
                if self.closed or len(self._queue) >= wanted:
                    return False
                plan = self.assembler.plan(self._oldest_allowed())
                if plan is None:
                    return True
                queued = _Queued(plan)
                self._queue.append(queued)
            try:
                queued.batch = decode(plan.selections, self._memory.empty, self.assembler.layouts)
            finally:
                with self.lock:
                    if queued.batch is None and queued in self._queue:
                        # An interrupt must lose nothing.
                        self.assembler.put_back([self._queue.pop().plan])
                    self.lock.notify_all()

    def absorb(self, report: Report) -> None:
        with self.lock:
            if self.closed:
                return
            self.ledger.note(report)
            self.connector_updates += report.connector_updates
            for index, fragment in enumerate(report.fragments):
                try:
                    self.assembler.add(fragment)
                except Exception:
                    refused = sum(fresh_steps(fragment.selections) for fragment in report.fragments[index:])
                    self.ledger.counts["num_steps_dropped"] += refused
                    raise
        if report.error:
            raise report.error

    def take(self, timeout: float | None, *, only_if_ready: bool = False) -> Batch | None:
        """Hands over the next batch. With `only_if_ready`, None instead of waiting for workers."""
        began = time.monotonic()
        tried = False
        while True:
            with self.lock:
                self.check_open()
                if (batch := self._deliver(began)) is not None:
                    break
                if self._pacer and not (self._wanted or only_if_ready):
                    self._wanted = True
                    self.lock.notify_all()
                if self.error and not self._queue and tried:
                    raise self.error
                if only_if_ready and not self._queue and (tried or self._thread):
                    return None
                left = _TICK_S if timeout is None else began + timeout - time.monotonic()
                if left <= 0 and (tried or self._thread):
                    self.ledger.note_wait(time.monotonic() - began)
                    waiting = "; ".join(self._source.waiting_for()) or "no worker"
                    raise SampleTimeoutError(f"No train batch was ready in {timeout:g} s. Waiting for {waiting}.")
                if self._thread:
                    self.lock.wait(min(left, _TICK_S))
            if not self._thread:
                with self._driving:
                    if not only_if_ready:
                        self._step(1)
                    self._assemble(1)
            tried = True
        if not self._thread and self.error is None:
            with self._driving:
                self._source.request(self._demand())  # The workers sample while the caller learns.
        return batch

    def example(self) -> Selection:
        """Unrolls of the live stream, to show which columns it has. It waits for some, and delivers none."""
        deadline = time.monotonic() + self._config.worker_start_timeout_s + self._config.sample_timeout_s
        while (example := self.assembler.example) is None:
            self.check_open()
            self._wanted = True
            if self.error:
                raise self.error
            if time.monotonic() > deadline:
                raise SampleTimeoutError(f"No fragment came. Waiting for {'; '.join(self._source.waiting_for())}.")
            if self._thread:
                time.sleep(_TICK_S)
            else:
                with self._driving:
                    self._step(1)
        return example

    def _deliver(self, began: float) -> Batch | None:
        if not self._queue or self._queue[0].batch is None:
            return None
        plan = self._queue[0].plan
        self._wanted = False
        self.ledger.deliver(plan.selections, self.version, time.monotonic() - began)
        self._settle(plan.selections, delivered=True)
        self.lock.notify_all()
        return self._queue.popleft().batch

    def unplan(self) -> None:
        """Takes the queued batches apart. Call it with the lock held."""
        self.assembler.put_back([queued.plan for queued in self._queue])
        self._queue.clear()
        self.lock.notify_all()

    def call(self, function: Callable[[], T]) -> T:
        """Runs `function` where it may use the source."""
        future: Future[T] = Future()

        def run() -> None:
            try:
                self.check_open()
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)

        with self.lock:
            self.check_open()
            running = self._thread and self._thread.is_alive()
            if running:
                self._calls.append(run)
                self.lock.notify_all()
        if running:
            return future.result(timeout=self._config.worker_start_timeout_s + self._config.sample_timeout_s)
        with self._driving:
            return function()

    def check_open(self) -> None:
        if self.closed:
            raise ClosedError(self._why_closed)

    def stats(self) -> dict[str, float]:
        with self.lock:
            stats, mixer = self.ledger.stats(), self.assembler.mixer
            stats["num_steps_buffered"] += self._held()
            stats["replay_bytes"] += mixer.ring.nbytes if mixer else 0
            return stats | {"weights_version": self.version}

    def close(self, why: str = "This aggregator is closed.") -> None:
        with self.lock:
            if self.closed:
                return
            self.closed, self._why_closed = True, why
            self.ledger.counts["num_steps_dropped"] += int(self.stats()["num_steps_buffered"])
            self.assembler, self._on_receipt = Assembler(self._config.train_batch_size), None
            self.ledger.close()
            self._queue.clear()
            self.lock.notify_all()
        if self._thread and self._thread.is_alive():
            self._thread.join(_JOIN_S)
        while self._calls:
            self._calls.popleft()()
        self._memory.clear()
        self._source.close()
