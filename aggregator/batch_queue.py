"""A bounded queue of decoded batches, with the assembler that fills it and the ledger that counts it."""

import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from headrace.aggregator.assembly import Assembler, Plan, decode
from headrace.aggregator.config import AggregatorConfig
from headrace.aggregator.ledger import Ledger
from headrace.aggregator.pacing import Pacer
from headrace.core.buffers import BufferPool
from headrace.core.errors import ClosedError
from headrace.core.fragment import Selection, any_retired, fresh_steps
from headrace.core.interfaces import Batch, Demand
from headrace.core.nest import Nest
from headrace.core.report import Report
from headrace.replay.admission import Receipt
from headrace.replay.mixer import ReplayMixer


@dataclass(eq=False)
class Queued:
    """It keeps its plan, because a broadcast may make its rows too old before it is delivered."""

    plan: Plan
    batch: Batch | None = None
    """None while it is being decoded."""

    def counts_undone(self, instead: str) -> dict[str, int]:
        """What to add to the ledger if it was counted as delivered, and was not."""
        fresh = fresh_steps(self.plan.selections)
        replayed = sum(selection.steps for selection in self.plan.selections) - fresh
        return {"num_steps_delivered": -fresh, instead: fresh, "num_steps_replayed": -replayed, "num_batches": -1}


class BatchQueue:
    """`lock` guards all of it, the assembler and the ledger too. Decoding happens outside the lock."""

    def __init__(
        self,
        config: AggregatorConfig,
        mixer: ReplayMixer | None,
        ledger: Ledger,
        version: int,
        on_receipt: Callable[[Receipt], None] | None,
    ) -> None:
        self.lock = threading.Condition()
        self.ledger = ledger
        self.version = version
        self.assembler = Assembler(config.train_batch_size, mixer, self._drop, self._drop_retired)
        self.connector_updates: list[Mapping[str, Nest]] = []
        self.depth = 0
        """How many batches are to be ready."""
        self.wanted = False
        """Whether the caller has asked for a batch that it has not yet got."""
        self.unclaimed: Queued | None = None
        """One that was counted as delivered, when an interrupt kept it from the caller."""
        self.closed = False
        self._why_closed = ""
        self._config, self._on_receipt = config, on_receipt
        self._queue: deque[Queued] = deque()
        self._memory = BufferPool()
        self._pacer: Pacer | None = None

    def __len__(self) -> int:
        return len(self._queue)

    def pace(self, expected_steps_per_version: int) -> None:
        if (bound := self._config.max_policy_lag) is not None:
            self._pacer = Pacer(bound, expected_steps_per_version, self.ledger.counts["num_steps_delivered"])

    def advance(self, version: int) -> None:
        """Call it with the lock held, once that version is published."""
        self.version = version
        if self._pacer:
            oldest = self._oldest_allowed()
            if self.unclaimed and self.unclaimed.plan.has_older_than(oldest):
                self._drop_unclaimed()
            self._pacer.note_broadcast(self.ledger.counts["num_steps_delivered"])
            if self.assembler.holds_older_than(oldest) or any(q.plan.has_older_than(oldest) for q in self._queue):
                self.unplan()
            self.lock.notify_all()

    def _drop_unclaimed(self) -> None:
        unclaimed, self.unclaimed = self.unclaimed, None
        if unclaimed:
            self.ledger.note(Report(counts=unclaimed.counts_undone("num_steps_dropped")))

    def demand(self) -> Demand | None:
        if self._pacer is None:
            return None
        with self.lock:
            needed = self.assembler.fresh_steps_needed if self.wanted and not self._queue else 0
            delivered = self.ledger.counts["num_steps_delivered"]
            return self._pacer.demand(self.version, delivered, self._buffered_steps(), needed)

    def _buffered_steps(self) -> int:
        return self.assembler.fresh_steps + sum([fresh_steps(queued.plan.selections) for queued in self._queue])

    def _drop(self, selection: Selection) -> None:
        self.ledger.drop_stale(selection, self.version)
        self._settle([selection], delivered=False)

    def _drop_retired(self, selection: Selection) -> None:
        self.ledger.drop(selection)
        self._settle([selection], delivered=False)

    def retire(self, policy_id: str, serial: int) -> None:
        """From now on no batch holds rows of the policy up to that serial."""
        with self.lock:
            if self.unclaimed and any_retired(self.unclaimed.plan.selections, {policy_id: serial}):
                self._drop_unclaimed()
            self.unplan()
            self.assembler.retire(policy_id, serial)

    def note_ring_sizes(self, sizes: Mapping[str, int]) -> None:
        """The bytes of replay at these aggregation actors, after a change that no report has told of yet."""
        with self.lock:
            for name, size in sizes.items():
                self.ledger.set_gauge(name, "replay_bytes", size)

    def _settle(self, selections: Sequence[Selection], delivered: bool) -> None:
        if self._on_receipt:
            for selection in selections:
                if not selection.replayed:
                    self._on_receipt(Receipt.of(selection, delivered))

    def _oldest_allowed(self) -> int:
        bound = self._config.max_policy_lag
        return 0 if bound is None else self.version - bound

    def assemble(self, at_least: int = 0) -> bool:
        """Queues what can be queued. Returns whether it was short of fragments. One thread at a time may call it."""
        while True:
            with self.lock:
                if self.closed or len(self._queue) >= max(self.depth, at_least):
                    return False
                plan = self.assembler.plan(self._oldest_allowed())
                if plan is None:
                    return True
                queued = Queued(plan)
                self._queue.append(queued)
            try:
                queued.batch = decode(plan.selections, self._memory.empty, self.assembler.layouts)
            finally:
                with self.lock:
                    if queued.batch is None and queued in self._queue:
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

    def deliver(self, asked_at: float) -> Queued | None:
        """Call it with the lock held."""
        if self.unclaimed:
            unclaimed, self.unclaimed = self.unclaimed, None
            return unclaimed
        if not self._queue or self._queue[0].batch is None:
            return None
        plan = self._queue[0].plan
        self.wanted = False
        self.ledger.deliver(plan.selections, self.version, time.monotonic() - asked_at)
        self._settle(plan.selections, delivered=True)
        self.lock.notify_all()
        return self._queue.popleft()

    def unplan(self) -> None:
        """Takes the queued batches apart. Call it with the lock held."""
        self.assembler.put_back([queued.plan for queued in self._queue])
        self._queue.clear()
        self.lock.notify_all()

    def check_open(self) -> None:
        if self.closed:
            raise ClosedError(self._why_closed)

    def stats(self) -> dict[str, float]:
        with self.lock:
            stats, mixer = self.ledger.stats(), self.assembler.mixer
            stats["num_steps_buffered"] += self._buffered_steps()
            stats["replay_bytes"] += mixer.ring.nbytes if mixer else 0
            for name, amount in self.unclaimed.counts_undone("num_steps_buffered").items() if self.unclaimed else ():
                stats[name] += amount
            return stats | {"weights_version": self.version}

    def counts_on_resuming(self) -> dict[str, int]:
        """Steps on their way to the caller are not saved, so a resumed stream has dropped them."""
        stats = self.stats()
        stats["num_steps_dropped"] += stats["num_steps_buffered"]
        return {name: int(stats[name]) for name in self.ledger.counts}

    def close(self, why: str) -> bool:
        """Drops what it holds. Returns whether it was open."""
        with self.lock:
            if self.closed:
                return False
            self.closed, self._why_closed = True, why
            self.ledger.counts |= self.counts_on_resuming()
            self.assembler, self._on_receipt, self.unclaimed = Assembler(self._config.train_batch_size), None, None
            self.ledger.close()
            self._queue.clear()
            self.lock.notify_all()
            return True

    def free_memory(self) -> None:
        self._memory.clear()
