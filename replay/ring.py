"""A ring of compressed fragments, from which single unrolls, or whole teams, are drawn."""

import random
from bisect import bisect_right, insort
from collections import Counter, deque
from collections.abc import Sequence
from itertools import cycle, islice
from typing import NamedTuple

from headrace.core.fragment import Fragment, Selection, any_retired, by_team, without_retired
from headrace.core.interfaces import Selector
from headrace.core.layout import Layout
from headrace.replay.footprint import footprint, layout_footprint, lean
from headrace.replay.selectors import UniformSelector

_FIRST_KEPT_KEY = -(2**62)


class RingState(NamedTuple):
    fragments: Sequence[Fragment]
    kept: Sequence[Fragment]
    random_state: tuple[int, tuple[int, ...], float | None] | None = None
    share: float | None = None
    """The part of the draws that comes from `kept`."""


def deal(fragments: Sequence[Fragment], count: int, first: int = 0, to_each: bool = False) -> list[Sequence[Fragment]]:
    """Shares them among `count` rings, from ring `first` on. With `to_each`, too few are repeated, one for each."""
    if to_each and 0 < len(fragments) < count:
        fragments = list(islice(cycle(fragments), count))
    return [fragments[(ring - first) % count :: count] for ring in range(count)]


class ReplayRing:
    """Holds the newest fragments, up to `num_slots` of them and `max_bytes`, and always at least one.

    `max_bytes` bounds `nbytes`, which is the memory that the fragments take, with the objects that hold them.
    """

    def __init__(self, num_slots: int, max_bytes: int | None = None, seed: int | str | None = None) -> None:
        self._num_slots = num_slots
        self._max_bytes = max_bytes
        self._random = random.Random(seed)
        self._retired: dict[str | None, int] = {}
        self._share: float | None = None
        self._kept_owed = 0.0
        self._clear()

    def _clear(self) -> None:
        self._selector: Selector = UniformSelector(self._random)
        self._ring: deque[Fragment] = deque()
        self._sizes: deque[int] = deque()
        """Of those in `_ring`."""
        self._flat_layouts: Counter[Layout] = Counter()
        self._kept: list[Fragment] = []
        # Each unroll outside a team has a key, and so has each team. A selection stands under its first key.
        self._selections: dict[int, Sequence[Selection]] = {}
        self._first_keys: list[int] = []
        self._oldest_key = self._next_key = 0
        self._next_kept_key = _FIRST_KEPT_KEY
        self.steps = 0
        self.nbytes = 0
        self.full = False

    def add(self, fragment: Fragment) -> list[Fragment]:
        """Returns those that it pushed out."""
        if (wanted := self.wanted_of(fragment)) is None:
            return []
        self._ring.append(fragment := lean(wanted))
        self._sizes.append(size := footprint(fragment))
        self._next_key = self._store(fragment, size, self._next_key)
        return self._evict()

    def keep(self, fragment: Fragment) -> None:
        """Adds a fragment that newer ones never push out."""
        self._kept.append(fragment := lean(fragment))
        self._next_kept_key = self._store(fragment, footprint(fragment), self._next_kept_key)
        self._evict()

    def _store(self, fragment: Fragment, size: int, first_key: int) -> int:
        key = first_key
        for together in by_team(fragment.selections):
            self._selections[key] = together
            insort(self._first_keys, key)
            key += self._count(together, 1)
        self._selector.insert(range(first_key, key))
        self.nbytes += size
        return key

    def _count(self, together: Sequence[Selection], change: int) -> int:
        """Counts a selection or a team in or out, and returns the number of its keys."""
        for selection in together:
            self.steps += change * selection.steps
            if selection.unrolls.flat:
                self._count_layout(selection.unrolls.packed.layout, change)
        return 1 if selection.team_left else selection.stop - selection.start

    def _count_layout(self, layout: Layout, change: int) -> None:
        """Flat fragments have a layout for each length. Others share a few, which outlive the ring."""
        before = layout in self._flat_layouts
        self._flat_layouts[layout] += change
        if not self._flat_layouts[layout]:
            del self._flat_layouts[layout]
        self.nbytes += ((layout in self._flat_layouts) - before) * layout_footprint(layout)

    def _evict(self) -> list[Fragment]:
        evicted = []
        while self._ring and (slots := len(self._ring) + len(self._kept)) > 1:
            if slots <= self._num_slots and (self._max_bytes is None or self.nbytes <= self._max_bytes):
                break
            self.full = True
            if len(self._ring) == 1 and self._share is not None and self._share < 1:
                break  # The rest of the draws need one, however large it is.
            oldest, first_key = self._ring.popleft(), self._oldest_key
            left = len(oldest.selections)
            while left:
                left -= len(together := self._selections.pop(self._oldest_key))
                self._oldest_key += self._count(together, -1)
            self._selector.remove(range(first_key, self._oldest_key))
            self.nbytes -= self._sizes.popleft()
            evicted.append(oldest)
        self.full |= len(self._ring) + len(self._kept) >= self._num_slots
        if len(self._first_keys) > 2 * len(self._selections):  # Cutting a list's head each time would be slow.
            self._first_keys = sorted(self._selections)
        return evicted

    def draw(self) -> Sequence[Selection]:
        """One unroll or one team, marked as replayed. Nothing, if there is none that may be drawn."""
        if not (self._ring or (self._kept and self._share != 0)):
            return ()
        key = self._selector.sample() if self._share is None else self._key_by_share(self._share)
        first_key = self._first_keys[bisect_right(self._first_keys, key) - 1]
        first = (together := self._selections[first_key])[0]
        if first.team_left:
            return [Selection(*member[:4], "", 0, True, 0, member.team_left) for member in together]
        index, offsets = first.start + key - first_key, first.unrolls.step_offsets
        return (Selection(first.unrolls, index, index + 1, offsets.item(index + 1) - offsets.item(index), "", 0, True),)

    def _key_by_share(self, share: float) -> int:
        """It carries the remainder, so that any run of draws is within one of the share."""
        from_kept = bool(self._kept)
        if self._kept and self._ring:
            from_kept = self._kept_owed + share >= 0.5
            self._kept_owed += share - from_kept
        keys = (_FIRST_KEPT_KEY, self._next_kept_key) if from_kept else (self._oldest_key, self._next_key)
        return self._random.randrange(*keys)

    def wanted_of(self, fragment: Fragment) -> Fragment | None:
        """The fragment without the rows of retired policies, and without their teams."""
        return without_retired(fragment, self._retired)

    def retire(self, policy_id: str, serial: int) -> None:
        """Takes out the policy's rows up to that serial, and admits no more of them."""
        self._retired[policy_id] = serial
        if any(any_retired(fragment.selections, self._retired) for fragment in self._ring):
            state = self.state()
            self._clear()
            self.load(state)

    def state(self) -> RingState:
        return RingState(list(self._ring), list(self._kept), self._random.getstate(), self._share)

    def load(self, state: RingState) -> None:
        """Adds the state's fragments, and takes on its random state and its share if it has them."""
        if state.share is not None:
            self._share = state.share
        for fragment in state.kept:
            self.keep(fragment)
        for fragment in state.fragments:
            self.add(fragment)
        if state.random_state is not None:
            self._random.setstate(state.random_state)
