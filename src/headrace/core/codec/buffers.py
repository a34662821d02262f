"""Memory for train batches. Fresh pages cost more than the decoding that fills them, so large buffers are reused."""

import math
import sys
from collections.abc import Callable

import numpy as np

from headrace.core.nest import Array, DType

_SMALLEST_POOLED = 1 << 18


def _references(buffers: list[Array], index: int) -> int:
    return sys.getrefcount(buffers[index])


def _new_bytes(size: int) -> Array:
    return np.empty(size, np.uint8)


_UNUSED = _references([np.empty(0)], 0)


class BufferPool:
    """Hands out a buffer again only once nothing refers to it: every view or tensor keeps its base referenced."""

    def __init__(self, max_buffers: int = 32, allocate: Callable[[int], Array] = _new_bytes) -> None:
        self._max_buffers = max_buffers
        self._allocate = allocate
        self._buffers: list[Array] = []

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if size < _SMALLEST_POOLED:
            return np.empty(shape, dtype)
        return self.take(size).view(dtype).reshape(shape)

    def take(self, size: int) -> Array:
        """`size` bytes at the start of a buffer."""
        # The most recently used buffer is the likeliest to be in the CPU's cache.
        for index in reversed(range(len(self._buffers))):
            if size <= len(self._buffers[index]) <= 2 * size and _references(self._buffers, index) == _UNUSED:
                buffer = self._buffers.pop(index)
                break
        else:
            buffer = self._allocate(size)
        self._buffers.append(buffer)
        del self._buffers[: -self._max_buffers]
        return buffer[:size]

    def clear(self) -> None:
        self._buffers.clear()
