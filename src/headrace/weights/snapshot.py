"""Takes snapshots of the weights, and holds the newest."""

import threading
from collections.abc import Callable, Iterable, Mapping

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

    def forget(self, keys: Iterable[PartKey]) -> None:
        """Frees the last copies of these parts, which then count as changed when they are next taken."""
        for key in keys:
            self._last.pop(key, None)

    def _take(self, key: PartKey, draft: Draft, version: int) -> tuple[int, Blob]:
        last = self._last.get(key)
        # A lone policy's weights nearly always differ, so they are not worth comparing.
        if last and key != ALL_WEIGHTS and draft.matches(last[1]):
            return last
        return version, draft.write(self._allocate(draft.nbytes))


class MemoryChannel:
    """Holds the newest snapshot within one process. Parts that a snapshot does not mention stay as they were.

    A call costs time only for the parts that it writes or may return, however many frozen policies it holds.
    """

    def __init__(self) -> None:
        self.version = -1
        self._parts: dict[PartKey, tuple[int, Part]] = {}
        """Each part with the version that last mentioned it, in the order of those versions."""
        self._lock = threading.RLock()

    def publish(self, snapshot: Snapshot) -> None:
        with self._lock:
            if snapshot.version <= self.version:
                return
            for key, part in snapshot.parts.items():
                self._parts.pop(key, None)
                self._parts[key] = snapshot.version, part
            self.version = snapshot.version

    def newer_than(self, version: int, needed: int = 0) -> Snapshot | None:
        if self.version <= version:
            return None
        changed = []
        with self._lock:
            for key, (mentioned_at, part) in reversed(self._parts.items()):
                if mentioned_at <= version:
                    break
                if part.changed_at > version:
                    changed.append((key, part))
            return Snapshot(self.version, dict(reversed(changed)))

    def close(self) -> None:
        """Empties it."""
        with self._lock:
            self.version = -1
            self._parts = {}


class LearnersChannel(MemoryChannel):
    """A WeightsChannel for workers in the learner's own process. Its snapshots lie in memory from `allocate`."""

    def __init__(self, allocate: Callable[[int], Array] | None = None) -> None:
        super().__init__()
        self._snapshotter = Snapshotter(allocate)

    def prepare(self, parts: Mapping[PartKey, Nest], version: int, timeout_s: float | None) -> Snapshot:
        return self._snapshotter.take(parts, version)

    def close(self) -> None:
        super().close()
        self._snapshotter = Snapshotter()  # The old Snapshotter would keep the weights in memory.
