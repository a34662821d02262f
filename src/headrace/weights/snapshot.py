"""Takes snapshots of the weights, and holds the newest."""

from collections.abc import Callable, Mapping

from headrace.core.codec.blobs import Blob, Draft
from headrace.core.codec.buffers import BufferPool
from headrace.core.interfaces import ALL_WEIGHTS, Part, PartKey, Snapshot
from headrace.core.nest import Array, Nest


class Snapshotter:
    """Copies the weights once, into memory from `allocate`, and notices which named parts are as they were."""

    def __init__(self, allocate: Callable[[int], Array] | None = None) -> None:
        self._allocate = allocate or BufferPool(max_buffers=256).take
        self._last: dict[PartKey, tuple[int, Blob]] = {}

    def take(self, parts: Mapping[PartKey, Nest], version: int) -> Snapshot:
        taken = {key: self._take(key, Draft(value), version) for key, value in parts.items()}
        self._last |= taken
        return Snapshot(version, {key: Part(*part) for key, part in taken.items()})

    def _take(self, key: PartKey, draft: Draft, version: int) -> tuple[int, Blob]:
        last = self._last.get(key)
        # A lone policy's weights nearly always differ, so they are not worth comparing.
        if last and key != ALL_WEIGHTS and draft.matches(last[1]):
            return last
        return version, draft.write(self._allocate(draft.nbytes))


class MemoryChannel:
    """Holds the newest snapshot within one process. Parts that a snapshot does not mention stay as they were."""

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


class LearnersChannel(MemoryChannel):
    """A WeightsChannel for workers in the learner's own process. Its snapshots lie in memory from `allocate`."""

    def __init__(self, allocate: Callable[[int], Array] | None = None) -> None:
        super().__init__()
        self._snapshotter = Snapshotter(allocate)

    def prepare(self, parts: Mapping[PartKey, Nest], version: int, timeout_s: float | None) -> Snapshot:
        return self._snapshotter.take(parts, version)

    def close(self) -> None:
        super().close()
        self._snapshotter = Snapshotter()  # The old one holds the weights.
