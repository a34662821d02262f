"""Weights that travel through Ray. Large parts go through its object store, once to each node."""

from typing import NamedTuple

import numpy as np
import ray

from headrace.cluster.health import confirm_ray
from headrace.core.codec.blobs import SMALL_BYTES, Blob, BlobIndex, Draft
from headrace.core.interfaces import Part, Serialized, Snapshot
from headrace.core.nest import Nest

_DEADLINE_S = 60.0


class SmallBlob(NamedTuple):
    memory: bytes
    contents: BlobIndex

    def load(self, writable: bool = True) -> Nest:
        return Blob(np.frombuffer(self.memory, np.uint8), self.contents).load(writable)


class StoredBlob(NamedTuple):
    """A blob in Ray's object store. It moves to another node only when a process there fetches it."""

    ref: "ray.ObjectRef[Blob]"

    def fetch(self, timeout_s: float = _DEADLINE_S) -> Blob:
        return ray.get(self.ref, timeout=timeout_s)

    def load(self, writable: bool = True) -> Nest:
        return self.fetch().load(writable)


def for_ray(snapshot: Snapshot) -> Snapshot:
    """The same snapshot, fit to be an argument of any number of calls."""
    parts = {key: Part(changed_at, _blob_for_ray(content)) for key, (changed_at, content) in snapshot.parts.items()}
    return Snapshot(snapshot.version, parts)


def by_value(snapshot: Snapshot, timeout_s: float = _DEADLINE_S) -> Snapshot:
    """The same snapshot with its large parts fetched from the object store, so that it holds no ref."""
    parts = {
        key: Part(changed_at, content.fetch(timeout_s) if isinstance(content, StoredBlob) else content)
        for key, (changed_at, content) in snapshot.parts.items()
    }
    return Snapshot(snapshot.version, parts)


def serialize_for_ray(value: Nest) -> Serialized:
    draft = Draft(value)
    return _blob_for_ray(draft.write(np.zeros(draft.nbytes, np.uint8)))


def _blob_for_ray(blob: Serialized) -> Serialized:
    """A small blob travels inside each call. A large one is put into the object store, once."""
    if not isinstance(blob, Blob):
        return blob
    if blob.for_ray is None and len(blob.memory) < SMALL_BYTES:
        blob.for_ray = SmallBlob(blob.memory.tobytes(), blob.contents)
    elif blob.for_ray is None:
        confirm_ray()
        blob.for_ray = StoredBlob(ray.put(blob))
    return blob.for_ray
