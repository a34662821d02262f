"""Chooses the keys that a ring replays."""

import random


class UniformSelector:
    """Gives every key the same chance. It holds them as ranges, and joins those that meet."""

    def __init__(self, generator: random.Random) -> None:
        self._random = generator
        self._ranges: list[range] = []

    def insert(self, keys: range) -> None:
        for index, held in enumerate(self._ranges):
            if held.stop == keys.start:
                self._ranges[index] = range(held.start, keys.stop)
                return
        self._ranges = sorted([*self._ranges, keys], key=lambda held: held.start)

    def remove(self, keys: range) -> None:
        sides = [
            (range(r.start, min(r.stop, keys.start)), range(max(r.start, keys.stop), r.stop)) for r in self._ranges
        ]
        self._ranges = [side for pair in sides for side in pair if side]

    def sample(self) -> int:
        if len(self._ranges) == 1:
            return self._random.choice(self._ranges[0])
        index = self._random.randrange(sum(map(len, self._ranges)))
        for held in self._ranges[:-1]:
            if index < len(held):
                return held[index]
            index -= len(held)
        return self._ranges[-1][index]
