"""Moves fragments from a source into the queue of batches, and has the caller wait for them."""

import copy
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from contextlib import ExitStack
from typing import NamedTuple, TypeVar

from headrace.aggregator.batch_queue import BatchQueue, Queued
from headrace.aggregator.config import AggregatorConfig
from headrace.aggregator.decoding import Unpacker, decode
from headrace.aggregator.ledger import Ledger, LedgerState
from headrace.aggregator.profiling.advice import Setup
from headrace.aggregator.profiling.profile import Profiler
from headrace.aggregator.sources.source import Demand, RemoteSource, Source
from headrace.core.batch.episodes import Episodes
from headrace.core.codec.items import NEVER_STALE, Items
from headrace.core.errors import ClosedError, SampleTimeoutError
from headrace.core.interfaces import FleetSpec, PartKey, WeightsChannel
from headrace.core.nest import Nest
from headrace.core.process.interrupts import deferred_signals
from headrace.core.process.stages import BROADCAST, CALLER, DECODING, IDLE, WAITING, Span
from headrace.core.report import Report
from headrace.replay.ring import RingState

T = TypeVar("T")

# A waiting thread is woken for urgent news. The tick is for the rest: signals, time limits and the health of Ray.
_TICK_S = 0.05
_JOIN_S = 10.0


class Saved(NamedTuple):
    """All that an engine adds to a saved stream, from one instant."""

    version: int
    ledger: LedgerState
    ring: RingState | None
    unpopped: list[Episodes]


class Engine:
    """Owns the queue of batches, the lock that guards it, and the thread that fills it.

    With actors it has a thread, so that no call into Ray can hold up the caller. In a deterministic run, and without
    actors, it works only on the batch that the caller is waiting for. Call its methods inside `with deferred_signals:`.
    """

    def __init__(
        self,
        source: Source,
        weights: WeightsChannel,
        config: AggregatorConfig,
        ledger: Ledger,
        version: int,
        spec: FleetSpec,
        clock: Callable[[], float],
    ) -> None:
        """The engine closes `source` and `weights`."""
        self._source = source
        self._remote = source if isinstance(source, RemoteSource) else None
        self._weights = weights
        self._config = config
        self._clock = clock
        self._works_ahead = self._remote is not None and not config.deterministic
        self._unpacker = Unpacker()
        self.profiler = Profiler(Setup.of(spec, config))
        self._polled_at = 0.0
        self._thread: threading.Thread | None = None
        if self._remote:
            self._thread = threading.Thread(target=self._run, name="headrace-prefetch", daemon=True)
        self._using_source = threading.RLock()
        """Without a thread, callers take turns at the source."""
        self._broadcasting = threading.Lock()

        self._lock = threading.Condition()
        """It guards all that follows. Decoding, and calls to the source, happen outside it."""
        self._ledger = ledger
        unrolls_as_ready = spec.steps_as_ready and not spec.whole_episodes
        self._queue = BatchQueue(config, ledger, version, config.steps_per_version(spec), unrolls_as_ready)
        self._connector_updates: list[Mapping[str, Nest]] = []
        self._calls: deque[Callable[[], None]] = deque()
        """What other threads have asked the engine's thread to run."""
        self._caller_waits = False
        """Whether the caller has asked for a batch that it has not yet got."""
        self._error: BaseException | None = None
        self._is_exhausted = False
        """Whether all that came before the error has been made into batches."""
        self._why_closed: str | None = None

    def start(self) -> None:
        if self._thread:
            self._thread.start()

    # The engine's own work

    def _run(self) -> None:
        while self._why_closed is None:
            while self._calls:
                self._calls.popleft()()
            if self._step():
                continue
            with self._lock:
                has_room = not self._is_exhausted and len(self._queue) < self._depth()
                if not (has_room or self._why_closed or self._calls):
                    self._lock.wait(_TICK_S)

    def _depth(self) -> int:
        """How many batches are to be ready."""
        return self._config.max_queued_batches if self._works_ahead else int(self._caller_waits)

    def _step(self, least_depth: int = 0) -> bool:
        """Queues what can be queued, then fetches. Returns whether there is more to do at once.

        With `least_depth`, it works toward so many batches even if nobody waits for one.
        """
        try:
            needs_more = self._assemble(least_depth)
            if self._error:
                return needs_more and self._fail(self._error)
            if needs_more:
                self._source.request(self._demand(least_depth > 0))
                self._absorb(self._source.poll(_TICK_S))
            elif self._works_ahead and time.monotonic() - self._polled_at > _TICK_S:
                # With a full queue nothing is asked for, but faults are still noticed.
                self._polled_at = time.monotonic()
                self._absorb(self._source.poll(0))
            return needs_more
        except Exception as error:
            return self._fail(error)

    def _demand(self, is_needed: bool = False) -> Demand | None:
        if self._config.max_policy_lag is None:
            return None
        with self._lock:
            return self._queue.demand(is_needed or self._caller_waits)

    def _oldest_coming(self) -> int:
        """The lowest version that may still arrive. Once the stream has failed, nothing does."""
        return NEVER_STALE if self._error else min(self._source.awaited().values(), default=NEVER_STALE)

    def _assemble(self, least_depth: int = 0) -> bool:
        """Queues what can be queued. Returns whether it was short of fragments."""
        while True:
            with self._lock:
                if self._why_closed or len(self._queue) >= max(self._depth(), least_depth):
                    return False
                queued = self._queue.plan(self._oldest_coming)
            if queued is None:
                return True
            self.profiler.decoder.switch(DECODING)
            try:
                queued.batch = decode(queued.plan.items, queued.layouts, queued.is_ragged, self._unpacker.unpack)
            finally:
                self.profiler.decoder.switch(IDLE)
                with self._lock:
                    if queued.batch is None:
                        self._queue.withdraw(queued)
                    self._lock.notify_all()

    def _absorb(self, report: Report) -> None:
        with self._lock:
            if self._why_closed:
                return
            self._connector_updates += report.connector_updates
            if report.times:
                self.profiler.note_workers(report.times)
            self._queue.absorb(report)
        if report.error:
            raise report.error

    def _fail(self, error: BaseException) -> bool:
        """Notes the error. Returns True the first time, so that one more step makes batches of what came before."""
        with self._lock:
            self._is_exhausted = self._error is not None
            self._error = self._error or error
            self._lock.notify_all()
            return not self._is_exhausted

    def _wake(self) -> None:
        """Wakes the thread, because there may be room for a batch or for more samples. Hold the lock."""
        self._lock.notify_all()
        if self._remote and self._config.max_policy_lag is not None:
            self._remote.wake()

    def _call(self, function: Callable[[], T]) -> T:
        """Runs `function` on the engine's thread, or without one under `_using_source`, so it may use the source."""
        self.check_open()
        if not (self._thread and self._remote and self._thread.is_alive()):
            with self._using_source:
                return function()
        future: Future[T] = Future()

        def run() -> None:
            try:
                self.check_open()
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)

        with self._lock:
            self._calls.append(run)
            self._lock.notify_all()
        self._remote.wake()
        requests = self._config.max_sample_requests_in_flight_per_worker
        timeout_s = self._config.worker_start_timeout_s + requests * self._config.sample_timeout_s
        deadline = time.monotonic() + timeout_s
        while not wait([future], _TICK_S).done:
            self.check_open()
            self._check_health()
            if time.monotonic() > deadline:
                raise SampleTimeoutError(f"The stream's own thread was busy for {timeout_s:g} s. {self._awaited()}")
        return future.result()

    def _check_health(self) -> None:
        if self._remote:
            self._remote.check_health()

    def _awaited(self) -> str:
        outages = list(self._ledger.backlog.outages.values())
        if outages:
            return f"Waiting for storage. {outages[0].reason}"
        return f"Waiting for {'; '.join(self._source.awaited()) or 'no worker'}."

    # Batches

    @property
    def is_open(self) -> bool:
        return self._why_closed is None

    @property
    def fragments_taken(self) -> int:
        """The fresh fragments of which any row has been delivered."""
        return self._queue.fragments_taken

    @property
    def is_running(self) -> bool:
        return self._why_closed is None and self._error is None

    def check_open(self) -> None:
        if self._why_closed:
            raise ClosedError(self._why_closed)

    def take(self, timeout: float | None) -> Queued:
        """Counts the next batch as delivered. Call `sample_ahead` afterwards, and `give_back` if that fails."""
        self.profiler.caller.switch(WAITING)
        try:
            taken = self._wait_for_batch(timeout)
        finally:
            self.profiler.caller.switch(CALLER)
        if not self.profiler.has_seen_batch:
            self.profiler.note_first_batch()
        return taken

    def _wait_for_batch(self, timeout: float | None) -> Queued:
        asked_at = self._clock()
        deadline = None if timeout is None else time.monotonic() + timeout
        has_tried = self._thread is not None  # Without a thread, even a timeout of 0 allows one step.
        while True:
            deferred_signals.deliver()
            with self._lock:
                self.check_open()
                self._check_health()
                self._ledger.backlog.raise_if_overdue()
                taken = self._queue.deliver(self._clock() - asked_at)
                if taken:
                    self._caller_waits = False
                    self._wake()
                    return taken
                if not self._caller_waits:
                    self._caller_waits = True
                    self._wake()
                if self._error and self._is_exhausted and not self._queue.has_batch:
                    # A copy, since the caller's frames in its traceback would keep the stream from being collected.
                    raise copy.copy(self._error).with_traceback(self._error.__traceback__) from self._error.__cause__
                left_s = _TICK_S if deadline is None or self._error else deadline - time.monotonic()
                if left_s <= 0 and has_tried:
                    self._ledger.note_wait(self._clock() - asked_at)
                    raise SampleTimeoutError(f"No train batch was ready in {timeout:g} s. {self._awaited()}")
                if self._thread:
                    self._lock.wait(min(left_s, _TICK_S))
                    continue
            with self._using_source:
                if self._step():
                    self._assemble()
            has_tried = True

    def give_back(self, taken: Queued) -> None:
        with self._lock:
            if not self._why_closed:
                self._queue.give_back(taken)

    def sample_ahead(self) -> None:
        """In a deterministic run, sends the next requests, so that the workers sample while the caller learns."""
        if self._thread and not self._works_ahead and self._error is None:
            self._call(lambda: self._source.request(self._demand()))

    def has_batch(self) -> bool:
        """Whether `take` would wait for no worker."""
        self.check_open()
        if not self._works_ahead:
            self._call(lambda: self._assemble(1))
        return self._queue.has_batch

    def pop_connector_updates(self) -> list[Mapping[str, Nest]]:
        if not self._connector_updates:
            return []
        with self._lock:
            updates = self._connector_updates
            self._connector_updates = []
        return updates

    # Weights

    @property
    def version(self) -> int:
        return self._queue.version

    @property
    def is_broadcast_due(self) -> bool:
        return self._queue.is_broadcast_due

    def publish_first(self, parts: Mapping[PartKey, Nest]) -> None:
        """Before `start`: the weights of the version at which the stream begins."""
        self._weights.publish(self._weights.prepare(parts, self.version, None))

    def broadcast(self, parts_for: Callable[[int, float], Mapping[PartKey, Nest]], timeout_s: float) -> None:
        """`parts_for` gives the weights. It takes the number of the next version, and the timeout."""
        with self._broadcasting, self.profiler.caller.in_stage(BROADCAST):
            self.check_open()
            version = self.version + 1
            snapshot = self._weights.prepare(parts_for(version, timeout_s), version, timeout_s)
            with self._lock:
                self.check_open()
                self._weights.publish(snapshot)
                self._queue.advance(version)
                if self._config.max_policy_lag is not None:
                    self._wake()

    # Changes of workers and policies

    def settle(self) -> None:
        """In a deterministic run, waits until a call to the workers can overtake no request."""
        if self._remote and self._config.deterministic and not self._why_closed:
            with deferred_signals:
                self._call(self._remote.settle)

    def change_workers(self, choose: Callable[[], None]) -> None:
        """Calls `choose` between two uses of the source, and forgets that the stream has failed."""

        def change() -> None:
            choose()
            with self._lock:
                self._error = None
                self._is_exhausted = False

        self._call(change)

    def retire(self, policy_id: str, serial: int) -> None:
        with self._lock:
            self._queue.retire(policy_id, serial)
            self._wake()

    # Statistics, replay and saving

    def stats(self) -> dict[str, float]:
        with self._lock:
            return self._queue.stats() | self.profiler.stats()

    def worker_spans(self, start: float, end: float) -> Mapping[int, list[Span]]:
        self.check_open()
        return self._source.spans(start, end)

    def pop_episodes(self) -> Episodes:
        with self._lock:
            return self._ledger.history.pop()

    def timestep(self) -> int:
        """The highest timestep of any worker."""
        with self._lock:
            self.check_open()
            return max(self._ledger.timesteps.values(), default=0)

    def example(self) -> Items:
        """A fragment of the live stream, to show which columns it has. It waits for one, and delivers none."""
        deadline = time.monotonic() + self._config.worker_start_timeout_s + self._config.sample_timeout_s
        while (example := self._queue.example) is None:
            deferred_signals.deliver()
            self.check_open()
            self._check_health()
            if self._error:
                raise self._error
            if time.monotonic() > deadline:
                raise SampleTimeoutError(f"No fragment came. {self._awaited()}")
            self._call(lambda: self._step(1))
        return example

    def load_replay(self, state: RingState, source: str) -> None:
        """`source` names the state's origin in errors."""
        with self._lock:
            self.check_open()
            self._queue.load_replay(state, source)
            self._wake()

    def note_recording_flushed(self) -> None:
        with self._lock:
            self._ledger.backlog.note_flushed()

    def saved(self) -> Saved:
        with self._lock:
            self.check_open()
            queue = self._queue
            return Saved(queue.version, queue.ledger_state(), queue.replay_state(), self._ledger.history.unpopped())

    def close(self, why: str = "This aggregator is closed.") -> None:
        with deferred_signals, ExitStack() as cleanup:
            with self._lock:
                if self._why_closed:
                    return
                self._why_closed = why
                self._queue.close()
                self.profiler.close()
                self._lock.notify_all()
            if self._remote:
                self._remote.wake()
            cleanup.callback(self._weights.close)
            cleanup.callback(self._source.close)
            if self._thread and self._thread.is_alive():
                self._thread.join(_JOIN_S)
            self._unpacker.close()
