"""A long episode's arrays, in the compressed pieces in which they were held."""

import math
from collections import deque
from collections.abc import Iterator
from functools import reduce
from typing import cast

import numpy as np
from numpy.typing import DTypeLike

from headrace.core import codec
from headrace.core.chunks import as_bytes
from headrace.core.columns import COLUMNS
from headrace.core.nest import Array
from headrace.replay.recordings.content import off_heap

COMPRESS_ABOVE = 1 << 16


class LongArray:
    """Stands for the concatenation of its pieces, which `np.asarray` makes."""

    def __init__(self, *pieces: Array | codec.Packed) -> None:
        self._pieces = deque(pieces)
        forms = list(map(_form, self._pieces))
        self.dtype = reduce(np.promote_types, {dtype for dtype, _ in forms})
        self.shape = sum(shape[0] for _, shape in forms), *forms[0][1][1:]
        self.nbytes = math.prod(self.shape) * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.concatenate(list(map(_decoded, self._pieces)), dtype=dtype)

    def item(self, last: int) -> object:
        """As an array's, for a place counted from the end that lies within the last piece."""
        return _decoded(self._pieces[-1]).item(last)

    def then(self, piece: Array) -> "LongArray":
        """An array with one piece more. It takes over the others, so that it alone can let them go."""
        pieces, self._pieces = self._pieces, deque()
        return LongArray(*pieces, piece)

    def pieces(self, once: bool = False) -> Iterator[memoryview]:
        """The bytes in C order. With `once`, each piece is let go as it is given."""
        for piece in (self._pieces.popleft() for _ in range(len(self._pieces))) if once else self._pieces:
            yield as_bytes(_decoded(piece).astype(self.dtype, copy=False)).data


def held(leaf: Array) -> Array | codec.Packed:
    """A copy, compressed if it is large. Either kind has `nbytes`."""
    if leaf.nbytes <= COMPRESS_ABOVE:
        return leaf.copy()
    packed = codec.pack({COLUMNS: {"": leaf}}, [0, len(leaf)])
    # The codec reads a payload through a memoryview.
    return packed._replace(payload=cast(bytes, off_heap(packed.payload)))


def _form(piece: Array | codec.Packed) -> tuple[np.dtype[np.generic], tuple[int, ...]]:
    if isinstance(piece, np.ndarray):
        return piece.dtype, piece.shape
    (leaf,) = piece.layout.leaves
    return leaf.dtype, (piece.offsets[-1], *leaf.shape)


def _decoded(piece: Array | codec.Packed) -> Array:
    array: Array = piece if isinstance(piece, np.ndarray) else codec.unpack([piece.whole])[COLUMNS][""]
    return array
