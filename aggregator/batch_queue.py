"""The batches on their way to the caller, with the assembler that plans them and the ledger that counts them.

No Ray, no threads, no clock: an Engine holds its lock around every call.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from headrace.aggregator.assembly import Assembler, Plan
from headrace.aggregator.config import AggregatorConfig
from headrace.aggregator.ledger import Ledger, LedgerState
from headrace.aggregator.pacing import Pacer, Schedule
from headrace.aggregator.sources.source import Demand
from headrace.core.codec.items import Items, fresh_steps
from headrace.core.codec.layout import Layout
from headrace.core.interfaces import Batch
from headrace.core.report import Report
from headrace.replay.ring import RingState


@dataclass(eq=False)
class Queued:
    """A batch in the queue. It keeps its plan, because a broadcast may make its rows too old before delivery."""

    plan: Plan
    layouts: dict[str | None, Layout]
    """By policy, the layout whose order of keys the batch gets."""
    is_ragged: bool
    """Whether it is to have sequences of any length, even if these happen to be equal unrolls."""
    expected_version: int
    """The version that is expected to be current when it is delivered."""
    batch: Batch | None = None
    """None while it is being decoded."""

    def counts_undone(self, instead: str) -> dict[str, int]:
        """What to add to the ledger to take back the batch's delivery. Its fresh steps move to the count `instead`."""
        fresh = fresh_steps(self.plan.items)
        replayed = self.plan.steps - fresh
        return {"num_steps_delivered": -fresh, instead: fresh, "num_steps_replayed": -replayed, "num_batches": -1}


class BatchQueue:
    """Under a lag bound, the last batch before a broadcast waits for the items that this would make too old."""

    def __init__(
        self,
        config: AggregatorConfig,
        ledger: Ledger,
        version: int,
        steps_per_version: int,
        steps_as_ready: bool = False,
    ) -> None:
        """`steps_per_version` is a first guess at the fresh steps that the caller takes between two broadcasts.

        `steps_as_ready` is for unrolls of envs that are stepped as they are ready. A fragment may then hold any number
        of unrolls, so a broadcast is due after `steps_per_version` steps. Counted in fragments it would come at random,
        and a lag bound could not predict how many steps there is time for.
        """
        self.version = version
        self.example: Items | None = None
        """The latest fresh fragment."""
        self.fragments_taken = 0
        self._config = config
        self._ledger = ledger
        self._assembler = Assembler(config, self._note_drop)
        self._steps_as_ready = steps_as_ready
        self._schedule = Schedule(steps_per_version if steps_as_ready else config.broadcast_interval)
        self._bound = config.max_policy_lag
        least_per_version = config.fresh_steps_per_batch if steps_as_ready else None
        self._pacer = None if self._bound is None else Pacer(self._bound, steps_per_version, least_per_version)
        self._queued: deque[Queued] = deque()
        self._given_back: Queued | None = None
        """A batch that was counted as delivered, but that an interrupt kept from the caller."""
        self._awaits_current_version = False
        """Whether the next batch is held open even for items of the current version."""
        if self._bound is not None:
            self._assembler.drop_older_than(version - self._bound)

    def __len__(self) -> int:
        return len(self._queued)

    @property
    def has_batch(self) -> bool:
        return bool(self._queued or self._given_back)

    @property
    def is_broadcast_due(self) -> bool:
        return self._schedule.is_due and self._given_back is None

    def _progress(self, plan: Plan) -> int:
        """How much nearer the plan's delivery brings the next broadcast."""
        return fresh_steps(plan.items) if self._steps_as_ready else plan.num_fragments

    def _note_drop(self, items: Items, for_age: bool) -> None:
        if for_age:
            self._ledger.drop_stale(items, self.version)
        else:
            self._ledger.drop(items)

    def absorb(self, report: Report) -> None:
        self._ledger.note(report)
        for index, fragment in enumerate(report.fragments):
            try:
                if self.example is None:
                    self._config.check_step_bytes(fragment.raw_bytes / fragment.rows)
                if self._assembler.would_become_ragged(fragment):
                    self._prepare_change_of_ring()
                    self._assembler.stop_cutting()
                self._assembler.add(fragment)
            except Exception:
                self._ledger.note(Report(counts={"num_steps_dropped": fresh_steps(report.fragments[index:])}))
                raise
            self.example = fragment

    def plan(self, oldest_coming: Callable[[], int]) -> Queued | None:
        """Queues the next batch, still to be decoded. None until more has arrived.

        `oldest_coming` gives the lowest version in what is being sampled and is worth waiting for.
        """
        self._awaits_current_version = False
        plan = self._assembler.fill()
        if plan is None:
            return None
        expected_version = self.version
        if self._bound is not None:
            if self._steps_as_ready:
                # Unrolls go in the order of their versions. If quick ones could overtake, the slow ones would all be
                # left for the last batch that may hold them, which cannot grow.
                plan = self._assembler.put_oldest_first()
                if plan is None or oldest_coming() < min(plan.newest_version(), self.version):
                    return None
            plans = [*(queued.plan for queued in self._queued), plan]
            broadcasts, is_last_of_version = self._schedule.predict(map(self._progress, plans))
            expected_version += broadcasts
            oldest_allowed_next = expected_version + 1 - self._bound
            if is_last_of_version and oldest_allowed_next > 0:
                if oldest_coming() < oldest_allowed_next:
                    self._awaits_current_version = self.version < oldest_allowed_next
                    return None
                self._assembler.make_room_for_older_than(oldest_allowed_next)
                if self._assembler.fill() is None:
                    return None
        queued = Queued(self._assembler.finish(), self._assembler.layouts, self._assembler.is_ragged, expected_version)
        self._queued.append(queued)
        return queued

    def withdraw(self, queued: Queued) -> None:
        """Undoes the newest batch, which could not be decoded, unless it has been undone already."""
        if self._queued and self._queued[-1] is queued:
            self._assembler.undo([self._queued.pop().plan])

    def demand(self, caller_waits: bool) -> Demand | None:
        """What may be sampled now. None without a lag bound."""
        if self._pacer is None or self._bound is None:
            return None
        if self._awaits_current_version:
            # No episode may begin now. The open batch would have to wait for it too, and then for the next, for ever.
            return Demand(0, 0, self.version, math.inf)
        needed = self._assembler.fresh_steps_needed if caller_waits and not self._queued else 0
        demand = self._pacer.demand(self.version, self._buffered_steps(), needed)
        if not self._assembler.is_ragged:
            return demand
        # These batches vary in size, so steps may seem to be left when no batch is left that could take them in time.
        broadcasts, one_may_follow = self._schedule.predict(queued.plan.num_fragments for queued in self._queued)
        return demand._replace(allowed=0) if broadcasts + one_may_follow > self._bound else demand

    def _buffered_steps(self) -> int:
        return self._assembler.fresh_steps + sum([fresh_steps(queued.plan.items) for queued in self._queued])

    def deliver(self, waited_s: float) -> Queued | None:
        """Counts the next batch as delivered, if it is decoded."""
        given_back = self._given_back
        if given_back:
            self._given_back = None
            return given_back
        if not self._queued or self._queued[0].batch is None:
            return None
        plan = self._queued[0].plan
        self._ledger.deliver([piece for _, piece in plan.fresh], plan.steps, self.version, waited_s)
        self.fragments_taken += plan.num_fragments
        self._schedule.note_delivery(self._progress(plan))
        if self._pacer:
            self._pacer.note_delivery(plan.usual_fresh_steps)
        return self._queued.popleft()

    def give_back(self, delivered: Queued) -> None:
        """Takes back the batch from `deliver` if it never reached the caller. It is the next to be delivered."""
        self._given_back = delivered

    def advance(self, version: int) -> None:
        """Call it once that version is published. It undoes the queued batches that this makes too old."""
        self.version = version
        self._schedule.note_broadcast()
        if self._pacer is None or self._bound is None:
            return
        self._pacer.note_broadcast()
        self._awaits_current_version = False
        oldest_allowed = version - self._bound
        if self._given_back and self._given_back.plan.has_older_than(oldest_allowed):
            self._drop_given_back()
        if any(one.expected_version < version or one.plan.has_older_than(oldest_allowed) for one in self._queued):
            self._undo_queued()
        self._assembler.drop_older_than(oldest_allowed)

    def _undo_queued(self) -> None:
        self._assembler.undo([queued.plan for queued in self._queued])
        self._queued.clear()

    def _prepare_change_of_ring(self) -> None:
        """Takes the undelivered plans out of the ring. Once the ring has changed, they could no longer be undone."""
        self._undo_queued()
        if self._given_back:
            self._assembler.take_out_of_ring(self._given_back.plan)

    def _drop_given_back(self) -> None:
        """The batch's episodes have been counted, so its items are dropped instead of being planned again."""
        assert self._given_back
        self._ledger.note(Report(counts=self._given_back.counts_undone("num_steps_dropped")))
        self._undo_queued()
        self._assembler.undo([self._given_back.plan], drop_first=True)
        self._given_back = None

    def retire(self, policy_id: str, serial: int) -> None:
        """From now on no batch holds rows of the policy up to that serial."""
        if self._given_back and any(piece.retired({policy_id: serial}) for piece in self._given_back.plan.items):
            self._drop_given_back()
        self._prepare_change_of_ring()
        self._assembler.retire(policy_id, serial)

    def load_replay(self, state: RingState, source: str) -> None:
        self._prepare_change_of_ring()
        self._assembler.load_replay(state, source)

    def replay_state(self) -> RingState | None:
        """The ring, with only the steps that have been delivered."""
        undelivered = [self._given_back, *self._queued]
        return self._assembler.replay_state([queued.plan for queued in undelivered if queued])

    def stats(self) -> dict[str, float]:
        stats = self._ledger.stats()
        stats["num_steps_buffered"] = self._buffered_steps()
        stats["replay_bytes"] = self._assembler.replay_bytes
        stats["weights_version"] = self.version
        if self._given_back:
            for name, amount in self._given_back.counts_undone("num_steps_buffered").items():
                stats[name] += amount
        return stats

    def ledger_state(self) -> LedgerState:
        """Steps on their way to the caller are not saved, so a resumed stream has dropped them."""
        stats = self.stats()
        stats["num_steps_dropped"] += stats["num_steps_buffered"]
        state = self._ledger.state()
        state["counts"] = {name: int(stats[name]) for name in state["counts"]}
        return state

    def close(self) -> None:
        """Counts all buffered steps as dropped, and frees them."""
        self._ledger.close(self.ledger_state()["counts"])
        self._assembler = Assembler(self._config, self._note_drop)
        self._queued.clear()
        self._given_back = None
        self.example = None
