"""Takes snapshots of the weights, and holds the newest."""

import pickle
from collections.abc import Callable, Mapping
from itertools import accumulate

import numpy as np

from headrace.core.buffers import BufferPool
from headrace.core.interfaces import ALL_WEIGHTS, Part, PartKey, Serialized, Snapshot
from headrace.core.nest import Array, Nest
from headrace.core.pickling import dumps_apart

SMALL_BYTES = 1 << 16
_ALIGNMENT = 64


class Blob:
    """A pickle and then its large arrays, of these `sizes`, in one piece of memory."""

    def __init__(self, memory: Array, sizes: list[int]) -> None:
        self.memory, self.sizes = memory, sizes
        self.for_ray: Serialized | None = None
        """The form in which it goes through Ray, once it has."""

    def pieces(self) -> list[Array]:
        starts = accumulate(map(_padded, self.sizes), initial=0)
        return [self.memory[start : start + size] for start, size in zip(starts, self.sizes, strict=False)]

    def load(self, writable: bool = True) -> Nest:
        """Its large arrays are views of `memory`."""
        if writable and not self.memory.flags.writeable:
            return Blob(self.memory.copy(), self.sizes).load()
        data, *buffers = self.pieces()
        return pickle.loads(data.data, buffers=buffers)


def _padded(size: int) -> int:
    return size + -size % _ALIGNMENT


class Snapshotter:
    """Copies the weights once, into memory from `allocate`, and notices which named parts are as they were."""

    def __init__(self, allocate: Callable[[int], Array] | None = None) -> None:
        self._allocate = allocate or BufferPool(max_buffers=256).take
        self._last: dict[PartKey, tuple[int, Blob]] = {}

    def take(self, parts: Mapping[PartKey, Nest], version: int) -> Snapshot:
        taken = {key: self._take(key, _serialize(value), version) for key, value in parts.items()}
        self._last |= taken
        return Snapshot(version, {key: Part(*part) for key, part in taken.items()})

    def _take(self, key: PartKey, pieces: list[Array], version: int) -> tuple[int, Blob]:
        sizes, last = list(map(len, pieces)), self._last.get(key)
        # A lone policy's weights nearly always differ, so they are not worth comparing.
        if (
            last
            and key != ALL_WEIGHTS
            and last[1].sizes == sizes
            and all(map(np.array_equal, pieces, last[1].pieces()))
        ):
            return last
        blob = Blob(self._allocate(sum(map(_padded, sizes))), sizes)
        for target, piece in zip(blob.pieces(), pieces, strict=True):
            target[:] = piece
        return version, blob


def _serialize(value: Nest) -> list[Array]:
    """The pickle, and views of the large arrays."""
    large: list[Array] = []

    def stays_inline(buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if len(raw) >= SMALL_BYTES:
            large.append(np.frombuffer(raw, np.uint8))
        return len(raw) < SMALL_BYTES

    data = dumps_apart(value, stays_inline)
    return [np.frombuffer(data, np.uint8), *large]


class MemoryChannel:
    """A WeightsChannel within one process. Parts that a snapshot does not mention stay as they were."""

    def __init__(self) -> None:
        self._newest = Snapshot(-1, {})

    @property
    def version(self) -> int:
        return self._newest.version

    def publish(self, snapshot: Snapshot) -> None:
        if snapshot.version > self._newest.version:
            self._newest = Snapshot(snapshot.version, {**self._newest.parts, **snapshot.parts})

    def newer_than(self, version: int) -> Snapshot | None:
        newest = self._newest
        if newest.version <= version:
            return None
        return Snapshot(newest.version, {key: part for key, part in newest.parts.items() if part.changed_at > version})

    def close(self) -> None:
        self._newest = Snapshot(-1, {})
