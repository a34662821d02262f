"""Snapshots of the weights, by version."""

import pickle
from collections.abc import Mapping
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from headrace.core.buffers import BufferPool
from headrace.core.nest import Array, Nest

_INLINE_BYTES = 1 << 16


class Blob(NamedTuple):
    """Serialised weights. Large arrays stand apart, so that Ray can share them without a copy."""

    data: bytes
    buffers: list[Array]

    def same_as(self, other: "Blob") -> bool:
        return self.data == other.data and all(map(np.array_equal, self.buffers, other.buffers))


def thaw(payload: Blob | bytes) -> Nest:
    return pickle.loads(payload) if isinstance(payload, bytes) else pickle.loads(payload.data, buffers=payload.buffers)


class Part:
    """One policy's weights, or its connectors' state, since version `changed_at`."""

    def __init__(self, changed_at: int, blob: Blob) -> None:
        self.changed_at = changed_at
        self.blob = blob
        self._stored: Any = None

    def for_ray(self) -> Any:
        """Bytes to send inline if it is small, else its one ref in the object store."""
        if self._stored is None:
            import ray

            small = not self.blob.buffers and len(self.blob.data) < _INLINE_BYTES
            self._stored = self.blob.data if small else ray.put(self.blob)
        return self._stored

    def __getstate__(self) -> dict[str, Any]:
        return {"changed_at": self.changed_at, "_stored": self.for_ray()}


class Snapshot(NamedTuple):
    version: int
    parts: dict[Any, Part]

    def since(self, version: int) -> dict[Any, Part]:
        """What a worker that holds `version` lacks."""
        return {key: part for key, part in self.parts.items() if part.changed_at > version}


class Snapshotter:
    """Copies the weights, and notices which named parts are as they were."""

    def __init__(self) -> None:
        self._parts: dict[Any, Part] = {}
        self._memory = BufferPool(max_buffers=256)

    def take(self, parts: Mapping[Any, Nest], version: int) -> Snapshot:
        taken = {}
        for key, weights in parts.items():
            blob, before = self._freeze(weights), self._parts.get(key)
            taken[key] = before if key is not None and before and blob.same_as(before.blob) else Part(version, blob)
        self._parts = taken
        return Snapshot(version, taken)

    def _freeze(self, weights: Nest) -> Blob:
        buffers: list[Array] = []

        def stays_inline(buffer: pickle.PickleBuffer) -> bool:
            raw = buffer.raw()
            if len(raw) >= _INLINE_BYTES:
                buffers.append(self._memory.empty((len(raw),), np.dtype(np.uint8)))
                buffers[-1].data[:] = raw
            return len(raw) < _INLINE_BYTES

        return Blob(cloudpickle.dumps(weights, protocol=5, buffer_callback=stays_inline), buffers)
