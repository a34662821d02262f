"""Draws keys in proportion to their masses."""

import numpy as np

from headrace.core.nest import Array

_BITS = 4
_FAN_OUT = 1 << _BITS
_WIDEST_TOP = 4096
_BLOCK_BITS = 6
_BLOCK = 1 << _BLOCK_BITS
# A product with this takes a third of the time of `cumsum`.
_RUNNING_SUMS = np.tri(_FAN_OUT)


class SumTree:
    """Gives each key, a small whole number, a chance in proportion to its mass. It takes and gives arrays of keys.

    A node is always computed afresh from its children, so rounding errors never add up.
    """

    def __init__(self, generator: np.random.Generator) -> None:
        self._random = generator
        self._sums: list[Array] = [np.zeros(_BLOCK)]
        """Level by level, from the keys' own masses up."""
        self._least, self._lightest = np.inf, 0
        """No positive mass is below the first. While the second is a key with that mass, none need be searched for."""
        self._block_maxima, self._outdated = np.zeros(1), np.zeros(1, bool)
        """The greatest mass in each block of keys, and which of those must be found again when they are asked for."""
        self.count = 0
        """The keys that have any mass."""

    def reserve(self, num_keys: int) -> None:
        """Makes room for the keys below `num_keys`. New ones have no mass."""
        if num_keys > len(held := self._sums[0]):
            self._sums = [np.zeros(1 << (num_keys - 1).bit_length())]
            self._sums[0][: len(held)] = held
            self._block_maxima = np.zeros(len(self._sums[0]) // _BLOCK)
            self._outdated = np.ones(len(self._block_maxima), bool)
            while len(self._sums[-1]) > _WIDEST_TOP:
                self._sums.append(self._sums[-1].reshape(-1, _FAN_OUT) @ _RUNNING_SUMS[-1])

    def _children(self, level: int, nodes: Array) -> Array:
        return self._sums[level - 1].reshape(-1, _FAN_OUT).take(nodes, axis=0)

    def update(self, keys: Array, masses: Array) -> None:
        """A mass is 0, which is never drawn, or a normal float. A key that stands twice needs one mass."""
        before = self._sums[0].take(keys)
        self._sums[0][keys] = masses
        self._outdated[keys >> _BLOCK_BITS] = True
        if np.count_nonzero(before) + np.count_nonzero(masses) < 2 * len(keys):
            keys, firsts = np.unique(keys, return_index=True)
            self.count += int(np.count_nonzero(masses := masses[firsts]) - np.count_nonzero(before[firsts]))
            masses = np.where(masses > 0, masses, np.inf)
        if len(keys) and masses[place := masses.argmin()] <= self._least:
            self._least, self._lightest = masses.item(place), keys.item(place)
        for level in range(1, len(self._sums)):
            keys = np.unique(keys >> _BITS) if len(keys) > _WIDEST_TOP else keys >> _BITS
            self._sums[level][keys] = self._children(level, keys).dot(_RUNNING_SUMS[-1])

    def sample(self, size: int) -> tuple[Array, Array]:
        """Independent draws, and for each the least chance of any key divided by its own. Some key must have mass."""
        # Each level gets a fraction of its own, below 1, so that rounding cannot lead past the last child with mass.
        fractions = self._random.random((len(self._sums), size))
        running = self._sums[-1].cumsum()
        keys = running.searchsorted(fractions[0] * running[-1], "right")
        for level in reversed(range(1, len(self._sums))):
            running = _RUNNING_SUMS.dot(self._children(level, keys).T)
            passed = running[:-1] <= fractions[level] * running[-1]
            keys = (keys << _BITS) + np.add.reduce(passed.view(np.uint8), axis=0, dtype=np.uint8)
        masses = self._sums[0].take(keys)
        if np.count_nonzero(masses) < size:  # The product may round two equal running sums differently.
            return self.sample(size)
        return keys, self._least_mass() / masses

    def greatest_mass(self) -> float:
        blocks = np.flatnonzero(self._outdated)
        self._block_maxima[blocks] = self._sums[0].reshape(-1, _BLOCK).take(blocks, axis=0).max(axis=1)
        self._outdated[blocks] = False
        return float(self._block_maxima.max())

    def _least_mass(self) -> float:
        # The lightest key is the one least often drawn and updated, so a search is rare.
        if (masses := self._sums[0])[self._lightest] != self._least:
            self._least = float(masses.min(where=masses > 0, initial=np.inf))
            self._lightest = int((masses == self._least).argmax())
        return self._least
