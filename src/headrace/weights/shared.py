"""Where Headrace's own workers look for the newest weights before each fragment.

Weights sent to an actor would wait behind its queued requests, and a broadcast would cost a call a worker. So
workers fetch instead: on the learner's node from shared memory, and elsewhere from a small actor.
"""

import os
import pickle
import struct
import tempfile
import time
import uuid
from typing import Any, NamedTuple

import numpy as np
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from headrace.core.buffers import BufferPool
from headrace.weights.snapshot import Blob, Snapshot

Update = tuple[int, dict[Any, Blob | bytes]]

_HEADER = struct.Struct("<q16sq")  # version, or -1 while it is being written; the board's token; the index's size
_REMIND_EVERY_S = 2.0
_DEADLINE_S = 60.0


def helper_class(cls: type, **options: Any) -> Any:
    """A class of actors that reserve no CPU, and prefer this process's node without insisting on it."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
    options |= {"num_cpus": 0, "scheduling_strategy": here, "enable_task_events": False}
    return ray.remote(**options)(cls)


def _anonymous_file() -> int:
    if hasattr(os, "memfd_create"):  # conda-forge's Pythons and macOS lack it.
        return os.memfd_create("headrace-weights")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class Address(NamedTuple):
    node_id: str
    paths: list[str]
    token: bytes


class Board:
    """The learner's end. Versions go to two anonymous files in turn, so one of them can always be read."""

    def __init__(self) -> None:
        self._files = [_anonymous_file() for _ in range(2)]
        paths = [f"/proc/{os.getpid()}/fd/{file}" for file in self._files]
        self.address = Address(ray.get_runtime_context().get_node_id(), paths, uuid.uuid4().bytes)
        for file in self._files:
            os.pwrite(file, _HEADER.pack(-1, self.address.token, 0), 0)
        self._shared = False
        self._actor: Any = None
        self._reminded = 0.0

    def share(self, snapshot: Snapshot) -> None:
        """Starts to serve workers on this node."""
        if not self._shared:
            self._shared = True
            self._write(snapshot)

    def actor(self, snapshot: Snapshot) -> Any:
        """Starts to serve workers on other nodes."""
        if self._actor is None:
            self._actor = helper_class(WeightsBoard, max_restarts=-1, max_task_retries=-1).remote()
            self._actor.post.remote(snapshot)
        return self._actor

    def post(self, snapshot: Snapshot) -> None:
        if self._shared:
            self._write(snapshot)
        if self._actor is not None:
            ray.get(self._actor.post.remote(snapshot), timeout=_DEADLINE_S)

    def remind(self, snapshot: Snapshot) -> None:
        """Ray restarts a dead board actor empty, so it is told the weights again now and then."""
        if self._actor is not None and time.monotonic() - self._reminded > _REMIND_EVERY_S:
            self._reminded = time.monotonic()
            self._actor.post.options(max_task_retries=0).remote(snapshot)

    def _write(self, snapshot: Snapshot) -> None:
        self._files.reverse()
        pieces: dict[Any, list[Any]] = {
            key: [part.blob.data, *part.blob.buffers] for key, part in snapshot.parts.items()
        }
        index = pickle.dumps([(key, snapshot.parts[key].changed_at, list(map(len, p))) for key, p in pieces.items()])
        with open(self._files[0], "r+b", closefd=False) as file:
            file.seek(0)
            file.write(_HEADER.pack(-1, self.address.token, len(index)))
            file.flush()
            file.writelines([index, *(piece for part in pieces.values() for piece in part)])
        os.pwrite(self._files[0], struct.pack("<q", snapshot.version), 0)

    def close(self) -> None:
        self._shared = False
        while self._files:
            os.close(self._files.pop())
        if self._actor is not None and ray.is_initialized():
            ray.kill(self._actor)
        self._actor = None


class SharedReader:
    """A worker's end on the learner's node. It takes no lock, so a frozen worker cannot hold up the learner."""

    def __init__(self, address: Address) -> None:
        """Raises OSError if the board is out of reach: on another node, or in another container."""
        if address.node_id != ray.get_runtime_context().get_node_id():
            raise FileNotFoundError("The board is not on this node.")
        self._files = [open(path, "rb", buffering=0) for path in address.paths]  # noqa: SIM115
        self._memory = BufferPool(max_buffers=128)
        if any(address.token not in os.pread(file.fileno(), _HEADER.size, 0) for file in self._files):
            self.close()
            raise FileNotFoundError("The path leads to another process's file.")

    def newer_than(self, held: int) -> Update | None:
        deadline = time.monotonic() + _DEADLINE_S
        while time.monotonic() < deadline:
            (version, _, size), file = max((self._header(f.fileno()), f.fileno()) for f in self._files)
            if version <= held:
                return None
            index = os.pread(file, size, _HEADER.size)
            if self._header(file)[0] != version:
                continue
            parts: dict[Any, Blob | bytes] = {}
            offset = _HEADER.size + size
            for key, changed_at, sizes in pickle.loads(index):
                if changed_at > held:
                    parts[key] = self._read(file, offset, sizes)
                offset += sum(sizes)
            if self._header(file)[0] == version:
                return version, parts
        raise TimeoutError(f"For {_DEADLINE_S:.0f} s the weights were replaced faster than they could be read.")

    def _header(self, file: int) -> tuple[int, bytes, int]:
        return _HEADER.unpack(os.pread(file, _HEADER.size, 0))

    def _read(self, file: int, offset: int, sizes: list[int]) -> Blob:
        blob = Blob(os.pread(file, sizes[0], offset), [self._memory.empty((n,), np.dtype(np.uint8)) for n in sizes[1:]])
        offset += sizes[0]
        for buffer in blob.buffers:
            offset += os.preadv(file, [buffer.data], offset)
        return blob

    def close(self) -> None:
        for file in self._files:
            file.close()


class WeightsBoard:
    """The actor. It holds refs, so large weights travel through the object store, once to each node."""

    def __init__(self) -> None:
        self._snapshot = Snapshot(-1, {})

    def post(self, snapshot: Snapshot) -> None:
        if snapshot.version > self._snapshot.version:
            self._snapshot = snapshot

    def newer_than(self, held: int) -> tuple[int, dict[Any, Any]]:
        return self._snapshot.version, {key: part.for_ray() for key, part in self._snapshot.since(held).items()}


class RemoteReader:
    """A worker's end on another node."""

    def __init__(self, actor: Any) -> None:
        self._actor = actor

    def newer_than(self, held: int) -> Update | None:
        deadline = time.monotonic() + _DEADLINE_S
        while time.monotonic() < deadline:
            version, parts = ray.get(self._actor.newer_than.remote(held), timeout=_DEADLINE_S)
            if version > held:
                return version, {
                    key: part if isinstance(part, bytes) else ray.get(part, timeout=_DEADLINE_S)
                    for key, part in parts.items()
                }
            if held >= 0:
                return None
            time.sleep(0.05)
        raise TimeoutError(f"The learner posted no weights in {_DEADLINE_S:.0f} s.")

    def close(self) -> None:
        self._actor = None
