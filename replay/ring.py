"""A ring of compressed fragments, from which single unrolls are drawn."""

import random
from bisect import bisect_right, insort
from collections import Counter, deque
from collections.abc import Sequence
from typing import NamedTuple

from headrace.core.fragment import Fragment, Selection
from headrace.core.interfaces import Selector
from headrace.core.layout import Layout
from headrace.replay.footprint import footprint, layout_footprint, lean
from headrace.replay.selectors import UniformSelector

_FIRST_KEPT_KEY = -(2**62)


class RingState(NamedTuple):
    fragments: Sequence[Fragment]
    kept: Sequence[Fragment]
    random_state: tuple[int, tuple[int, ...], float | None] | None = None


class ReplayRing:
    """Holds the newest fragments, up to `num_slots` of them and `max_bytes`, and always at least one.

    `max_bytes` bounds `nbytes`, which is the memory that the fragments take, with the objects that hold them.
    """

    def __init__(self, num_slots: int, max_bytes: int | None = None, seed: int | str | None = None) -> None:
        self._num_slots = num_slots
        self._max_bytes = max_bytes
        self._random = random.Random(seed)
        self._selector: Selector = UniformSelector(self._random)
        self._ring: deque[Fragment] = deque()
        self._sizes: deque[int] = deque()
        """Of those in `_ring`."""
        self._flat_layouts: Counter[Layout] = Counter()
        self._kept: list[Fragment] = []
        # Each unroll has a key. A selection stands under that of its first.
        self._selections: dict[int, Selection] = {}
        self._first_keys: list[int] = []
        self._oldest_key = self._next_key = 0
        self._next_kept_key = _FIRST_KEPT_KEY
        self.steps = 0
        self.nbytes = 0
        self.full = False

    def add(self, fragment: Fragment) -> list[Fragment]:
        """Returns those that it pushed out."""
        self._ring.append(fragment := lean(fragment))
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
        for selection in fragment.selections:
            self._selections[key] = selection
            insort(self._first_keys, key)
            self.steps += selection.steps
            key += selection.stop - selection.start
            if selection.unrolls.flat:
                self._count_layout(selection.unrolls.packed.layout, 1)
        self._selector.insert(range(first_key, key))
        self.nbytes += size
        return key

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
            oldest, first_key = self._ring.popleft(), self._oldest_key
            for selection in oldest.selections:
                del self._selections[self._oldest_key]
                self.steps -= selection.steps
                self._oldest_key += selection.stop - selection.start
                if selection.unrolls.flat:
                    self._count_layout(selection.unrolls.packed.layout, -1)
            self._selector.remove(range(first_key, self._oldest_key))
            self.nbytes -= self._sizes.popleft()
            evicted.append(oldest)
        self.full |= len(self._ring) + len(self._kept) >= self._num_slots
        if len(self._first_keys) > 2 * len(self._selections):  # Cutting a list's head each time would be slow.
            self._first_keys = sorted(self._selections)
        return evicted

    def draw(self) -> Selection:
        """One unroll, marked as replayed."""
        key = self._selector.sample()
        first_key = self._first_keys[bisect_right(self._first_keys, key) - 1]
        unrolls, start, *_ = self._selections[first_key]
        index, offsets = start + key - first_key, unrolls.step_offsets
        return Selection(unrolls, index, index + 1, offsets.item(index + 1) - offsets.item(index), "", 0, True)

    def state(self) -> RingState:
        return RingState(list(self._ring), list(self._kept), self._random.getstate())

    def load(self, state: RingState) -> None:
        """Adds the state's fragments, and takes on its random state if it has one."""
        for fragment in state.kept:
            self.keep(fragment)
        for fragment in state.fragments:
            self.add(fragment)
        if state.random_state is not None:
            self._random.setstate(state.random_state)
