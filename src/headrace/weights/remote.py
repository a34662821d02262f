"""Weights that travel through Ray. Large parts go through its object store, once to each node."""

import time
from typing import NamedTuple

import numpy as np
import ray

from headrace.cluster.actors import helper_launcher
from headrace.core.interfaces import Part, Serialized, Snapshot
from headrace.core.nest import Nest
from headrace.weights.snapshot import SMALL_BYTES, Blob, MemoryChannel

_DEADLINE_S = 60.0


class SmallBlob(NamedTuple):
    memory: bytes
    sizes: list[int]

    def load(self, writable: bool = True) -> Nest:
        return Blob(np.frombuffer(self.memory, np.uint8), self.sizes).load(writable)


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
    if blob.for_ray is None:
        small = len(blob.memory) < SMALL_BYTES
        blob.for_ray = SmallBlob(blob.memory.tobytes(), blob.sizes) if small else StoredBlob(ray.put(blob))
    return blob.for_ray


class ActorChannel:
    """A WeightsChannel to other nodes: a MemoryChannel in an actor. A pickled copy of this object reads from it."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.actor = helper_launcher(MemoryChannel, max_restarts=-1, max_task_retries=-1)()
        self.actor.publish.remote(for_ray(snapshot))

    def publish(self, snapshot: Snapshot) -> None:
        ray.get(self.actor.publish.remote(for_ray(snapshot)), timeout=_DEADLINE_S)

    def remind(self, snapshot: Snapshot) -> None:
        """Ray restarts a dead actor empty, so it must be told the weights again now and then."""
        self.actor.publish.options(max_task_retries=0).remote(for_ray(snapshot))

    def newer_than(self, version: int) -> Snapshot | None:
        deadline = time.monotonic() + _DEADLINE_S
        while time.monotonic() < deadline:
            ref: ray.ObjectRef[Snapshot | None] = self.actor.newer_than.remote(version)
            newer = ray.get(ref, timeout=_DEADLINE_S)
            if newer or version >= 0:
                return newer
            time.sleep(0.05)
        raise TimeoutError(f"The learner published no weights in {_DEADLINE_S:.0f} s.")

    def close(self) -> None:
        """The actor is its maker's to end."""
