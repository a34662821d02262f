"""Draws keys in proportion to their masses."""

import numpy as np

from headrace.core.nest import Array
from headrace.replay.buffer.table import GrowingZeros

_MASS = np.dtype(np.float64)
_BITS = 4
_FAN_OUT = 1 << _BITS
_WIDEST_TOP = 4096
_BLOCK_BITS = 6
_BLOCK = 1 << _BLOCK_BITS
# A product with this matrix takes a third of the time of `cumsum`.
_RUNNING_SUMS = np.tri(_FAN_OUT)


class SumTree:
    """Gives each key, a small whole number, a chance in proportion to its mass. It takes and gives arrays of keys.

    A node is always computed afresh from its children, so rounding errors never add up.
    """

    def __init__(self, generator: np.random.Generator) -> None:
        self._random = generator
        self._levels: list[GrowingZeros] = [GrowingZeros(_MASS, huge_pages=True)]
        """The sums, from the keys' own masses up to the top."""
        self._least = np.inf
        """No positive mass is below this."""
        self._lightest = 0
        """While this key's mass is `_least`, no search for the least mass is needed."""
        self._block_maxima = GrowingZeros(_MASS, huge_pages=False)
        """The greatest mass in each block of keys."""
        self._outdated = GrowingZeros(np.dtype(bool), huge_pages=False)
        """Marks the blocks whose maxima must be computed again before they are read."""
        self.count = 0
        """The number of keys that have any mass."""
        self.reserve(_BLOCK)

    @property
    def _masses(self) -> Array:
        return self._levels[0].array

    def reserve(self, num_keys: int) -> None:
        """Makes room for the keys below `num_keys`. New keys have no mass, so all existing sums stay right."""
        if num_keys <= len(self._masses):
            return
        size = 1 << (num_keys - 1).bit_length()
        for height, level in enumerate(self._levels):
            level.grow(size >> (_BITS * height))
        self._block_maxima.grow(size // _BLOCK)
        self._outdated.grow(size // _BLOCK)
        while len(self._levels[-1].array) > _WIDEST_TOP:
            sums = self._levels[-1].array.reshape(-1, _FAN_OUT).dot(_RUNNING_SUMS[-1])
            top = GrowingZeros(_MASS, huge_pages=True)
            top.grow(len(sums))
            top.array[:] = sums
            self._levels.append(top)

    def _children(self, height: int, nodes: Array) -> Array:
        return self._levels[height - 1].array.reshape(-1, _FAN_OUT).take(nodes, axis=0)

    def update(self, keys: Array, masses: Array) -> None:
        """Each mass is 0, which is never drawn, or a normal float. A repeated key must have the same mass each time."""
        before = self._masses.take(keys)
        self._masses[keys] = masses
        self._outdated.array[keys >> _BLOCK_BITS] = True
        has_zeros = np.count_nonzero(before) + np.count_nonzero(masses) < 2 * len(keys)
        if has_zeros:
            keys, firsts = np.unique(keys, return_index=True)
            masses = masses[firsts]
            self.count += int(np.count_nonzero(masses) - np.count_nonzero(before[firsts]))
            masses = np.where(masses > 0, masses, np.inf)
        if len(keys):
            lightest = masses.argmin()
            if masses[lightest] <= self._least:
                self._least = masses.item(lightest)
                self._lightest = keys.item(lightest)
        for height in range(1, len(self._levels)):
            keys = np.unique(keys >> _BITS) if len(keys) > _WIDEST_TOP else keys >> _BITS
            self._levels[height].array[keys] = self._children(height, keys).dot(_RUNNING_SUMS[-1])

    def sample(self, size: int) -> tuple[Array, Array]:
        """Independent draws, and for each the least chance of any key divided by its own. Some key must have mass."""
        # Each level gets a fraction of its own, below 1, so that rounding cannot lead past the last child with mass.
        fractions = self._random.random((len(self._levels), size))
        running = self._levels[-1].array.cumsum()
        keys = running.searchsorted(fractions[0] * running[-1], "right")
        for height in reversed(range(1, len(self._levels))):
            running = _RUNNING_SUMS.dot(self._children(height, keys).T)
            passed = running[:-1] <= fractions[height] * running[-1]
            keys = (keys << _BITS) + np.add.reduce(passed.view(np.uint8), axis=0, dtype=np.uint8)
        masses = self._masses.take(keys)
        if np.count_nonzero(masses) < size:  # The product may round two equal running sums differently.
            return self.sample(size)
        return keys, self._least_mass() / masses

    def greatest_mass(self) -> float:
        blocks = np.flatnonzero(self._outdated.array)
        self._block_maxima.array[blocks] = self._masses.reshape(-1, _BLOCK).take(blocks, axis=0).max(axis=1)
        self._outdated.array[blocks] = False
        return float(self._block_maxima.array.max())

    def _least_mass(self) -> float:
        # The lightest key is the one least often drawn and updated, so a search is rare.
        masses = self._masses
        if masses[self._lightest] != self._least:
            self._least = float(masses.min(where=masses > 0, initial=np.inf))
            self._lightest = int((masses == self._least).argmax())
        return self._least
