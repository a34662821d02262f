"""Lets only those steps be replayed that reach the caller fresh."""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from headrace.core.fragment import Fragment, Selection, fresh_steps
from headrace.replay.ring import ReplayRing, RingState


class Receipt(NamedTuple):
    """What became of some fresh unrolls. It names them as the worker's own fragment does."""

    fragment: tuple[str, int]
    policy_id: str | None
    start: int
    stop: int
    steps: int
    delivered: bool

    @classmethod
    def of(cls, selection: Selection, delivered: bool) -> "Receipt":
        start, stop = selection.start + selection.shift, selection.stop + selection.shift
        return cls(_key(selection), selection.unrolls.policy_id, start, stop, selection.steps, delivered)


def _key(selection: Selection) -> tuple[str, int]:
    return selection.source, selection.number


@dataclass
class _Unsettled:
    fragment: Fragment
    steps: int
    delivered: list[Selection] = field(default_factory=list)


class Admission:
    """Puts fragments into a ring.

    Where unrolls may be dropped, a fragment waits for all its receipts, and enters with those that were delivered.
    Elsewhere it enters once it is planned, since batches are delivered in the order of their plans.
    """

    def __init__(self, ring: ReplayRing, may_drop: bool) -> None:
        self._ring, self._may_drop = ring, may_drop
        self._unsettled: dict[tuple[str, int], _Unsettled] = {}
        self._displaced: deque[Fragment] = deque()
        """Those that unsettled fragments pushed out of the ring."""

    def note_arrival(self, fragment: Fragment) -> None:
        self._unsettled[_key(fragment.selections[0])] = _Unsettled(fragment, fresh_steps(fragment.selections))

    def note_planned(self, fragment: Fragment) -> None:
        if not self._may_drop:
            self._displaced += self._ring.add(fragment)
            while len(self._displaced) > len(self._unsettled):
                self._displaced.popleft()

    def settle(self, receipt: Receipt) -> None:
        """A receipt for another ring's fragment is ignored."""
        if (unsettled := self._unsettled.get(receipt.fragment)) is None:
            return
        if self._may_drop and receipt.delivered:
            own = (s for s in unsettled.fragment.selections if s.unrolls.policy_id == receipt.policy_id)
            whole = next(s for s in own if s.start <= receipt.start < s.stop)
            unsettled.delivered.append(whole.between(receipt.start, receipt.stop))
        unsettled.steps -= receipt.steps
        if not unsettled.steps:
            del self._unsettled[receipt.fragment]
            if unsettled.delivered:
                self._ring.add(Fragment.of(unsettled.delivered))

    def retire(self, policy_id: str, serial: int) -> None:
        self._ring.retire(policy_id, serial)
        self._displaced = deque(filter(None, map(self._ring.wanted_of, self._displaced)))

    def state(self) -> RingState:
        """The ring without the fragments that are yet to be delivered, which a resumed stream has dropped."""
        state = self._ring.state()
        fragments = [f for f in (*self._displaced, *state.fragments) if _key(f.selections[0]) not in self._unsettled]
        return state._replace(fragments=fragments[max(len(fragments) - len(state.fragments), 0) :])
