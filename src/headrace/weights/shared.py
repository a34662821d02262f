"""Weights for workers on the learner's node, through an anonymous file that both sides map.

The file starts with the index of the newest snapshot, whose parts lie further on. A reader takes no lock, so a
frozen one cannot hold up the learner. It checks instead that the index is whole, and that the learner cannot have
reused the parts' memory before the copy was finished.
"""

import mmap
import os
import pickle
import struct
import tempfile
import time
import uuid
import zlib
from collections import deque
from typing import NamedTuple

import numpy as np

from headrace.core.codec.blobs import Blob
from headrace.core.codec.buffers import BufferPool
from headrace.core.interfaces import ALL_WEIGHTS, Part, Serialized, Snapshot
from headrace.core.nest import Array

_HEADER = struct.Struct("<16sqqI")  # The file's token; the version; the size and the CRC-32 of the index.
_INDEX_BYTES = 1 << 24
_PROTECTED_VERSIONS = 2
_DEADLINE_S = 60.0


class SharedAddress(NamedTuple):
    path: str
    token: bytes


class SharedWriter:
    """The learner's end. Its snapshots must be taken into memory from `allocate`, with consecutive versions."""

    def __init__(self) -> None:
        if hasattr(os, "memfd_create"):  # conda-forge's Pythons and macOS lack `memfd_create`.
            self._file = open(os.memfd_create("headrace-weights"), "r+b")  # noqa: SIM115
        else:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self.address = SharedAddress(f"/proc/{os.getpid()}/fd/{self._file.fileno()}", uuid.uuid4().bytes)
        self._end = _INDEX_BYTES
        self._offsets: dict[int, int] = {}
        self._pool = BufferPool(max_buffers=1 << 30, allocate=self._grow)
        # The newest snapshots. The pool reuses no memory that is still referred to, so readers can finish with them.
        self._protected: deque[Snapshot] = deque(maxlen=_PROTECTED_VERSIONS)
        self._reserved = False
        self.publish(Snapshot(-1, {}))

    def allocate(self, size: int) -> Array:
        return self._pool.take(max(size, mmap.ALLOCATIONGRANULARITY))[:size]

    def _grow(self, size: int) -> Array:
        size += size // 8  # So that weights which grow a little do not need new memory each time.
        size += -size % mmap.ALLOCATIONGRANULARITY
        # Write the zeros out. With a hole in the file, a full disk would be a SIGBUS instead of an OSError.
        self._file.seek(self._end)
        self._file.write(bytes(size))
        self._file.flush()
        memory = np.frombuffer(mmap.mmap(self._file.fileno(), size, offset=self._end), np.uint8)
        memory[:: mmap.PAGESIZE] = 0  # Maps each page now, and not in the middle of a broadcast.
        self._offsets[id(memory)] = self._end
        self._end += size
        return memory

    def index(self, snapshot: Snapshot) -> bytes:
        """Tells a reader where the parts lie. They stay there for as long as this process refers to the snapshot."""
        entries = []
        for key, (changed_at, blob) in snapshot.parts.items():
            assert isinstance(blob, Blob)
            entries.append((key, changed_at, self._offsets[id(blob.memory.base)], len(blob.memory), blob.contents))
        return pickle.dumps((snapshot.version, entries))

    def publish(self, snapshot: Snapshot) -> None:
        index = self.index(snapshot)
        header = _HEADER.pack(self.address.token, snapshot.version, len(index), zlib.crc32(index))
        os.pwrite(self._file.fileno(), header + index, 0)
        self._protected.append(snapshot)
        # Reserve memory only for a lone policy. Some of a league's policies may never change.
        if not self._reserved and ALL_WEIGHTS in snapshot.parts:
            self._reserve_for(snapshot.parts[ALL_WEIGHTS].content)

    def _reserve_for(self, first: Serialized) -> None:
        """Gets the memory that broadcasts will take turns with. New memory costs ten times a copy into it."""
        assert isinstance(first, Blob)
        self._reserved = True
        # Hold all the buffers at once. Otherwise the pool would hand out the same one again.
        spares = [self.allocate(len(first.memory)) for _ in range(_PROTECTED_VERSIONS)]
        spares.clear()

    def close(self) -> None:
        self._protected.clear()
        self._pool.clear()
        self._file.close()


class SharedReader:
    """A worker's end."""

    def __init__(self, address: SharedAddress) -> None:
        """Raises OSError if the file is out of reach, as it is from another container."""
        self._file = open(address.path, "rb", buffering=0, opener=_without_waiting)  # noqa: SIM115
        self._mapped: Array = np.empty(0, np.uint8)
        self._memory = BufferPool(max_buffers=128)
        if not os.pread(self._file.fileno(), _HEADER.size, 0).startswith(address.token):
            self.close()
            raise FileNotFoundError("The path leads to another process's file.")

    def newer_than(self, version: int, needed: int = 0) -> Snapshot | None:
        deadline = time.monotonic() + _DEADLINE_S
        while True:
            _, published, index_size, index_crc = self._header()
            if published <= version:
                return None
            index = os.pread(self._file.fileno(), min(index_size, _INDEX_BYTES), _HEADER.size)
            if zlib.crc32(index) == index_crc:
                newest = self.read(index, version)
                _, published, _, _ = self._header()
                if newest.version <= published < newest.version + _PROTECTED_VERSIONS:
                    return newest
            if time.monotonic() > deadline:
                raise TimeoutError(f"For {_DEADLINE_S:.0f} s the weights were replaced faster than they could be read.")

    def read(self, index: bytes, newer_than: int = -1) -> Snapshot:
        """Copies the parts that have changed since that version."""
        version, entries = pickle.loads(index)
        parts = {
            key: Part(changed_at, Blob(self._copy(offset, size), contents))
            for key, changed_at, offset, size, contents in entries
            if changed_at > newer_than
        }
        return Snapshot(version, parts)

    def _header(self) -> tuple[bytes, int, int, int]:
        return _HEADER.unpack(os.pread(self._file.fileno(), _HEADER.size, 0))

    def _copy(self, offset: int, size: int) -> Array:
        if offset + size > len(self._mapped):
            self._mapped = np.frombuffer(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
        copy = self._memory.take(size)
        copy[:] = self._mapped[offset : offset + size]
        return copy

    def close(self) -> None:
        self._mapped = np.empty(0, np.uint8)
        self._memory.clear()
        self._file.close()


def _without_waiting(path: str, flags: int) -> int:
    """In another container the same path may lead to a pipe."""
    return os.open(path, flags | os.O_NONBLOCK)
