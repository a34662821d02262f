"""Decides which items a batch takes where it has no room for all, and the rest will be dropped."""

import random
from collections import Counter
from collections.abc import Sequence


class Lottery:
    """Gives items of every size the same chance.

    Plain lots would not: a batch is full at a number of steps, and what stands before a large item is on average
    smaller than what stands before a small one. So a size that has been taken less often than others moves forward.
    """

    def __init__(self, generator: random.Random) -> None:
        self._random = generator
        self._offered: Counter[int] = Counter()
        self._taken: Counter[int] = Counter()

    def order(self, sizes: Sequence[int]) -> list[int]:
        """The places of these items, in the order in which to take them. Call `note_taken` for each that is."""
        self._offered.update(sizes)
        places = list(range(len(sizes)))
        self._random.shuffle(places)
        taken = self._taken.copy()
        shares = {}
        for place in places:
            size = sizes[place]
            shares[place] = (taken[size] + self._random.random()) / self._offered[size]
            taken[size] += 1
        return sorted(places, key=shares.__getitem__)

    def note_taken(self, size: int) -> None:
        self._taken[size] += 1
