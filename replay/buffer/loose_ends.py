"""Joins the pieces of episodes, in whatever order they come."""

from collections.abc import Iterable
from itertools import takewhile
from typing import NamedTuple

from headrace.replay.buffer.new_steps import UNKNOWN

END_BYTES = 1200
"""About what the Python objects of one loose end take."""


class LooseEnd(NamedTuple):
    """A head is a step that lacks the one before it, and a tail one that lacks the one after it."""

    slot: int
    is_tail: bool
    episode: int
    """A digest of `eps_id` and `agent_id`."""
    t: int
    """Of the later of the two steps."""
    joint: int
    """A digest of the episode, `t` and the observation between the two. A tail fits a head with the same one."""


class Moment(NamedTuple):
    """How much a buffer has been given."""

    steps: int
    batches: int


class LooseEnds:
    """A tail *waits* until its head comes, a later step shows that there is a gap, or it is given up.

    One that no longer waits is still joined, if its head comes after all.
    """

    def __init__(self) -> None:
        self.ends: dict[tuple[int, bool], LooseEnd] = {}
        self.waiting: dict[int, Moment] = {}
        """When each waiting tail came, by slot, oldest first."""
        self._by_joint: dict[tuple[int, bool], dict[int, None]] = {}
        self._waiting_in: dict[int, dict[int, None]] = {}

    def join(self, ends: Iterable[LooseEnd], now: Moment) -> tuple[list[tuple[int, int]], list[int]]:
        """Returns the slots of each tail and head that fit, and of the tails that now stand before a gap."""
        pairs: list[tuple[int, int]] = []
        cut: list[int] = []
        for end in ends:
            if others := self._by_joint.get((end.joint, not end.is_tail)):
                self._drop(other := next(iter(others)), not end.is_tail)
                pairs.append((end.slot, other) if end.is_tail else (other, end.slot))
            elif end.is_tail:
                self.hold(end, now)
            else:
                passed = [slot for slot in self._waiting_in.get(end.episode, ()) if self.ends[slot, True].t <= end.t]
                cut += map(self._stop_waiting, passed)
                if end.t != UNKNOWN:  # Without `t`, nothing but the order of arrival says what follows what.
                    self.hold(end, None)
        return pairs, cut

    def hold(self, end: LooseEnd, waiting_since: Moment | None) -> None:
        self.ends[end.slot, end.is_tail] = end
        self._by_joint.setdefault((end.joint, end.is_tail), {})[end.slot] = None
        if waiting_since:
            self.waiting[end.slot] = waiting_since
            self._waiting_in.setdefault(end.episode, {})[end.slot] = None

    def give_up(self, until: Moment) -> list[int]:
        """Ends the wait of the tails that came no later than that, by both counts, and returns their slots."""
        waiting = self.waiting
        old = takewhile(lambda x: waiting[x].steps <= until.steps and waiting[x].batches <= until.batches, waiting)
        return [self._stop_waiting(slot) for slot in list(old)]

    def forget(self, slots: Iterable[int], are_tails: bool) -> None:
        for slot in slots:
            if (slot, are_tails) in self.ends:
                self._drop(slot, are_tails)

    def _stop_waiting(self, slot: int) -> int:
        if (end := self.ends[slot, True]).t == UNKNOWN:
            self._drop(slot, True)
        else:
            self._leave_waiting(end)
        return slot

    def _leave_waiting(self, end: LooseEnd) -> None:
        del self.waiting[end.slot], self._waiting_in[end.episode][end.slot]
        if not self._waiting_in[end.episode]:
            del self._waiting_in[end.episode]

    def _drop(self, slot: int, is_tail: bool) -> None:
        end = self.ends.pop((slot, is_tail))
        del self._by_joint[end.joint, is_tail][slot]
        if not self._by_joint[end.joint, is_tail]:
            del self._by_joint[end.joint, is_tail]
        if is_tail and slot in self.waiting:
            self._leave_waiting(end)
