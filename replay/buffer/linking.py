"""Links the steps of an episode that come in different batches, in whatever order."""

from collections.abc import Iterable
from typing import NamedTuple

from headrace.replay.buffer.new_steps import UNKNOWN

UNLINKED_BYTES = 1200
"""About what the Python objects of one unlinked step take."""


class UnlinkedStep(NamedTuple):
    """A *head*, which lacks the step before it, or a *tail*, which lacks the step after it. A step may be both."""

    slot: int
    is_tail: bool
    episode: int
    """A digest of `eps_id` and `agent_id`."""
    t: int
    """The `t` of the later of the two steps that the missing link would join."""
    link: int
    """A digest of the episode, `t` and the observation between the two steps. A tail and its head have the same."""


class AddCounts(NamedTuple):
    """How much has been added to a buffer so far. It serves as the buffer's clock."""

    steps: int
    batches: int


class Linker:
    """Pairs tails with heads.

    A tail *waits* until its head comes, a later step shows that there is a gap, or the buffer gives up on it. A tail
    that no longer waits is still linked if its head comes after all.
    """

    def __init__(self) -> None:
        self.unlinked: dict[tuple[int, bool], UnlinkedStep] = {}
        """By slot and `is_tail`."""
        self.waiting: dict[int, AddCounts] = {}
        """When each waiting tail came, by slot, oldest first."""
        # The inner dicts are ordered sets of slots.
        self._by_link: dict[tuple[int, bool], dict[int, None]] = {}
        self._waiting_by_episode: dict[int, dict[int, None]] = {}

    def join(self, steps: Iterable[UnlinkedStep], now: AddCounts) -> tuple[list[tuple[int, int]], list[int]]:
        """Returns the slots of each tail and head that fit, and of the tails that now stand before a gap."""
        pairs: list[tuple[int, int]] = []
        before_gap: list[int] = []
        for step in steps:
            partners = self._by_link.get((step.link, not step.is_tail))
            if partners:
                partner = next(iter(partners))
                self._drop(partner, not step.is_tail)
                pairs.append((step.slot, partner) if step.is_tail else (partner, step.slot))
            elif step.is_tail:
                self.hold(step, now)
            else:
                tails = self._waiting_by_episode.get(step.episode, ())
                earlier_tails = [slot for slot in tails if self.unlinked[slot, True].t <= step.t]
                self._stop_waiting(earlier_tails)
                before_gap += earlier_tails
                if step.t != UNKNOWN:  # Without `t`, only the order of arrival says what follows what.
                    self.hold(step, None)
        return pairs, before_gap

    def hold(self, step: UnlinkedStep, waiting_since: AddCounts | None) -> None:
        self.unlinked[step.slot, step.is_tail] = step
        self._by_link.setdefault((step.link, step.is_tail), {})[step.slot] = None
        if waiting_since:
            self.waiting[step.slot] = waiting_since
            self._waiting_by_episode.setdefault(step.episode, {})[step.slot] = None

    def give_up(self, until: AddCounts) -> list[int]:
        """Ends the wait of the tails that came no later than `until`, by both counts. Returns their slots."""
        overdue = []
        for slot, came in self.waiting.items():
            if came.steps > until.steps or came.batches > until.batches:
                break
            overdue.append(slot)
        self._stop_waiting(overdue)
        return overdue

    def forget(self, slots: Iterable[int], are_tails: bool) -> None:
        for slot in slots:
            if (slot, are_tails) in self.unlinked:
                self._drop(slot, are_tails)

    def _stop_waiting(self, slots: list[int]) -> None:
        for slot in slots:
            tail = self.unlinked[slot, True]
            if tail.t == UNKNOWN:
                self._drop(slot, True)
            else:
                self._remove_from_waiting(tail)

    def _remove_from_waiting(self, tail: UnlinkedStep) -> None:
        del self.waiting[tail.slot]
        del self._waiting_by_episode[tail.episode][tail.slot]
        if not self._waiting_by_episode[tail.episode]:
            del self._waiting_by_episode[tail.episode]

    def _drop(self, slot: int, is_tail: bool) -> None:
        step = self.unlinked.pop((slot, is_tail))
        del self._by_link[step.link, is_tail][slot]
        if not self._by_link[step.link, is_tail]:
            del self._by_link[step.link, is_tail]
        if is_tail and slot in self.waiting:
            self._remove_from_waiting(step)
