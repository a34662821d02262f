"""Rows that are handed out and taken back one by one, in memory that is paid for only once it is used."""

import mmap
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import TypeAlias

import numpy as np

from headrace.core.nest import Array, DType

Fields: TypeAlias = Mapping[str, tuple[DType, tuple[int, ...]]]
"""Each field's dtype, and its shape in one row."""

INDEX = np.dtype(np.int64)
QUEUE_BYTES = 2 * INDEX.itemsize
"""The most that a queue holds for each index in it."""
_RESERVED_BYTES = 1 << 30
_HUGE_PAGES_FROM = 1 << 26


def _untouched_zeros(count: int, dtype: DType, may_round_up: bool) -> Array:
    # NumPy's own may reuse heap memory, and asks for huge pages from 4 MB on. Either makes unused rows resident.
    pages = mmap.mmap(-1, max(count, 1) * dtype.itemsize, access=mmap.ACCESS_COPY)
    if may_round_up and len(pages) >= _HUGE_PAGES_FROM and sys.platform == "linux":
        with suppress(OSError):  # A kernel without huge pages is only slower.
            pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, dtype)


class IndexQueue:
    """Whole numbers, first in, first out."""

    def __init__(self) -> None:
        self._bytes = bytearray()  # It drops its head in constant time.

    def __len__(self) -> int:
        return len(self._bytes) // INDEX.itemsize

    def push(self, indices: Array) -> None:
        self._bytes += indices.astype(INDEX, copy=False).tobytes()

    def peek(self, count: int) -> Array:
        """The oldest, up to `count` of them."""
        return np.frombuffer(self._bytes[: count * INDEX.itemsize], INDEX)

    def pop(self, count: int) -> Array:
        oldest = self.peek(count)
        del self._bytes[: oldest.nbytes]
        return oldest


class Table:
    """A row's fields lie side by side, so that reading a random one misses the cache once, not once a field.

    Free rows are used before new ones, so only the first `size` are ever touched.
    It reserves addresses for `max_rows` or for `max_bytes`, whichever is less, and moves only if that is too little.
    """

    def __init__(self, fields: Fields, max_rows: int, max_bytes: int | None) -> None:
        self.names = sorted(fields, key=lambda name: -fields[name][0].alignment)  # Then little needs padding.
        record = np.dtype([(name, *fields[name]) for name in self.names], align=True)
        self.row_bytes = QUEUE_BYTES + record.itemsize
        self._unbounded = max_bytes is None
        reserved = min(max_rows, (max_bytes or _RESERVED_BYTES) // self.row_bytes)
        self.records = _untouched_zeros(reserved, record, self._unbounded)
        self.size = 0
        self.free = IndexQueue()

    def __len__(self) -> int:
        """The rows in use."""
        return self.size - len(self.free)

    def __getitem__(self, name: str) -> Array:
        """A strided view of one field. Index it: its `take` would copy all of it first."""
        return self.records[name]

    def allocate(self, count: int) -> Array:
        """Rows that hold zeros, or whatever they last held."""
        reused = self.free.pop(count)
        size = self.size + count - len(reused)
        if size > len(old := self.records):
            self.records = _untouched_zeros(max(size, 2 * len(old)), old.dtype, self._unbounded)
            self.records[: self.size] = old[: self.size]
        rows, self.size = np.concatenate([reused, np.arange(self.size, size)]), size
        return rows

    def rows_in_use(self) -> Array:
        used = np.ones(self.size, bool)
        used[self.free.peek(len(self.free))] = False
        return np.flatnonzero(used)
