"""A ring of compressed fragments, from which single unrolls are drawn."""

import random
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from headrace.core.unroll import Fragment, Unroll


class RingState(NamedTuple):
    fragments: Sequence[Fragment]
    kept: Sequence[Fragment]
    random_state: Any


class ReplayBuffer:
    """Holds the newest fragments, up to `num_slots` of them and `max_bytes`, and always at least one."""

    def __init__(self, num_slots: int, max_bytes: int | None = None, seed: int | str | None = None) -> None:
        self._num_slots = num_slots
        self._max_bytes = max_bytes
        self._random = random.Random(seed)
        self._ring: deque[Fragment] = deque()
        self._kept: list[Fragment] = []
        self._kept_unrolls: list[Unroll] = []
        # A list with a moving start, since indexing the middle of a deque takes linear time.
        self._unrolls: list[Any] = []
        self._start = 0
        self.steps = 0
        self.nbytes = 0
        self.full = False

    def add(self, fragment: Fragment) -> None:
        self._ring.append(fragment)
        self._unrolls.extend(fragment.unrolls)
        self._count(fragment, +1)
        self._evict()

    def keep(self, fragment: Fragment) -> None:
        """Adds a fragment that newer ones never push out."""
        self._kept.append(fragment)
        self._kept_unrolls.extend(fragment.unrolls)
        self._count(fragment, +1)
        self._evict()

    def _count(self, fragment: Fragment, sign: int) -> None:
        self.steps += sign * sum([unroll.steps for unroll in fragment.unrolls])
        self.nbytes += sign * fragment.nbytes

    def _evict(self) -> None:
        while self._ring and (slots := len(self._ring) + len(self._kept)) > 1:
            if slots <= self._num_slots and (self._max_bytes is None or self.nbytes <= self._max_bytes):
                break
            self.full = True
            oldest = self._ring.popleft()
            self._count(oldest, -1)
            stop = self._start + len(oldest.unrolls)
            self._unrolls[self._start : stop] = [None] * len(oldest.unrolls)
            self._start = stop
        self.full |= len(self._ring) + len(self._kept) >= self._num_slots
        if 2 * self._start > len(self._unrolls):
            del self._unrolls[: self._start]
            self._start = 0

    def draw(self) -> Unroll:
        """One unroll, uniformly."""
        kept = len(self._kept_unrolls)
        index = self._random.randrange(kept + len(self._unrolls) - self._start)
        unroll: Unroll = self._kept_unrolls[index] if index < kept else self._unrolls[self._start + index - kept]
        return unroll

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
