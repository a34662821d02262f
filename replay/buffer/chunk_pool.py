"""Holds each distinct frame or text once, for as long as a row uses it."""

from collections.abc import Collection, Sequence

import numpy as np

from headrace.core.nest import Array
from headrace.replay.buffer.table import INDEX, Table

# A bytes object's header and rounding, an int, a place in the list and the table, and a dict entry at its sparsest.
_OVERHEAD_BYTES = 240


def bytes_to_hold(chunks: Collection[bytes]) -> int:
    return sum(map(len, chunks)) + _OVERHEAD_BYTES * len(chunks)


class ChunkPool:
    """Numbers chunks of bytes, and counts their uses. Equal chunks get one number."""

    def __init__(self) -> None:
        self.chunks: list[bytes] = []
        """By number. A free number has an empty one."""
        self._numbers: dict[bytes, int] = {}
        self._table = Table({"uses": (INDEX, ())}, 1 << 22, None)
        self.nbytes = 0

    def hold(self, chunks: Sequence[bytes], uses: Array) -> Array:
        """Begins one use of the chunk at each place that `uses` names, and gives their numbers."""
        places, uses = np.unique(uses, return_inverse=True)
        chunks = [chunks[place] for place in places.tolist()]
        new = [chunk for chunk in dict.fromkeys(chunks) if chunk not in self._numbers]
        numbers = self._table.allocate(len(new)).tolist()
        self.chunks += [b""] * (self._table.size - len(self.chunks))
        for number, chunk in zip(numbers, new, strict=True):
            self.chunks[number], self._numbers[chunk] = chunk, number
        self.nbytes += bytes_to_hold(new)
        held = np.fromiter(map(self._numbers.__getitem__, chunks), INDEX, len(chunks)).take(uses)
        np.add.at(self._table["uses"], held, 1)
        return held

    def release(self, numbers: Array) -> None:
        """Ends one use for each time that a number stands."""
        uses = self._table["uses"]
        np.subtract.at(uses, numbers, 1)
        unused = np.unique(numbers[uses[numbers] == 0])
        self.nbytes -= bytes_to_hold([self.chunks[number] for number in unused.tolist()])
        for number in unused.tolist():
            del self._numbers[self.chunks[number]]
            self.chunks[number] = b""
        self._table.free.push(unused)
