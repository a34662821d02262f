"""Rows that are handed out and taken back one by one, in memory that is paid for only once it is used.

Nothing here is copied whole as it grows, since that would stall one `add` to a large buffer for seconds.
"""

import mmap
import sys
from collections import deque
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
_QUEUE_BLOCK_BYTES = 1 << 16
_HUGE_PAGE_BYTES = 1 << 21


class GrowingZeros:
    """A one-dimensional array that starts as zeros. On Linux it grows by remapping its pages, without a copy.

    NumPy's own arrays would make unused entries resident: they may reuse heap memory, and always ask for huge pages.
    """

    def __init__(self, dtype: DType, huge_pages: bool) -> None:
        """Huge pages make random reads faster, but round the resident memory up."""
        self._huge_pages = huge_pages
        self._pages = mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE)
        self.array: Array = np.zeros(0, dtype)

    def grow(self, count: int) -> None:
        """Replaces `array` by one of `count` entries. A view of the old one that is still alive forces a copy."""
        dtype = self.array.dtype
        length = len(self.array)
        self.array = np.zeros(0, dtype)  # mmap refuses to resize while an array refers to it.
        try:
            self._resize(max(count * dtype.itemsize, len(self._pages)))
            length = count
        finally:
            self.array = np.frombuffer(memoryview(self._pages), dtype, length)

    def _resize(self, size: int) -> None:
        use_huge_pages = self._huge_pages and size > _HUGE_PAGE_BYTES
        if use_huge_pages:
            size += -size % _HUGE_PAGE_BYTES  # Linux then aligns the mapping, and can move huge pages whole.
        try:
            self._pages.resize(size)
        except (BufferError, SystemError, AttributeError):  # The last two errors mean that the system has no mremap.
            old = self._pages
            self._pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
            self._pages[: len(old)] = old
        if use_huge_pages and sys.platform == "linux":
            with suppress(OSError):  # A kernel without huge pages is only slower.
                self._pages.madvise(mmap.MADV_HUGEPAGE)


class IndexQueue:
    """Whole numbers, first in, first out."""

    def __init__(self) -> None:
        self._blocks: deque[bytearray] = deque()
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def push(self, indices: Array) -> None:
        data = indices.astype(INDEX, copy=False).tobytes()
        for start in range(0, len(data), _QUEUE_BLOCK_BYTES):
            if not self._blocks or len(self._blocks[-1]) >= _QUEUE_BLOCK_BYTES:
                self._blocks.append(bytearray())
            self._blocks[-1] += data[start : start + _QUEUE_BLOCK_BYTES]
        self._length += len(indices)

    def pop(self, count: int) -> Array:
        """The oldest, up to `count` of them."""
        count = min(count, self._length)
        popped = bytearray()
        while missing := count * INDEX.itemsize - len(popped):
            block = self._blocks[0]
            popped += block[:missing]
            del block[:missing]
            if not block:
                self._blocks.popleft()
        self._length -= count
        return np.frombuffer(popped, INDEX)

    def as_array(self) -> Array:
        return np.frombuffer(b"".join(self._blocks), INDEX)


class Table:
    """A row's fields lie side by side, so that reading a random one misses the cache once, not once a field.

    Free rows are used before new ones, so only the first `size` are ever touched.
    """

    def __init__(self, fields: Fields, huge_pages: bool) -> None:
        self.names = sorted(fields, key=lambda name: -fields[name][0].alignment)  # This order needs least padding.
        record = np.dtype([(name, *fields[name]) for name in self.names], align=True)
        self.row_bytes = QUEUE_BYTES + record.itemsize
        self._memory = GrowingZeros(record, huge_pages)
        self.size = 0
        self.free = IndexQueue()

    @property
    def records(self) -> Array:
        return self._memory.array

    def __len__(self) -> int:
        """The rows in use."""
        return self.size - len(self.free)

    def __getitem__(self, name: str) -> Array:
        """A strided view of one field. Index it with brackets, since `take` would first copy the whole field."""
        return self._memory.array[name]

    def allocate(self, count: int) -> Array:
        """Rows that hold zeros, or whatever they last held."""
        reused = self.free.pop(count)
        size = self.size + count - len(reused)
        if size > len(self.records):
            self._memory.grow(max(size, 2 * len(self.records)))
        rows = np.concatenate([reused, np.arange(self.size, size)])
        self.size = size
        return rows

    def rows_in_use(self) -> Array:
        used = np.ones(self.size, bool)
        used[self.free.as_array()] = False
        return np.flatnonzero(used)
