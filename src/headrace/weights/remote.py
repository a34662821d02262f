"""Weights that travel through Ray. Large parts go through its object store, once to each node."""

from typing import NamedTuple

import numpy as np
import ray

from headrace.cluster.health import confirm_ray
from headrace.core.codec.blobs import SMALL_BYTES, Blob, BlobIndex
from headrace.core.interfaces import Part, Serialized, Snapshot
from headrace.core.nest import Nest

_DEADLINE_S = 60.0


class SmallBlob(NamedTuple):
    memory: bytes
    contents: BlobIndex

    def load(self, writable: bool = True) -> Nest:
        return Blob(np.frombuffer(self.memory, np.uint8), self.contents).load(writable)


class StoredBlob(NamedTuple):
    """Only a process that loads it fetches it."""

    ref: "ray.ObjectRef[Blob]"

    def fetch(self) -> Blob:
        return ray.get(self.ref, timeout=_DEADLINE_S)

    def load(self, writable: bool = True) -> Nest:
        return self.fetch().load(writable)


def for_ray(snapshot: Snapshot) -> Snapshot:
    """The same snapshot, fit to be an argument of any number of calls."""
    parts = {key: Part(changed_at, _for_ray(content)) for key, (changed_at, content) in snapshot.parts.items()}
    return Snapshot(snapshot.version, parts)


def by_value(snapshot: Snapshot) -> Snapshot:
    """The same snapshot without refs, which only Ray may carry."""
    parts = {
        key: Part(changed_at, content.fetch() if isinstance(content, StoredBlob) else content)
        for key, (changed_at, content) in snapshot.parts.items()
    }
    return Snapshot(snapshot.version, parts)


def _for_ray(blob: Serialized) -> Serialized:
    if not isinstance(blob, Blob):
        return blob
    if blob.for_ray is None and len(blob.memory) < SMALL_BYTES:
        blob.for_ray = SmallBlob(blob.memory.tobytes(), blob.contents)
    elif blob.for_ray is None:
        confirm_ray()
        blob.for_ray = StoredBlob(ray.put(blob))
    return blob.for_ray
