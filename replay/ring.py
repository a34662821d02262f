"""A ring of compressed fragments, from which single items are drawn."""

import random
from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import NamedTuple

from headrace.core.codec.items import Items

# What Python and NumPy add to the data, as measured on CPython 3.11. With short unrolls it outweighs the data.
_FRAGMENT_BYTES = 300
_POLICY_BYTES = 560
_ARRAY_BYTES = 200
_LIST_BYTES = 60
_NUMBER_BYTES = 16


def footprint(fragment: Items) -> int:
    """The bytes that a fragment from `Items.for_replay` takes: its data, and the objects that hold them."""
    total = _FRAGMENT_BYTES + _offsets_bytes(fragment.step_offsets)
    for policy in fragment.policies:
        packed = policy.packed
        total += _POLICY_BYTES + packed.nbytes + policy.versions.nbytes
        total += sum(map(_offsets_bytes, (policy.item_offsets, packed.offsets, packed.final_offsets)))
        for place in packed.places:
            total += _NUMBER_BYTES if isinstance(place, int) else _ARRAY_BYTES + place.nbytes
    return total


def _offsets_bytes(offsets: Sequence[int] | None) -> int:
    return _LIST_BYTES + _NUMBER_BYTES * len(offsets) if isinstance(offsets, list) else 0


class RingState(NamedTuple):
    fragments: Sequence[Items] = ()
    kept: Sequence[Items] = ()
    random_state: tuple[int, tuple[int, ...], float | None] | None = None
    share: float | None = None
    """The part of the drawn steps that comes from `kept`."""


class _Fragments:
    """Fragments in order of age, whose items can be looked up by their place among them all."""

    def __init__(self) -> None:
        self.steps = 0
        self.nbytes = 0
        self.num_items = 0
        # Taking the head off a long list is slow, so the oldest entries are emptied and only now and then removed.
        self._head = 0
        self._entries: list[tuple[Items, int] | None] = []
        """Each fragment with its footprint."""
        self._edges = [0]
        """The running total of their items."""

    def __len__(self) -> int:
        return len(self._entries) - self._head

    def listed(self) -> list[Items]:
        return [entry[0] for entry in self._entries if entry]

    def _count(self, entry: tuple[Items, int] | None, sign: int) -> Items:
        assert entry
        fragment, nbytes = entry
        self.steps += sign * fragment.steps
        self.nbytes += sign * nbytes
        self.num_items += sign * fragment.stop
        return fragment

    def add_newest(self, fragment: Items) -> None:
        self._entries.append((fragment, footprint(fragment)))
        self._edges.append(self._edges[-1] + fragment.stop)
        self._count(self._entries[-1], 1)

    def pop_newest(self) -> Items:
        self._edges.pop()
        return self._count(self._entries.pop(), -1)

    def add_oldest(self, fragment: Items) -> None:
        if self._head:
            self._head -= 1
        else:
            self._entries.insert(0, None)
            self._edges.insert(0, 0)
        self._entries[self._head] = fragment, footprint(fragment)
        self._edges[self._head] = self._edges[self._head + 1] - fragment.stop
        self._count(self._entries[self._head], 1)

    def pop_oldest(self) -> Items:
        fragment = self._count(self._entries[self._head], -1)
        self._entries[self._head] = None
        self._head += 1
        if self._head > len(self):
            del self._entries[: self._head]
            del self._edges[: self._head]
            self._head = 0
        return fragment

    def item(self, place: int) -> Items:
        key = self._edges[self._head] + place
        position = bisect_right(self._edges, key, self._head) - 1
        entry = self._entries[position]
        assert entry
        index = key - self._edges[position]
        return entry[0].between(index, index + 1)


class ReplayRing:
    """Holds the newest fragments, up to `num_slots` of them and `max_bytes`, and always at least one.

    `max_bytes` bounds `nbytes`, which is the memory that the fragments take, with the objects that hold them. Each
    fragment must come from `Items.for_replay`.
    """

    def __init__(self, num_slots: int, max_bytes: int | None = None, seed: int | str | None = None) -> None:
        self.full = False
        self._num_slots = num_slots
        self._max_bytes = max_bytes
        self._random = random.Random(seed)
        self._recent = _Fragments()
        self._kept = _Fragments()
        """The fragments that newer ones never push out."""
        self._share: float | None = None
        self._kept_owed = 0.0
        """The steps by which the draws from `_kept` are behind their share, in units of `_unit`."""
        self._unit = 0
        """The steps of the first item that was drawn under a share."""

    @property
    def steps(self) -> int:
        return self._recent.steps + self._kept.steps

    @property
    def nbytes(self) -> int:
        return self._recent.nbytes + self._kept.nbytes

    def add(self, fragment: Items) -> list[Items]:
        """Returns the fragments that this one pushed out."""
        self._recent.add_newest(fragment)
        return self._evict()

    def undo_add(self, pushed_out: Sequence[Items]) -> None:
        """Takes the newest fragment out again, and puts back what `add` returned for it."""
        for fragment in reversed(pushed_out):
            self._recent.add_oldest(fragment)
        self._recent.pop_newest()

    def _slots_used(self) -> int:
        return len(self._recent) + len(self._kept)

    def _evict(self) -> list[Items]:
        pushed_out = []
        while self._recent and self._slots_used() > 1:
            if self._slots_used() <= self._num_slots and (self._max_bytes is None or self.nbytes <= self._max_bytes):
                break
            self.full = True
            if len(self._recent) == 1 and self._share is not None and self._share < 1:
                break  # Draws outside the kept share need one recent fragment, however large it is.
            pushed_out.append(self._recent.pop_oldest())
        self.full |= self._slots_used() >= self._num_slots
        return pushed_out

    def draw(self) -> Items | None:
        """One item, or None if there is none that may be drawn."""
        kept = self._kept
        recent = self._recent
        if not (recent.num_items or (kept.num_items and self._share != 0)):
            return None
        if self._share is None:
            place = self._random.randrange(kept.num_items + recent.num_items)
            return kept.item(place) if place < kept.num_items else recent.item(place - kept.num_items)
        if not (kept and recent):
            only = kept or recent
            return only.item(self._random.randrange(only.num_items))
        return self._draw_by_share(self._share)

    def _draw_by_share(self, share: float) -> Items:
        """Carries the remainder, so that the kept steps in any run of draws are within about one item of the share."""
        is_turn_of_kept = self._kept_owed + share >= 0.5
        chosen = self._kept if is_turn_of_kept else self._recent
        item = chosen.item(self._random.randrange(chosen.num_items))
        self._unit = self._unit or item.steps
        self._kept_owed += (share - is_turn_of_kept) * (item.steps / self._unit)
        return item

    def rewrite(self, change: Callable[[Items], Items | None]) -> None:
        """Puts what `change` makes of each fragment in its place. No earlier `add` can be undone after this."""
        state = self.state()
        kept = list(filter(None, map(change, state.kept)))
        fragments = list(filter(None, map(change, state.fragments)))
        self._recent = _Fragments()
        self._kept = _Fragments()
        self.full = False
        self.load(RingState(fragments, kept))

    def state(self) -> RingState:
        return RingState(self._recent.listed(), self._kept.listed(), self._random.getstate(), self._share)

    def load(self, state: RingState) -> None:
        """Adds the state's fragments, and takes on its random state and its share if it has them."""
        if state.share is not None:
            self._share = state.share
        for fragment in state.kept:
            self._kept.add_newest(fragment)
            self._evict()
        for fragment in state.fragments:
            self.add(fragment)
        if state.random_state is not None:
            self._random.setstate(state.random_state)
